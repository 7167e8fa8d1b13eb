"""`make launch-test`: whole deployments, with a tiny model and the CPU in place of each GPU."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

import conftest  # noqa: F401 (it turns telemetry off)
import psutil
from clients import Client
from jobs_stand_in import TOKEN, USER, JobsStandIn
from launches import Launcher, Task, wait_for
from runs import ROWS, last_record, read_metrics
from slurm_cluster import SlurmCluster, TwoNodes
from stand_ins import Hub
from tiny import load, make_model

_PATIENCE_S = 1500
_ROOT = Path(__file__).parents[2]
_INTEROP = _ROOT / "build/interop"
# It holds the run at a step of the test's choice, for as long as a file is there.
_HELD_REWARD = """
import os, time
from parts import halves
def score(*row):
    time.sleep(0.05 * os.path.exists({hold!r}))
    return halves.score(*row)
"""


def ranks_of(task):
    """Each one's network namespace, by its number."""
    found = {}
    for process in psutil.process_iter(["cmdline", "cwd"]):
        is_ours = str(task.output_dir) in (process.info["cwd"] or "")
        if is_ours and {"noria.child", "train"} <= set(process.info["cmdline"] or []):
            found[int(process.environ()["RANK"])] = process, Path(f"/proc/{process.pid}/ns/net").readlink()
    return found


@pytest.mark.timeout(_PATIENCE_S)
@pytest.mark.parametrize("learner", ["native", "transformers"])
def test_two_ranks_on_two_slurm_nodes_train_and_resume(tmp_path, learner):
    """In a full run each rank holds a part of the state, so a checkpoint needs both."""
    model, hold = make_model(tmp_path / "model", "llama"), tmp_path / "hold"
    launch = {"trainer_sbatch": ["--nodes=2"], "replica_args": [], "max_restarts": 1, "poll_interval": 1}
    steps = {"max_steps": 60, "save_steps": 1000, "per_device_train_batch_size": 64, "learning_rate": 2e-3}
    task = Task(tmp_path, model, launch, trainer=learner, use_peft=False, server_timeout=600, **steps)
    task.write({"helper.py": _HELD_REWARD.format(hold=str(hold))})
    hold.touch()

    def wait_for_a_step_after(step):
        wait_for(lambda: last_record(task.output_dir)["step"] > step or launcher.process.poll(), seconds=_PATIENCE_S)
        assert launcher.process.poll() is None, launcher.output

    with TwoNodes() as nodes, SlurmCluster(nodes) as slurm:
        launcher = Launcher(tmp_path / "log", slurm.environment, task.file, "--on=slurm", prefix=nodes.on(0))
        try:
            wait_for_a_step_after(1)
            first = ranks_of(task)
            assert sorted(first) == [0, 1] and first[0][1] != first[1][1]

            slurm.requeue("trainer")
            launcher.wait_for(lambda: "resuming run" in launcher.output)
            assert "saved step" in launcher.output and "exit status is 143" in launcher.output
            wait_for_a_step_after(last_record(task.output_dir)["step"])

            ranks_of(task)[1][0].kill()
            launcher.wait_for(lambda: launcher.output.count("resuming run") == 2)
            hold.unlink()
            output = launcher.expect(0, _PATIENCE_S)
            wait_for(lambda: not slurm.alive() and not ranks_of(task))
        finally:
            launcher.vanish()

    assert output.count("starting 2 ranks on") == 3 and "after step 0" not in output
    records = read_metrics(task.output_dir)
    assert [record["step"] for record in records] == list(range(1, 61))
    before = (task.output_dir / "logs/metrics-before-trainer-2.jsonl").read_text().splitlines()
    assert records[0] == json.loads(before[0])
    first_reward, last_reward = (sum(r["reward"] for r in part) / 10 for part in (records[:10], records[-10:]))
    assert last_reward > first_reward + 0.1
    load(task.output_dir / "model")


