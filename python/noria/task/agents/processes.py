"""Finding and killing the processes that agents start, wherever those have gone since.

A process that `subprocess` or `os.system` starts for an agent gets a mark in its environment, which its descendants
keep even as orphans. Any other is found as a child of the agent's thread.

`python processes.py PID MARK` waits until its parent has died, and then kills what bears the mark. So this file imports
nothing of Noria's.
"""

import contextlib
import functools
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_VARIABLE = "NORIA_EPISODE"
_RUN_MARK = re.compile("noria-[0-9a-f]{9}")
# multiprocessing starts these on first use, for the whole program.
_SHARED = re.compile(rb"from multiprocessing\.(resource_tracker|forkserver) import")
_PATIENCE_S = 5.0


class Offspring:
    """The processes of one episode."""

    def __init__(self, run_mark: str) -> None:
        self._run_mark, self.mark = run_mark, f"{run_mark}/{secrets.token_hex(8)}"
        self.is_marked = False
        self._thread: int | None = None
        self._left_behind: set[int] = set()

    def enter(self) -> None:
        """On the agent's thread. The threads that it starts inherit the name, but not the context."""
        _current.set(self)
        self._thread = threading.get_native_id()
        with contextlib.suppress(OSError):
            Path("/proc/thread-self/comm").write_text(self._run_mark)

    def leave(self) -> None:
        """On that thread, whose children pass to another when it ends."""
        self._left_behind, self._thread = self.children(), None

    def children(self) -> set[int]:
        thread = self._thread
        return _children_of(thread) if thread else self._left_behind


_current: ContextVar[Offspring | None] = ContextVar("offspring", default=None)


class Reaper:
    """For one run."""

    def __init__(self) -> None:
        _mark_new_processes()
        self.mark = f"noria-{secrets.token_hex(5)[:9]}"
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), self.mark]
        self._survivor = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def kill(self, broods: Collection[Offspring]) -> None:
        marks = [brood.mark for brood in broods if brood.is_marked]
        children = {child for brood in broods for child in brood.children()}
        children = {pid for pid in children if not _SHARED.search(_read(f"/proc/{pid}/cmdline"))}
        if marks or children:
            _kill(marks, children)

    def owns(self, thread: int | None) -> bool:
        """Whether that thread is an agent's, or was started by one."""
        return _read(f"/proc/self/task/{thread}/comm").strip() == self.mark.encode()

    def close(self) -> None:
        threads = filter(self.owns, map(int, os.listdir("/proc/self/task")))
        _kill([self.mark], {child for thread in threads for child in _children_of(thread)})
        self._survivor.kill()
        self._survivor.wait()


def _mark() -> str | None:
    if offspring := _current.get():
        offspring.is_marked = True
        return offspring.mark
    # A thread that an agent has started may be in a pool that now works for another, so it is the whole run's.
    name = _read("/proc/thread-self/comm").decode(errors="replace").strip()
    return name if _RUN_MARK.fullmatch(name) else None


class _Starts:
    """A fork while a program is being started would inherit its pipes, and hold up that agent until the fork ends."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads: set[int] = set()
        release = self._changed.release
        os.register_at_fork(before=self._wait, after_in_parent=release, after_in_child=release)

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        try:
            with self._changed:
                self._threads.add(threading.get_ident())
            yield
        finally:
            with self._changed:
                self._threads.discard(threading.get_ident())
                self._changed.notify_all()

    def _wait(self) -> None:
        self._changed.acquire()
        self._changed.wait_for(lambda: self._threads <= {threading.get_ident()}, _PATIENCE_S)


@functools.cache
def _mark_new_processes() -> None:
    """A thread cannot have an environment of its own, so the two ways to start a program are wrapped."""
    start, system = subprocess.Popen.__init__, os.system
    place_of_env = 10
    starts = _Starts()

    @functools.wraps(start)
    def start_marked(self: Any, *arguments: Any, **keywords: Any) -> None:
        if len(arguments) > place_of_env or not (mark := _mark()):
            return start(self, *arguments, **keywords)
        given = keywords.get("env")
        keywords["env"] = {**(os.environ if given is None else given), _VARIABLE: mark}
        with starts.under_way():
            return start(self, *arguments, **keywords)

    @functools.wraps(system)
    def system_marked(command: Any) -> int:
        return system(f"export {_VARIABLE}={mark}\n{os.fsdecode(command)}" if (mark := _mark()) else command)

    subprocess.Popen.__init__, os.system = start_marked, system_marked  # type: ignore[method-assign]


def _kill(marks: Collection[str], children: set[int]) -> None:
    """Those children, whatever bears one of the marks, and all their descendants, until none of them is alive."""
    doomed, deadline = set(children), time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        parents = _living()
        found = {pid for pid in parents if pid in doomed or _bears(pid, marks)} - {os.getpid()}
        while descendants := {pid for pid, parent in parents.items() if parent in found} - found:
            found |= descendants
        if not found:
            break
        doomed |= found
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    # An agent that hangs, or has gone, would leave zombies.
    for pid in doomed:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def _living() -> dict[int, int]:
    """Each process's parent."""
    stats = {
        int(pid): _read(f"/proc/{pid}/stat").rpartition(b")")[2].split() for pid in os.listdir("/proc") if pid.isdigit()
    }
    return {pid: int(fields[1]) for pid, fields in stats.items() if fields and fields[0] != b"Z"}


def _bears(pid: int, marks: Collection[str]) -> bool:
    if not marks:
        return False
    # A fork that runs no other program has its thread's name, and no mark.
    name, environment = _read(f"/proc/{pid}/comm").strip(), _read(f"/proc/{pid}/environ")
    return any(f"{_VARIABLE}={mark}".encode() in environment or name == mark.encode() for mark in marks)


def _children_of(thread: int) -> set[int]:
    return set(map(int, _read(f"/proc/self/task/{thread}/children").split()))


def _read(path: str) -> bytes:
    """Nothing, of a process that has ended or is another user's."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


if __name__ == "__main__":
    while os.getppid() == int(sys.argv[1]):
        time.sleep(0.5)
    _kill([sys.argv[2]], set())
