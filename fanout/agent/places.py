"""Telling whether two machines see the very same directory."""

from __future__ import annotations

import os

from fanout.agent.processes import boot_id, read_text

_SHARED_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "ceph", "beegfs", "cifs", "smb", "wekafs", "fuse.")


def directory_identity(path: str) -> str:
    """Equal on two machines only if they share the directory. Cloned disks do not count."""
    status = os.stat(path)
    device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    for mount in read_text("/proc/self/mountinfo").splitlines():
        if mount.split()[2] == device and mount.partition(" - ")[2].startswith(_SHARED_FILE_SYSTEMS):
            return f"shared {status.st_ino} {status.st_ctime_ns}"
    return f"{boot_id()} {device} {status.st_ino}"
