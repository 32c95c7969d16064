"""What the rows of the benchmark have in common."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    measure: Callable
    """Takes the rig, this row and the number of rounds, and yields the lines of its report."""
    nodes: int = 0
    """How many Docker nodes it needs."""
    per_node: int = 1


def in_turns(names, rounds, measure):
    """The order flips in every round, so that drift in the machine favours nobody."""
    found = {name: [] for name in names}
    for turn in range(rounds):
        for name in reversed(list(names)) if turn % 2 else names:
            found[name].append(measure(name))
    return found


def spread(seconds):
    return f"{statistics.median(seconds):6.3f} s  ({min(seconds):.3f} to {max(seconds):.3f})"


def ratio(seconds, others):
    return statistics.median(seconds) / statistics.median(others)
