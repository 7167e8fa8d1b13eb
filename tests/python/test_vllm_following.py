"""A vLLM server's following of a real bucket, with two stand-ins for its workers. tests/interop has the real ones."""

import asyncio
import contextlib
import os
import threading
from types import SimpleNamespace as Fields

import pytest
import torch
from noria.sync.shards import Cut
from noria.vllm import WorkerExtension, packing, worker
from noria.vllm.following import Following
from noria.vllm.scatter import Scatter
from relayed_bucket import relay
from safetensors.torch import save_file
from sharded_engine import Engine, checkpoint, nudge
from waiting import wait_until
from weights import assert_same_bits

import noria

CUTS = {"query": Cut(2, dim=0), "output": Cut(2, dim=1), "transposed": Cut(2, dim=1)}
CUTS |= {f"expert.{index}": Cut(2, index=index // 2) for index in range(4)}


class Worker(WorkerExtension):
    def __init__(self, rank, config):
        self.model, self.vllm_config, self.device = Engine(rank, checkpoint()), config, torch.device("cpu")

    def get_model(self):
        return self.model


class Server:
    def __init__(self, base):
        config = Fields(lora_config=None, quant_config=None)
        config.model_config = Fields(model=str(base), revision=None, architectures=["LlamaForCausalLM"])
        config.parallel_config = Fields(data_parallel_size=1, enable_eplb=False)
        config.offload_config = Fields(uva=Fields(cpu_offload_gb=0), prefetch=Fields(offload_group_size=0))
        self.engine_client, self.vllm_config, self.openai_serving_models = self, config, None
        self.workers, self.paused, self.called_in_pause = [Worker(rank, config) for rank in (0, 1)], False, []

    async def collective_rpc(self, method, args=()):
        if self.paused:
            self.called_in_pause.append(method)
        return [getattr(each, method)(*args) for each in self.workers]

    async def is_paused(self):
        return self.paused

    async def pause_generation(self, **_):
        self.paused = True

    async def resume_generation(self):
        self.paused = False

    def assert_serves(self, version, weights):
        wait_until(lambda: self.following.status()["name"] and self.following.status()["version"] == version)
        assert self.following.base_version == version
        for rank, each in enumerate(self.workers):
            assert_same_bits(each.model.state_dict(), Engine(rank, weights).state_dict())

    def last(self, key):
        return [each[key] for each in self.following.last_update["workers"]]


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "repack_head", lambda _: None)
    monkeypatch.setattr(worker, "_end_with", lambda *_: None)
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    save_file(checkpoint(), tmp_path / "base/model.safetensors")


@contextlib.contextmanager
def serving(folder):
    server, loop = Server(folder / "base"), asyncio.new_event_loop()

    async def start():
        server.following = Following(server, str(folder / "bucket"))
        await server.following.start()

    loop.run_until_complete(start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(server.following.close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Run:
    def __init__(self, folder, is_sharded=True, **options):
        self.folder, self.weights = folder, checkpoint()
        split = (lambda name, _: CUTS.get(name)) if is_sharded else None
        options = {"base": folder / "base", "run_id": "run", "anchor_interval": 99} | options
        self.publisher = noria.Publisher(folder / "source", serving_split=split, **options)

    def publish(self, step=None, damaged_share=None):
        if step:
            nudge(self.weights, step)
        version = self.publisher.publish(self.weights)
        self.publisher.flush()
        relay(self.folder / "source", self.folder / "bucket", damaged_share)
        return version, self.weights


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_pause_is_one_write_of_the_changes_that_each_worker_holds(tmp_path, is_sharded):
    run = Run(tmp_path, is_sharded)
    with serving(tmp_path) as server:
        server.assert_serves(*run.publish())
        for step in (1, 2):
            before = [Engine(rank, run.weights) for rank in (0, 1)]
            server.assert_serves(*run.publish(step))
        server.assert_serves(*run.publish())
    assert server.called_in_pause == ["noria_write"] * 2
    pairs = [
        zip(old.parameters(), new.model.parameters(), strict=True)
        for old, new in zip(before, server.workers, strict=True)
    ]
    assert server.last("changes") == [sum(int((old != new).sum()) for old, new in each) for each in pairs]
    if is_sharded:
        held = sum(weight.nbytes // (2 if name in CUTS else 1) for name, weight in run.weights.items())
        assert server.last("held_bytes") == [held, held]


def test_no_worker_takes_a_version_until_all_have_verified_it(tmp_path):
    run = Run(tmp_path)
    with serving(tmp_path) as server:
        server.assert_serves(*run.publish())
        run.publish(1, damaged_share=(2, 1))
        wait_until(lambda: server.following.status()["failures"] >= 2)
        assert server.following.status()["error"].startswith("worker 1: ")
        server.assert_serves(0, checkpoint())
        assert not server.called_in_pause
        server.assert_serves(*run.publish(2))
        assert not server.following.status()["error"]


@pytest.mark.parametrize("fault", [MemoryError, RuntimeError])
def test_changes_that_one_worker_could_not_prepare_are_not_lost(tmp_path, monkeypatch, fault):
    run, prepare, faults = Run(tmp_path), Scatter.prepare, [fault]

    def failing_once(*arguments):
        with contextlib.suppress(IndexError):
            raise faults.pop()
        return prepare(*arguments)

    with serving(tmp_path) as server:
        server.assert_serves(*run.publish())
        monkeypatch.setattr(Scatter, "prepare", failing_once)
        server.assert_serves(*run.publish(1))
        server.assert_serves(*run.publish(2))
    assert not faults


@pytest.mark.parametrize("has_base", [False, True])
def test_a_server_joins_a_run_late(tmp_path, has_base):
    run = Run(tmp_path) if has_base else Run(tmp_path, base=None, anchor_interval=2, keep_versions=1)
    for step in range(6):
        run.publish(step)
    with serving(tmp_path) as server:
        server.assert_serves(5, run.weights)
        server.assert_serves(*run.publish(6))


@pytest.mark.parametrize("starts_sharded", [False, True])
def test_a_run_is_resumed_with_or_without_shards(tmp_path, starts_sharded):
    with serving(tmp_path) as server:
        run = Run(tmp_path, starts_sharded)
        server.assert_serves(*run.publish())
        server.assert_serves(*run.publish(1))
        resumed = Run(tmp_path, not starts_sharded)
        server.assert_serves(*resumed.publish(2))
        server.assert_serves(*resumed.publish(3))


def test_workers_on_other_machines_follow_shards_and_no_whole_versions(tmp_path, monkeypatch):
    attach = WorkerExtension.noria_attach
    # There, another process has the server's number.
    monkeypatch.setattr(
        Worker, "noria_attach", lambda self, _, identity: attach(self, os.getppid(), "other" + identity)
    )
    with serving(tmp_path) as server:
        Run(tmp_path, is_sharded=False).publish()
        wait_until(lambda: server.following.status()["incompatible"])
        assert "workers on other machines need sharded versions" in server.following.status()["error"]
    resumed = Run(tmp_path)
    version, weights = resumed.publish(1)
    with serving(tmp_path) as server:
        server.assert_serves(version, weights)
