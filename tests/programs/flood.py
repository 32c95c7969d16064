"""Writes COUNT numbered lines in pieces that end anywhere. Tests import `lines` to know what to expect."""

import os
import random
import sys


def lines(rank, count):
    return "".join(f"{rank} {number} {'é✓x' * (number % 23)}\n" for number in range(count)).encode()


if __name__ == "__main__":
    data = memoryview(lines(int(os.environ["FANOUT_RANK"]), int(sys.argv[1])))
    chance = random.Random(0)
    while data:
        data = data[os.write(1, data[: chance.choice([1, 7, 100, 5000, 70000])]) :]
