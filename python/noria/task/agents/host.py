"""What a run keeps up for its agents: the gateway, and a thread that clears away what their episodes leave."""

import concurrent.futures.thread
import threading
import time
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext

from noria.task.agents.gateway import Gateway
from noria.task.agents.processes import Offspring, Reaper
from noria.task.agents.runner import Runner

_TICK_S = 0.1
# An agent that has been interrupted gets this long for its `finally`, and twice as long each time after that.
_FIRST_PAUSE_S = 2.0
# For agents to notice that the run has ended.
_LAST_PATIENCE_S = 2.0


class Host:
    """A context manager that may be entered again, as an evaluation does during a run."""

    def __init__(self, service: AbstractContextManager[None] | None = None) -> None:
        """`service` is something that the agents need, and that is up while this is."""
        self._service = service or nullcontext()
        self._depth = 0
        self._lock = threading.Lock()
        # Of episodes that have ended: when each is interrupted next, and the pause after that.
        self._retired: dict[Runner, tuple[float, float]] = {}

    def __enter__(self) -> None:
        if not self._depth:
            with ExitStack() as resources:
                resources.enter_context(self._service)
                self._reaper = resources.enter_context(closing(Reaper()))
                self.gateway = resources.enter_context(closing(Gateway()))
                self._closing = threading.Event()
                self._tender = threading.Thread(target=self._tend, name="noria-agents", daemon=True)
                self._tender.start()
                self._resources = resources.pop_all()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        with self._resources:
            self._closing.set()
            self._tender.join()
            # Those that wait for the model end by themselves. One that has been interrupted before is not waited for.
            waiting = [runner for runner, (_, pause_s) in self._retired.items() if pause_s == _FIRST_PAUSE_S]
            for _attempt in range(2):
                deadline = time.monotonic() + _LAST_PATIENCE_S / 2
                while time.monotonic() < deadline and not all(runner.has_returned for runner in waiting):
                    time.sleep(_TICK_S / 5)
                self._clear_away(list(self._retired))
            self._retired.clear()
            self._let_hung_pools_go()

    def new_runner(self, timeout_s: float) -> Runner:
        return Runner(Offspring(self._reaper.mark), timeout_s)

    def retire(self, runner: Runner, grace_s: float) -> None:
        """Its processes are killed once it has returned, and it is interrupted if it has not within the grace."""
        with self._lock:
            self._retired[runner] = time.monotonic() + grace_s, _FIRST_PAUSE_S

    def _tend(self) -> None:
        while not self._closing.wait(_TICK_S):
            now = time.monotonic()
            with self._lock:
                due = [runner for runner, (at, _) in self._retired.items() if runner.has_returned or at <= now]
                for runner in due:
                    _, pause_s = self._retired.pop(runner)
                    if not runner.has_returned:
                        self._retired[runner] = now + pause_s, 2 * pause_s
            self._clear_away(due)

    def _clear_away(self, runners: list[Runner]) -> None:
        for runner in runners:
            runner.interrupt()
        self._reaper.kill([runner.offspring for runner in runners])

    def _let_hung_pools_go(self) -> None:
        """Python would wait at its exit for every thread of every ThreadPoolExecutor, daemon or not."""
        awaited = concurrent.futures.thread._threads_queues
        for thread in [thread for thread in list(awaited) if self._reaper.owns(thread.native_id)]:
            awaited.pop(thread, None)  # type: ignore[attr-defined]
