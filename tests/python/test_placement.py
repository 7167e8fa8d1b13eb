"""Where a run's replicas go, and which engine they run, on imagined GPUs."""

import importlib.metadata
import itertools
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from clients import Client, server_process
from commands import fail, succeed
from gpu_machine import GIB, GpuMachine
from noria.config.file import make_config
from noria.engine import use_threads
from noria.fleet.fleet import Fleet
from noria.fleet.local import start_timeout_s
from noria.fleet.placement import Place, place_replicas
from noria.launch import boot
from noria.machine.cards import Card, find_cards
from noria.store.hub import ModelFiles, open_model
from noria.vllm.command import share_that_is_free
from noria.vllm.installation import has_vllm_for_a_gpu
from runs import settings, write_run

import noria

WEIGHTS = 8


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return GpuMachine(tmp_path / "machine", monkeypatch)


def place(count, free_gib, device="cuda", ranks=1):
    return place_replicas(count, device, ranks, [Card(free * GIB, 80 * GIB) for free in free_gib], WEIGHTS * GIB)


@pytest.mark.parametrize(
    ("count", "free_gib", "device", "ranks", "expected"),
    [
        (1, [71], "cuda", 1, [(0, 0.487)]),
        (2, [71], "cuda", 1, [(0, 0.32), (0, 0.32)]),
        (1, [71, 80], "cuda", 1, [(1, 0.9)]),
        (2, [71, 80], "cuda", 1, [(1, 0.45), (1, 0.45)]),
        (2, [71, 71, 80, 80], "cuda", 2, [(2, 0.9), (3, 0.9)]),
        (2, [71, 71], "cuda", 2, [(0, 0.487), (1, 0.487)]),
        # Other programs hold some cards.
        (1, [71, 41, 80], "cuda", 1, [(2, 0.9)]),
        (1, [71, 41], "cuda", 1, [(1, 0.5)]),
        (1, [71, 10, 0], "cuda", 1, [(0, 0.487)]),
        # A card that is named is not left.
        (1, [80, 71, 80], "cuda:1", 1, [(1, 0.487)]),
        (2, [80, 71, 71, 80], "cuda:1", 2, [(1, 0.487), (2, 0.487)]),
        # An evaluation has no trainer.
        (1, [80], "cuda", 0, [(0, 0.9)]),
        (1, [30, 80], "cuda", 0, [(1, 0.9)]),
        (1, [41, 80], "cuda:0", 0, [(0, 0.5)]),
    ],
)
def test_replicas_take_the_cards_that_the_trainer_leaves(count, free_gib, device, ranks, expected):
    assert place(count, free_gib, device, ranks) == [Place(f"cuda:{index}", share) for index, share in expected]


def test_every_replica_finds_its_share_free_and_the_trainer_keeps_room():
    for count, ranks, free_gib in itertools.product(range(1, 5), (1, 2), itertools.product((45, 60, 80), repeat=3)):
        left = list(free_gib)
        for each in place(count, free_gib, ranks=ranks):
            index, size = int(each.device[5:]), each.share * 80
            assert WEIGHTS < size <= left[index] - 1 + 1e-9
            left[index] -= size + 1
        assert all(left[index] > free_gib[index] / 4 for index in range(ranks))


def test_devices_that_are_no_cards_or_are_not_there():
    assert place(2, [80], "cpu") == [Place("cpu")] * 2
    for device, ranks in [("cuda:2", 1), ("cuda:1", 2), ("cuda:x", 1)]:
        with pytest.raises(noria.BadInput, match="there is no device cuda:"):
            place(1, [80, 80], device, ranks)


def test_vllm_is_asked_for_no_more_than_is_free(machine):
    machine.set_cards((80, 80), (41, 80), (0, 24))
    assert find_cards() == [Card(80 * GIB, 80 * GIB), Card(41 * GIB, 80 * GIB), Card(0, 24 * GIB)]
    assert [card.free for card in find_cards([1])] == [0, 41 * GIB, 0]
    asked = [(None, "auto"), (0.95, "cuda"), (None, "cuda:1"), (0.25, "cuda:1"), (None, "cpu")]
    assert list(itertools.starmap(share_that_is_free, asked)) == [0.9, 0.95, 0.5, 0.25, None]
    assert "at most 1" in fail(2, "serve", "org/model", "--engine=vllm", "--gpu-memory-utilization=90")


