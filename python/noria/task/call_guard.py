"""Calling the user's code on the main thread, and getting that thread back if the code hangs.

A worker thread could simply be abandoned, but libraries that time out by signal, such as math_verify, fail on one, and
a reward that catches their error would then score 0 without a word. So a watchdog interrupts the call with a signal.
"""

import functools
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn, TypeVar

_T = TypeVar("_T")
# SIGALRM is those libraries', and this one does no harm if it comes after its handler has gone.
_INTERRUPT = signal.SIGURG
# A regular expression or a huge power keeps the GIL, and so the watchdog, but heeds a timer of CPU time.
_CPU_TIMER, _CPU_INTERRUPT = signal.ITIMER_VIRTUAL, signal.SIGVTALRM
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_GENTLE_INTERRUPTS = 2
_STUCK_AFTER_S = 60.0


class Overdue(BaseException):
    """Not an Exception, so that the usual `except Exception` lets it pass."""


class CallFailed(Exception):
    """Its `__cause__` is what the call raised, which may be Overdue or SystemExit."""


@dataclass
class _Watch:
    deadline: float
    interrupts: int = 0
    # Until then the call may clean up after the last interruption.
    quiet_until: float = 0
    overdue: Overdue | None = None
    # What a signal's own handler raised during the call, which is the process's business and not the call's failure.
    signalled: BaseException | None = None


class CallGuard:
    """Off the main thread it interrupts nothing.

    Code that no signal reaches leaves no way to go on. `on_stuck` is then called on another thread, with the place,
    and the process exits with status 1.
    """

    def __init__(self, timeout_s: float, on_stuck: Callable[[str], None]) -> None:
        self._timeout_s, self._on_stuck = timeout_s, on_stuck
        self._tick_s = min(1.0, timeout_s / 2)
        self._thread = threading.get_ident()
        self.can_interrupt = threading.current_thread() is threading.main_thread()
        self._watch: _Watch | None = None
        self._closed, self._giving_up = threading.Event(), threading.Lock()
        self._handlers: dict[int, tuple[Any, Any]] = {}
        if self.can_interrupt:
            self._install(_INTERRUPT, self._interrupt)
            self._install(_CPU_INTERRUPT, self._interrupt)
            # It may come to any thread.
            signal.siginterrupt(_CPU_INTERRUPT, False)
            for number in _STOP_SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._install(number, functools.partial(self._relay, handler))
        self._watchdog = threading.Thread(target=self._keep_watch, name="noria-reward-watchdog", daemon=True)
        self._watchdog.start()

    def close(self) -> None:
        self._set_cpu_timer(0)
        self._closed.set()
        self._watchdog.join()
        for number, (ours, earlier) in self._handlers.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def run(self, work: Callable[[], _T], extra_s: float = 0) -> _T:
        """Throws CallFailed, even if `work` has caught the interruption. Ctrl-C and the like pass through."""
        tracer = sys.gettrace()
        watch = self._watch = _Watch(time.monotonic() + self._timeout_s + extra_s)
        try:
            self._set_cpu_timer(self._timeout_s)
            result = _watched(work)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise CallFailed from watch.overdue or error
        finally:
            self._set_cpu_timer(0)
            with self._giving_up:
                self._watch = None
            if watch.overdue:
                sys.settrace(tracer)
            if watch.signalled:
                raise watch.signalled from None
        if watch.overdue:
            raise CallFailed from watch.overdue
        return result

    def renew(self) -> None:
        """For work that is several calls, between two of them."""
        if (watch := self._watch) and not watch.signalled:
            watch.deadline, watch.interrupts = max(watch.deadline, time.monotonic() + self._timeout_s), 0

    def _set_cpu_timer(self, seconds: float) -> None:
        if self.can_interrupt:
            signal.setitimer(_CPU_TIMER, seconds, self._tick_s)

    def _install(self, number: int, handler: Callable[[int, FrameType | None], None]) -> None:
        self._handlers[number] = handler, signal.signal(number, handler)

    def _relay(self, handler: Callable[[int, FrameType | None], Any], number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            if watch := self._watch:
                watch.signalled, watch.deadline = error, 0
            raise

    def _interrupt(self, _number: int, frame: FrameType | None) -> None:
        stack = [each for each, _ in traceback.walk_stack(frame)]
        inner = list(itertools.takewhile(lambda each: each.f_code is not _watched.__code__, stack))
        watch = self._watch
        if not watch or time.monotonic() < max(watch.deadline, watch.quiet_until) or len(inner) == len(stack):
            return
        watch.quiet_until = time.monotonic() + self._tick_s / 2
        watch.overdue = watch.overdue or Overdue(_place(stack[0]))
        if watch.interrupts > _GENTLE_INTERRUPTS:
            # It has caught the earlier ones, as a loop that retries on a bare `except` does. So raise in that clause.
            for each in inner:
                each.f_trace = _raise_at_next_line
            sys.settrace(lambda *_: None)
        raise Overdue(_place(stack[0]))

    def _keep_watch(self) -> None:
        while not self._closed.wait(self._tick_s):
            with self._giving_up:
                watch = self._watch
                if not watch or time.monotonic() < watch.deadline:
                    continue
                watch.interrupts += 1
                # By ticks, which do not pass while the process is suspended.
                if watch.interrupts * self._tick_s > max(self._timeout_s, _STUCK_AFTER_S):
                    self._give_up()
            if self.can_interrupt:
                signal.pthread_kill(self._thread, _INTERRUPT)

    def _give_up(self) -> NoReturn:
        try:
            self._on_stuck(_place(sys._current_frames()[self._thread]))
        finally:
            os._exit(1)


def _watched(work: Callable[[], _T]) -> _T:
    """Its frame marks the code that may be interrupted."""
    return work()


def _raise_at_next_line(frame: FrameType, event: str, _argument: object) -> Any:
    # The first line after an exception is the `except` itself, and an exception there leaves the `try`.
    if event == "line":
        raise Overdue(_place(frame))
    return _raise_at_next_line


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"
