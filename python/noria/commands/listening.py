"""How a server command starts and ends."""

import signal
import time
from collections.abc import Callable


def announce_and_wait(url: str, check: Callable[[], object] = lambda: None) -> None:
    """Prints the line that tells a launcher that the server is ready, and returns on SIGINT or SIGTERM.

    `check` is called ten times a second, and may raise to report that the server has failed.
    """
    received: list[int] = []
    # Installed before the line is printed, because a launcher may signal as soon as it has read it.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: received.append(number))
    print(f"listening on {url}", flush=True)
    while not received:
        check()
        time.sleep(0.1)
