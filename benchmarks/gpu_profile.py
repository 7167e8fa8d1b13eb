"""The kernels that a piece of work launches, from any thread and from inside CUDA graphs."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from noria.check.device import Device
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_NOISE = re.compile(r"^void |\(anonymous namespace\)::|at::native::|noria::\w+::|c10::|std::")


def profile_kernels(
    title: str, work: Callable[[], object], device: Device, *, passes: int, layers: int, shown: int
) -> dict[str, Any]:
    """Prints the costliest, and returns all. Figures are for one of the work's `passes` through the model.

    The profiler slows later launches too, so call this after all timing. On a CPU it sees this thread's ATen calls.
    """
    activity, kind = (
        (ProfilerActivity.CPU, DeviceType.CPU) if device.is_cpu else (ProfilerActivity.CUDA, DeviceType.CUDA)
    )
    with profile(activities=[activity]) as profiler:
        wall_ms = 1e3 * device.seconds(work) / passes
    nanoseconds, counts = Counter(), Counter()
    # profiler.events() would take seconds to build a tree of these.
    events = [event for event in profiler.profiler.kineto_results.events() if event.device_type() == kind]
    done_ns = 0
    for event in sorted(events, key=lambda event: event.end_ns()):
        # A kernel may start early and wait for the one before it. That time is not its own.
        nanoseconds[event.name()] += event.end_ns() - max(event.start_ns(), done_ns)
        counts[event.name()] += 1
        done_ns = event.end_ns()
    kernels = [
        {"name": _NOISE.sub("", name), "ms": total / 1e6 / passes, "count": counts[name] / passes}
        for name, total in nanoseconds.most_common()
    ]
    busy_ms, launches = nanoseconds.total() / 1e6 / passes, counts.total() / passes
    print(f"\n{title}: {busy_ms:.2f} ms in kernels, of {wall_ms:.2f} ms under the profiler")
    print(f"{launches:.0f} launches and copies, or {launches / layers:.1f} a layer with the head's and all others")
    print("      ms share   count")
    for kernel in kernels[:shown]:
        print(f"{kernel['ms']:8.3f}{kernel['ms'] / busy_ms:6.1%}{kernel['count']:8.1f}  {kernel['name'][:90]}")
    return {"wall_ms": wall_ms, "busy_ms": busy_ms, "launches_per_layer": launches / layers, "kernels": kernels}
