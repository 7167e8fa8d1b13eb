"""Threads for calls that may never return. Those of a ThreadPoolExecutor would fill up, and keep the process alive."""

import functools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


# asyncio takes no other class as a loop's default executor.
class DaemonPool(ThreadPoolExecutor):
    """A thread whose call has outlasted `timeout_s` is abandoned, and a later `submit` replaces it."""

    def __init__(self, size: int, timeout_s: float) -> None:
        super().__init__(size)
        self._size, self._timeout_s = size, timeout_s
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        # When each thread's call is overdue, or None while it has none.
        self._deadlines: dict[threading.Thread, float | None] = {}

    @property
    def abandoned(self) -> int:
        with self._lock:
            return sum(deadline is not None and deadline <= time.monotonic() for deadline in self._deadlines.values())

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, functools.partial(function, *arguments, **keywords)))
        if len(self._deadlines) - self.abandoned < self._size:
            thread = threading.Thread(target=self._work, name="noria-reward", daemon=True)
            with self._lock:
                self._deadlines[thread] = None
            thread.start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Never waits."""
        for _ in range(len(self._deadlines)):
            self._jobs.put(None)

    def _work(self) -> None:
        this = threading.current_thread()
        while job := self._jobs.get():
            future, call = job
            if not future.set_running_or_notify_cancel():
                continue
            self._deadlines[this] = time.monotonic() + self._timeout_s
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            with self._lock:
                self._deadlines[this] = None
                if len(self._deadlines) > self._size and self._was_replaced():
                    del self._deadlines[this]
                    return

    def _was_replaced(self) -> bool:
        now = time.monotonic()
        return sum(deadline is None or deadline > now for deadline in self._deadlines.values()) > self._size
