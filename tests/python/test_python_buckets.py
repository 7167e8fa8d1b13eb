"""Buckets written in Python, as the core's threads call them.

What could deadlock or crash runs in a process of its own, which has no time-out that needs the GIL.
"""

import itertools
import subprocess
import sys
import time
from pathlib import Path

import pytest
from memory_bucket import MemoryBucket
from noria.store.calls import RetryAfter

from noria import BadInput, Corrupt, Error, NotFound, Retryable

PRELUDE = """
import gc, sys, threading, time, numpy as np, noria
from memory_bucket import MemoryBucket, pause_at
from noria import _core

def tensors(size=1):
    return [("w", "U8", [size], np.zeros(size, np.uint8))]

options = _core.WeightPublisherOptions()
options.run_id = "run"
"""


def run(script, *arguments, before=""):
    command = [sys.executable, "-c", before + PRELUDE + script, *map(str, arguments)]
    ended = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


def raising(*faults):
    """A `before` that raises these in turn."""
    left = list(faults)

    def before(*_):
        if left:
            raise left.pop(0)

    return before


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        *((kind("the cause"), kind) for kind in (NotFound, BadInput, Corrupt, Retryable, Error)),
        (FileNotFoundError("the cause"), NotFound),
        (PermissionError("the cause"), BadInput),
        (TimeoutError("the cause"), Retryable),
        (KeyError("the cause"), Error),
        (SystemExit("the cause \udc80"), Error),
    ],
)
def test_errors_keep_their_kind_and_cause(raised, kind):
    bucket = MemoryBucket(patience_s=0)
    bucket.before = raising(raised)
    with pytest.raises(Error, match="the cause") as failure:
        bucket.get("key")
    assert failure.type is kind


def test_passing_faults_are_ridden_out_after_the_pause_that_is_asked_for():
    bucket = MemoryBucket()
    bucket.before = raising(ConnectionResetError(), RetryAfter("slow down", 0.5))
    start = time.monotonic()
    assert bucket.put("a/key", b"x")
    assert time.monotonic() - start >= 0.5
    assert bucket.objects == {"a/key": b"x"}


def test_a_lost_acknowledgement_is_told_from_a_rival():
    class Lossy(MemoryBucket):
        def upload(self, key, pieces):
            if super().upload(key, iter([b"theirs"]) if key == "rival" else pieces):
                raise ConnectionResetError
            return False

    bucket = Lossy()
    assert bucket.put("ours", b"ours")
    assert not bucket.put("ours", b"ours")
    assert not bucket.put("rival", b"ours")


def test_other_tools_keys_are_left_out_of_a_listing():
    bucket = MemoryBucket()
    bucket.objects = dict.fromkeys(["a/z", "a/", "a/.hidden", "a/é\udc80", "a/x\na/y", "ab/1", "a/b"], b"")
    assert bucket.keys("a") == ["a/b", "a/z"]


def test_a_large_object_streams_both_ways(tmp_path):
    # An anchor goes up from a scratch file and is read back. Neither that file nor the untouched zeros are heap.
    script = """
import re
from pathlib import Path
heap = lambda: int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) << 10
seen = {"up": [], "down": []}

class Large(MemoryBucket):
    def upload(self, key, pieces):
        if "safetensors" not in key:
            return super().upload(key, pieces)
        with open(sys.argv[1], "wb") as file:
            file.writelines(seen["up"].append(heap()) or piece for piece in pieces)
        return super().upload(key, [])

    def download(self, key, start):
        if "safetensors" not in key:
            yield from super().download(key, start)
            return
        with open(sys.argv[1], "rb") as file:
            while piece := file.read(1 << 20):
                yield seen["down"].append(heap()) or piece

before = heap()
_core.WeightPublisher(Large(), tensors(128 << 20), options).flush()
print(*(len(heaps) for heaps in seen.values()), max(seen["up"] + seen["down"]) - before)
"""
    up, down, growth = map(int, run(script, tmp_path / "object").split())
    assert min(up, down) >= 128 and growth < 32 << 20


