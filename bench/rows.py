"""The work that is timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    nodes: int
    per_node: int
    script: str

    @property
    def title(self):
        return f"{self.work}, {self.nodes} nodes x {self.per_node}"


ROWS = [
    Row("Empty Python script, start to exit", nodes=4, per_node=2, script=""),
]
