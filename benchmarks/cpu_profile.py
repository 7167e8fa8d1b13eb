"""Where the trainer and the replica spend the timed steps, by Linux's perf."""

import os
import re
import signal
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FOLDER = Path("build/profile")
PERF = ["perf", "--buildid-dir", str(FOLDER.absolute() / "symbols")]
DATA = FOLDER / "perf.data"
HERTZ = 499
SHOWN = 25


@contextmanager
def recording() -> Iterator[None]:
    """Of this process, and those that it starts meanwhile."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    # The installed modules may be stripped.
    for module in Path("build/dev/bindings").rglob("*.so"):
        subprocess.run([*PERF, "buildid-cache", "--update", module], check=True)
    events = ["--event=cpu-clock", f"--freq={HERTZ}", "--clockid=monotonic", "--buildid-mmap", "--no-buildid-cache"]
    with subprocess.Popen([*PERF, "record", "--quiet", *events, f"--pid={os.getpid()}", f"--output={DATA}"]) as perf:
        try:
            yield
        finally:
            perf.send_signal(signal.SIGINT)


def _plain(symbol: str) -> str:
    return re.sub(r"noria::|\(anonymous namespace\)::|N_[A-Z0-9_]+::", "", symbol)[:150]


def show(trainer: int, start: float, end: float) -> None:
    """`trainer` is a process id, and the times are on the monotonic clock."""
    command = [*PERF, "script", f"--input={DATA}", "--fields=pid,ip,sym,dso", f"--time={start:.6f},{end:.6f}"]
    samples: dict[str, Counter[str]] = defaultdict(Counter)
    for line in subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines():
        pid, _, place = line.split(maxsplit=2)
        symbol, _, library = place[:-1].rpartition(" (")
        name = Path(library).name if symbol == "[unknown]" else _plain(symbol)
        samples["trainer" if int(pid) == trainer else "replica and router"][name] += 1
    total = (end - start) * HERTZ * len(os.sched_getaffinity(0))
    print(f"Of the cores' time, {1 - sum(counts.total() for counts in samples.values()) / total:.1%} went unused.")
    for process, counts in samples.items():
        print(f"{counts.total() / total:6.1%} {process}")
        for name, count in counts.most_common(SHOWN):
            print(f"  {count / total:6.1%} {name}")
    print(f"For more: {' '.join(PERF)} report --input={DATA} --time={start:.3f},{end:.3f}", flush=True)
