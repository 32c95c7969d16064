"""What the head keeps on disk: job folders, mirrored logs and snapshots of code."""