def python_with_vllm(folder):
    """An image that has vLLM and this very Noria, so that the job installs nothing."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    theirs = [path for path in _INTEROP.glob("lib/*/site-packages/*") if "noria" not in path.name]
    for path in [*theirs, *Path(sysconfig.get_path("purelib")).glob("*noria*")]:
        (packages / path.name).symlink_to(path)
    script = (_INTEROP / "bin/vllm").read_text().partition("\n")[2]
    (folder / "bin/vllm").write_text(f"#!{folder}/bin/python\n{script}")
    shutil.copymode(_INTEROP / "bin/vllm", folder / "bin/vllm")
    return folder / "bin/python"


@pytest.mark.timeout(_PATIENCE_S)
@pytest.mark.parametrize("engine", ["builtin", "vllm"])
def test_the_reference_deployment_passes_a_rehearsal(tmp_path, engine):
    if engine == "vllm" and not _INTEROP.exists():
        pytest.skip("there is no vLLM: `make interop` installs one")
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 128}
    model = make_model(tmp_path / "model", "llama", **sizes)
    rows = (row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS)
    lines = (json.dumps(row | {"reward_model": {"ground_truth": "4"}}) + "\n" for row in rows)
    (tmp_path / "rows.jsonl").write_text("".join(lines))
    example = shutil.copytree(_ROOT / "examples/math", tmp_path / "math")
    # No tiny model boxes an answer, so a second reward gives it something to learn.
    shutil.copy(_ROOT / "tests/python/runs.py", example)
    changes = {
        "model": model,
        "dataset": tmp_path / "rows.jsonl",
        "reward_funcs": json.dumps([f"{example}/rewards.py:boxed_answer", f"{example}/runs.py:lower_half"]),
        "output_dir": tmp_path / "run",
        "bucket": f"hf://buckets/{USER}/runs/first",
        "bucket_mount": tmp_path / "lora",
        "device": "cpu",
        "threads": 1,
        "replica_engine": engine,
        "max_steps": 28,
        "per_device_train_batch_size": 16,
        "max_inflight_tasks": 32,
        "max_completion_length": 4,
        "learning_rate": 0.01,
        "launch.ranks_per_node": 2,
        "launch.packages": "[]",
        "launch.poll_interval": 2,
        "launch.trainer_flavor": "cpu-upgrade",
        "launch.replica_flavor": "cpu-upgrade",
        "launch.replica_image": "replica-image",
        "launch.replica_args": json.dumps(
            ["--kv-cache-gib=0.1", *(["--", "--enforce-eager", "--dtype=float32"] if engine == "vllm" else [])]
        ),
    }
    with Hub(f"{USER}/runs") as bucket:
        hub = JobsStandIn(tmp_path / "hub", bucket)
        hub.images = {"replica-image": python_with_vllm(tmp_path / "image")} if engine == "vllm" else {}
        hub.job_env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        hub.job_env |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_COMPILE_DISABLE": "1"}
        flags = [f"--set={key}={value}" for key, value in changes.items()]
        launcher = Launcher(tmp_path / "log", hub.environment, example / "run.toml", "--on=hf-jobs", *flags)
        try:
            wait_for(lambda: "replicas behind" in launcher.output or launcher.process.poll(), seconds=_PATIENCE_S)
            assert launcher.process.poll() is None, launcher.output
            proxy = Client(hub.job("replica-0").proxy.url, TOKEN)
            wait_for(lambda: proxy.post("/v1/completions", {"prompt": [5]})[0] == 401)
            output = launcher.expect(0, _PATIENCE_S)
            wait_for(lambda: not hub.alive())
        finally:
            launcher.vanish()
            hub.close()

    assert "starting 2 ranks" in output
    assert [len(hub.job(name).spec["volumes"]) for name in ("replica-0", "replica-1", "trainer")] == [2, 2, 1]
    for name in "replica-0", "replica-1":
        (command,) = [line for line in hub.job(name).lines if "noria serve" in line]
        assert "--bucket" not in command and ("--stock" in command) == (engine == "vllm")
        assert {"/v1/load_lora_adapter", "/v1/completions"} <= hub.job(name).proxy.served
    records = read_metrics(tmp_path / "run")
    assert [record["step"] for record in records] == list(range(1, 29))
    # The last steps are past max_staleness, so their samples came from adapters that were read through the mount.
    assert max(record["sample/staleness_mean"] for record in records) <= 4
    trained = load(model, tmp_path / "run/adapter")
    assert any(weight.any() for name, weight in trained.named_parameters() if "lora_B" in name)