def test_auto_says_why_it_passes_over_a_vllm(machine, tmp_path, caplog):
    def obstacle():
        caplog.clear()
        assert not has_vllm_for_a_gpu()
        return caplog.text

    machine.install_vllm()
    assert has_vllm_for_a_gpu()
    machine.install_vllm("0.32.0+cpu")
    assert "built for the CPU" in obstacle()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    machine.install_vllm(python=tmp_path / "env/bin/python")
    assert "No module named 'noria'" in obstacle()
    machine.install_vllm(python=tmp_path / "gone/bin/python")
    assert "cannot run" in obstacle()
    machine.install_vllm()
    machine.install_package("noria", "0.0.1")
    assert "has Noria 0.0.1" in obstacle()


def test_vllm_may_have_the_wheel_for_any_torch(machine):
    machine.install_vllm()
    machine.install_package("noria", importlib.metadata.version("noria").partition("+")[0] + "+torch2.11")
    assert has_vllm_for_a_gpu()


def test_auto_starts_vllm_on_each_card_one_at_a_time(machine, tiny, tmp_path):
    machine.set_cards((70, 80), (80, 80), (80, 80))
    machine.install_vllm()
    config = make_config(settings(tiny, tmp_path / "out", device="cuda", replicas=3, use_peft=False))
    with Fleet(config, open_model(str(tiny)), ranks=1) as fleet:
        assert fleet.context == 300
        assert fleet.notes[1] == "replica-1 runs the vllm engine in 90% of cuda:2"
    for card, shares in {"0": [], "1": ["0.45", "0.45"], "2": ["0.9"]}.items():
        events = [event for event in machine.vllm_events() if event["card"] == card]
        assert [event["event"] for event in events] == ["start", "ready"] * len(shares)
        assert [event["gpu-memory-utilization"] for event in events[::2]] == shares
        assert all(event["max-model-len"] == "-1" and "kv-cache-memory-bytes" not in event for event in events)


def test_auto_falls_back_if_vllm_does_not_start(machine, tmp_path, monkeypatch, caplog):
    machine.set_cards((80, 80))
    machine.install_vllm()
    monkeypatch.setenv("VLLM_FAILS", "the driver is too old")
    # Only the other engines look for the model, and without a GPU they could get no further.
    absent = tmp_path / "absent"
    for engine, cause in [("vllm", "the driver is too old"), ("auto", f"{absent} has no config.json")]:
        config = make_config(settings(absent, tmp_path / engine, device="cuda", replica_engine=engine))
        with pytest.raises(noria.Error, match=cause), Fleet(config, ModelFiles("absent", absent)):
            pass
    assert "because vLLM did not start: replica-0 exited with status 1: the driver is too old" in caplog.text


def test_vllm_gets_time_to_compile_unless_the_run_sets_a_limit():
    run = {"model": "m", "output_dir": "o", "max_steps": 1}
    assert [start_timeout_s(make_config(run), engine) for engine in ("builtin", "vllm")] == [240, 1200]
    assert start_timeout_s(make_config(run | {"server_timeout": 30.0}), "vllm") == 30


def test_serve_with_auto_becomes_vllm_only_for_a_gpu(machine, tiny):
    machine.set_cards((80, 80))
    machine.install_vllm()
    (machine.folder / "torch.py").write_text("raise SystemExit('torch was imported')")
    with server_process("serve", tiny, "--engine=auto"):
        assert len(machine.vllm_events()) == 2
    (machine.folder / "torch.py").unlink()
    (machine.folder / "libcuda.so.1").unlink()
    with server_process("serve", tiny, "--engine=auto", "--device=cpu", "--max-loras=0") as server:
        assert len(Client(server.url).choice([5])["token_ids"]) == 16


def test_a_job_decides_by_its_own_machine(machine, monkeypatch):
    def runs_vllm(engine):
        return boot._runs_vllm({"replica_engine": engine, "on": "hf-jobs"}, Path(__file__).parents[2])

    machine.set_cards((80, 80))
    assert (runs_vllm("auto"), runs_vllm("vllm")) == (False, True)
    machine.install_vllm()
    monkeypatch.syspath_prepend(machine.folder)
    assert (runs_vllm("auto"), runs_vllm("builtin")) == (True, False)
    machine.set_cards()
    assert not runs_vllm("auto")


def test_a_run_records_the_device_that_auto_chose(tiny, tmp_path):
    resolved = json.loads(succeed("train", write_run(tmp_path, tiny, device="auto"), "--dry-run"))
    assert resolved["device"] == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("quota", ["1", "900m"])
def test_a_container_gets_threads_for_its_own_cores_and_not_for_its_hosts(quota, monkeypatch):
    monkeypatch.setenv("CPU_CORES", quota)
    monkeypatch.setattr("noria.engine.set_up_process", lambda _: None)
    monkeypatch.setattr("noria.engine.set_thread_count", lambda _: None)
    with mock.patch("torch.set_num_threads") as set_threads:
        use_threads(None)
    set_threads.assert_called_once_with(1)
