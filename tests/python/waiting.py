"""Waiting for a condition. It imports nothing of Noria's, so the tests of an installation can use it too."""

import time


def wait_until(condition, seconds=60, pause_s=0.005, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{explain()}"
        time.sleep(pause_s)
    return result
