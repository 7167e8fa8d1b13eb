"""One call of an agent, on a thread of its own, and ending it from outside."""

import asyncio
import contextlib
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from noria.task.agents.processes import Offspring
from noria.task.daemon_pool import DaemonPool

_EXECUTOR_THREADS = 32


class EpisodeOver(BaseException):
    """Not an Exception, so that the usual `except Exception` lets it pass."""


class Runner:
    """An async agent gets an event loop of its own too, so that one which blocks holds up no other."""

    def __init__(self, offspring: Offspring, timeout_s: float) -> None:
        self.offspring, self._timeout_s = offspring, timeout_s
        self._lock = threading.Lock()
        # While the agent's code runs.
        self._thread: int | None = None
        self._task: asyncio.Task[Any] | None = None
        self._was_cancelled = False
        self.has_returned = False

    def start(self, agent: Callable[[], Any], report: Callable[[Any, BaseException | None], None]) -> None:
        """`report` gets what the agent returns or raises."""
        # A daemon, because nothing can end a thread that waits in a library.
        threading.Thread(target=self._run, args=[agent, report], name="noria-agent", daemon=True).start()

    def interrupt(self) -> None:
        """Cancels an async agent. Raises in any other, or the second time, once its thread next runs Python code."""
        with self._lock:
            if self._task:
                with contextlib.suppress(RuntimeError):
                    self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            if self._thread and (self._was_cancelled or not self._task):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(EpisodeOver))
            self._was_cancelled = True

    def _run(self, agent: Callable[[], Any], report: Callable[[Any, BaseException | None], None]) -> None:
        self.offspring.enter()
        try:
            report(self._interruptibly(agent), None)
        except BaseException as error:
            self._thread = None
            report(None, error)
        finally:
            self.offspring.leave()
            self.has_returned = True

    def _interruptibly(self, agent: Callable[[], Any]) -> Any:
        self._thread = threading.get_ident()
        try:
            result = agent()
            return asyncio.run(self._awaited(result)) if inspect.isawaitable(result) else result
        finally:
            with self._lock:
                self._thread = self._task = None

    async def _awaited(self, pending: Awaitable[Any]) -> Any:
        asyncio.get_running_loop().set_default_executor(DaemonPool(_EXECUTOR_THREADS, self._timeout_s))
        self._task = asyncio.current_task()
        return await pending
