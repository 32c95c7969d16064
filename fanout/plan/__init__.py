"""From what the user asked and what the nodes have, to every process of the job. No I/O."""
