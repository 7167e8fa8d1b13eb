"""The signals by which a scheduler or a closing terminal ends a run."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_ENDING = (signal.SIGTERM, signal.SIGHUP)


def exit_by_exception(number: int, _frame: FrameType | None) -> None:
    """So that the run leaves a checkpoint, which a repeat of the signal must not cut short."""
    for each in _ENDING:
        if each == number or signal.getsignal(each) is exit_by_exception:
            signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


@contextlib.contextmanager
def handling(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> Iterator[None]:
    """Only where the signal would otherwise kill the process: a program's own handler stays."""
    on_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in _ENDING if on_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