HANG = """
bucket, arrivals = MemoryBucket(), threading.Semaphore(0)
publisher = _core.WeightPublisher(bucket, tensors(), options)
publisher.flush()
def hang(*_):
    arrivals.release()
    while True:
        {wait}
bucket.before = hang
follower = _core.WeightFollower(bucket, tensors(), None)
publisher.publish(1)
arrivals.acquire(), arrivals.acquire()
{end}
"""


@pytest.mark.parametrize(
    ("wait", "end"), list(itertools.product(["time.sleep(1000)", "time.sleep(0)"], ["del follower, publisher", ""]))
)
def test_a_call_that_hangs_holds_up_neither_a_destructor_nor_the_exit(wait, end):
    run(HANG.format(wait=wait, end=end))


def test_a_slow_exit_is_silent_and_the_last_atexit_callback_can_still_publish():
    script = """
import atexit, time
atexit.register(lambda: last.publish(1) or last.flush() or print("published"))
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.5)
time.slow = Slow()
"""
    hanging = HANG.format(
        wait="time.sleep(1000)", end="last = _core.WeightPublisher(MemoryBucket(), tensors(), options)"
    )
    assert run(hanging, before=script) == "published\n"


def test_a_trainer_may_be_dropped_or_left_behind_while_its_lease_is_being_checked(tiny):
    script = """
from noria import engine

def publishing(wait):
    bucket, arrived = MemoryBucket(), threading.Event()
    trainer = _core.Trainer(engine.NativeLearner(sys.argv[1], _core.TrainerOptions()), sys.argv[1])
    state = _core.RunState(trainer, _core.Lease(bucket, _core.LeaseRequest()), None, options, _core.CheckpointOptions())
    trainer.flush()
    bucket.before = pause_at("trainers/", arrived, wait)
    trainer.publish(1)
    arrived.wait()
    return state

state = publishing(lambda: time.sleep(0.2))
del state

# By the collector, on the thread that the trainer waits for.
gc.disable()
dropped, collected = threading.Event(), threading.Event()
cycle = [publishing(lambda: (dropped.wait(), gc.collect(), collected.set()))]
cycle.append(cycle)
del cycle
dropped.set()
collected.wait()

# No frame of this script is left running, so Python destroys its globals at exit.
state = publishing(threading.Event().wait)
"""
    run(script, tiny)


def test_a_bucket_lives_as_long_as_its_users_and_no_longer():
    script = """
import weakref
bucket = MemoryBucket()
objects, alive = bucket.objects, weakref.ref(bucket)
publisher = _core.WeightPublisher(bucket, tensors(), options)
del bucket
publisher.publish(1)
publisher.flush()
assert "manifests/0000000001.json" in objects
del publisher
while alive():
    time.sleep(0.01)
"""
    run(script)


def test_a_daemon_thread_may_be_in_a_bucket_at_exit():
    script = """
import contextlib
bucket = MemoryBucket()
bucket.put("key", b"x")
def read():
    while True:
        with contextlib.suppress(noria.Error):
            bucket.get("key")
for _ in range(4):
    threading.Thread(target=read, daemon=True).start()
time.sleep(0.1)
"""
    run(script)


def test_a_script_that_leaves_bound_objects_in_globals_ends_in_silence(tmp_path):
    script = """
import torch
with noria.Publisher(sys.argv[1]) as publisher, noria.Follower(sys.argv[1]) as follower:
    publisher.publish({"w": torch.ones(4)})
    follower.update({"w": torch.zeros(4)}, wait_for=0)

# A dropped publisher is flushed, even by a collection that interrupts its own upload.
from noria.sync import publisher as module
module.open_bucket = lambda _: bucket
bucket, dropped = MemoryBucket(), threading.Event()
cycle = [noria.Publisher("")]
cycle.append(cycle)
cycle[0].publish({"w": torch.ones(4)})
cycle[0].flush()
gc.disable()
bucket.before = lambda *_: dropped.wait() and gc.collect()
cycle[0].publish({"w": torch.zeros(4)})
del cycle
dropped.set()
while "manifests/0000000001.json" not in bucket.objects:
    time.sleep(0.01)

# As a reward that hangs does, this keeps the globals alive.
threading.Thread(target=lambda: time.sleep(1000), daemon=True).start()
"""
    run(script, tmp_path)
