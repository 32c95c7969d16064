"""Waiting on conditions, with a deadline."""

import time

# Only a failing test waits this long, so it can be generous to a loaded machine.
PATIENCE = 60


def wait_until(condition, what, timeout=PATIENCE):
    """Return the first true value of `condition()`. `what` may be a function, called only on failure."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s in vain for {what() if callable(what) else what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value
