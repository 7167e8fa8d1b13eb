"""Runs the user's plain and async functions, each within a time limit, and turns whatever they do into an outcome.

They run on the caller's thread. Only if that is not the main thread, where a call cannot be interrupted, do the plain
functions get a thread of their own.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

from noria._core import Error
from noria.task.call_guard import CallFailed, CallGuard, Overdue
from noria.task.daemon_pool import DaemonPool

_TICK_S = 0.05
_CLEAN_UP_S = 5.0


@dataclass(eq=False)
class Pending:
    """An async call. When it has ended, it has a `result` or an `error`, which may be Overdue or SystemExit."""

    result: Any = None
    error: BaseException | None = None
    # By the loop's clock, once it has begun.
    deadline: float = math.inf


class CallRunner:
    def __init__(self, timeout_s: float, on_stuck: Callable[[str], None]) -> None:
        """`on_stuck` is CallGuard's."""
        self._timeout_s = timeout_s
        self._loop = asyncio.new_event_loop()
        # It runs only while the loop does, so that a slow plain function uses up no async call's time.
        self._loop_clock_s = 0.0
        self._tasks: dict[Pending, asyncio.Task[Any]] = {}
        # With the time by which each should have ended.
        self._cancelled: dict[asyncio.Task[Any], float] = {}
        self._plain_thread = DaemonPool(1, timeout_s)
        # For `asyncio.to_thread`, with asyncio's own size.
        self._async_threads = DaemonPool(min(32, (os.cpu_count() or 1) + 4), timeout_s)
        self._loop.set_default_executor(self._async_threads)
        self._guard = CallGuard(timeout_s, on_stuck)

    @property
    def abandoned(self) -> int:
        """Calls that were given up and are still running."""
        ignoring = sum(not task.done() and due < self._loop_clock_s for task, due in self._cancelled.items())
        return ignoring + self._plain_thread.abandoned + self._async_threads.abandoned

    def call(self, work: Callable[[], Any]) -> Any:
        """Throws CallFailed."""
        if self._guard.can_interrupt:
            with _outside_callers_loop():
                return self._guard.run(work)
        began: list[float] = []

        def timed() -> Any:
            began.append(time.monotonic())
            return work()

        future = self._plain_thread.submit(contextvars.copy_context().run, timed)
        while not wait([future], _TICK_S).done:
            if began and time.monotonic() > began[0] + self._timeout_s:
                raise CallFailed from Overdue()
        if (error := future.exception()) and not isinstance(error, KeyboardInterrupt):
            raise CallFailed from error
        return future.result()

    def start(self, work: Awaitable[Any]) -> Pending:
        pending = Pending()
        self._tasks[pending] = self._loop.create_task(self._timed(pending, work))
        return pending

    def cancel(self, pending: Pending) -> None:
        if task := self._tasks.pop(pending, None):
            self._cancel(task)

    def advance(self, seconds: float) -> list[Pending]:
        """Runs the async calls until one ends or the time is up, and returns those that have ended."""
        first = functools.partial(asyncio.wait, list(self._tasks.values()), return_when=asyncio.FIRST_COMPLETED)
        self._run_loop(first, seconds)
        ended = []
        for pending, task in list(self._tasks.items()):
            if task.done():
                pending.error = asyncio.CancelledError() if task.cancelled() else task.exception()
                pending.result = None if pending.error else task.result()
            elif self._loop_clock_s > pending.deadline:
                pending.error = Overdue()
                self._cancel(task)
            else:
                continue
            del self._tasks[pending]
            ended.append(pending)
        return ended

    def close(self) -> None:
        try:
            if tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    self._cancel(task)
                self._run_loop(functools.partial(asyncio.wait, tasks), min(_CLEAN_UP_S, self._timeout_s))
        finally:
            self._guard.close()
            self._plain_thread.shutdown()
            self._loop.close()

    async def _timed(self, pending: Pending, work: Awaitable[Any]) -> Any:
        pending.deadline = self._loop_clock_s + self._timeout_s
        self._guard.renew()
        try:
            return await work
        finally:
            self._guard.renew()

    def _run_loop(self, until: Callable[..., Awaitable[Any]], seconds: float) -> None:
        began = time.monotonic()
        try:
            with _outside_callers_loop():
                self._guard.run(lambda: self._loop.run_until_complete(until(timeout=seconds)), seconds)
        except CallFailed as failed:
            # A call has exited, or has blocked the loop and been interrupted. Its task says so, and the others go on.
            if not isinstance(failed.__cause__, SystemExit | Overdue):
                raise Error(f"the async rewards' event loop has failed: {failed.__cause__!r}") from failed.__cause__
        else:
            self._loop_clock_s += time.monotonic() - began

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        task.cancel()
        # Its outcome is of no use, and asyncio would log one that nobody has read.
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._cancelled = {each: due for each, due in self._cancelled.items() if not each.done()}
        self._cancelled[task] = self._loop_clock_s + self._timeout_s


@contextlib.contextmanager
def _outside_callers_loop() -> Iterator[None]:
    """A notebook calls from within its own event loop, which is blocked until the run ends, so it can be set aside.

    These functions are those that asyncio documents for other implementations of loops and tasks.
    """
    with contextlib.ExitStack() as restore:
        if loop := asyncio._get_running_loop():
            if task := asyncio.current_task():
                asyncio._leave_task(loop, task)
                restore.callback(asyncio._enter_task, loop, task)
            asyncio._set_running_loop(None)
            restore.callback(asyncio._set_running_loop, loop)
        yield
