"""What a launch ships and refuses before any job exists, and when its replicas leave."""

import contextlib
import os
import re
import shlex
import time
from pathlib import Path

import pytest
from commands import fail, succeed
from launches import AWKWARD, Task
from noria.config.file import load_config
from noria.launch import sbatch_options, source, user_files
from noria.launch.scheduler import Job, State
from noria.launch.source import source_files
from noria.launch.watch import TrainerWatch
from noria.task.task import Given, import_code
from s3_server import WRITER, aws_environment
from stand_ins import save_login

from noria import _core

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/math/run.toml"
TOKEN = "hf_aTokenForThePlan0123456789"
DRY_ON_JOBS = ["--on=hf-jobs", "--dry-run", "--set=bucket=s3://runs/first"]


@pytest.fixture(autouse=True)
def credentials(monkeypatch):
    """A dry run calls nothing, and nothing listens at these."""
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", "http://127.0.0.1:1")
    for name, value in {"HF_TOKEN": TOKEN, **aws_environment("http://127.0.0.1:1")}.items():
        monkeypatch.setenv(name, value)


def shipped(plan, task):
    return sorted(x.removeprefix(f"    {task.folder}/") for x in plan.splitlines() if x.startswith("    /"))


def test_a_dry_run_lists_what_is_needed_and_nothing_that_merely_lies_there(tmp_path):
    task = Task(tmp_path, launch={"include": ["notes.txt", "."]})
    junk = [".env", ".git/config", "prod.env", "tls/server.pem", "parts/__pycache__/x.pyc", "parts/.env"]
    junk += ["env/pyvenv.cfg", "env/lib/site.py", "runs/old/run.json", "runs/old/metrics.jsonl"]
    task.write(dict.fromkeys([*junk, "scratch.py", "parts/table.csv"], ""))
    needed = ["data/train.jsonl", "helper.py", "notes.txt", "parts/halves.py", "rewards.py", "run.toml"]

    plan = succeed("launch", task.file, *DRY_ON_JOBS, '--set=launch.include=["notes.txt"]')
    assert shipped(plan, task) == needed
    assert "HF_TOKEN" in plan and "AWS_SECRET_ACCESS_KEY" in plan
    assert TOKEN not in plan and WRITER[1] not in plan
    everything = succeed("launch", task.file, *DRY_ON_JOBS)
    assert shipped(everything, task) == sorted([*needed, "parts/table.csv", "scratch.py"])
    assert not task.output_dir.exists()


def test_a_login_that_is_about_to_expire_starts_no_job(tmp_path, monkeypatch):
    save_login(tmp_path, TOKEN, time.time() + 300)
    monkeypatch.setattr("huggingface_hub.constants.HF_STORED_TOKENS_PATH", str(tmp_path / "stored_tokens"))
    message = fail(2, "launch", Task(tmp_path).file, "--on=hf-jobs", "--set=bucket=s3://runs/first")
    assert "`hf auth login` will have expired within 10 minutes" in message


def test_the_plans_commands_keep_the_users_text(tmp_path):
    task = Task(tmp_path, launch={"replica_sbatch": [f"--comment={AWKWARD}"], "timeout": "1.5h"}, run_name=AWKWARD)
    lines = succeed("launch", task.file, "--on=slurm", "--dry-run", f"--set=project={AWKWARD}").splitlines()
    sbatch = shlex.split(next(line for line in lines if line.startswith("replica-0: ")))
    assert {f"--comment={AWKWARD}", "--time=90"} <= set(sbatch)
    assert f"--set=project={AWKWARD}" in shlex.split(next(line for line in lines if " noria train " in f" {line}"))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("bucket=runs/bucket", "is a folder on this machine, which the jobs cannot reach"),
        ("device=cuda", "launch.replica_flavor is required"),
        ("launch.trainer_flavor=h200", "does not go with device = 'cpu'"),
        ("replica_engine=vllm", "needs a GPU"),
        ("bucket_mount=/lora", "can mount only an hf:// bucket"),
        ("dataset=absent.jsonl", "absent.jsonl does not exist"),
        ("launch.include=[]", "launch.include ships more files"),
        ('launch.include=["absent"]', "which does not exist"),
        ('launch.include=[".env"]', "may hold secrets"),
        ('launch.include=["notes.txt", "leak.txt"]', "leak.txt holds the value of HF_TOKEN"),
        (f"run_name={WRITER[1]}", "--set holds the value of AWS_SECRET_ACCESS_KEY"),
        (f'launch.env={{HF_TOKEN = "{TOKEN}"}}', "name it in launch.secrets"),
        (f'launch.secrets=["{TOKEN}"]', "takes the names of environment variables"),
        ("launch.timout=1h", "did you mean 'timeout'"),
        ("launch.max_steps=1", "max_steps belongs above the line [launch]"),
        ("launch.timeout=4:00:00", "such as '90m'"),
        ('launch.trainer_sbatch=["--gpus", "1"]', "as one string"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_with_the_cause(tmp_path, setting, cause):
    task = Task(tmp_path)
    task.write({".env": "", "leak.txt": f"token: {TOKEN}"})
    error = fail(2, "launch", task.file, *DRY_ON_JOBS, "--set", setting)
    assert cause in error
    assert TOKEN not in error and WRITER[1] not in error


def test_what_is_left_to_auto_is_decided_by_the_jobs(tmp_path):
    task = Task(tmp_path, device="auto")
    on_gpus = [*DRY_ON_JOBS, "--set=launch.trainer_flavor=h200"]
    assert "with a job on 'h200', launch.replica_flavor is required" in fail(2, "launch", task.file, *on_gpus)
    assert "would use one GPU of 'l4x4'" in fail(2, "launch", task.file, *on_gpus, "--set=launch.replica_flavor=l4x4")
    plan = succeed("launch", task.file, *on_gpus, "--set=launch.replica_flavor=a100-large")
    assert "--device=auto" in plan and "--engine=auto" in plan
    plan = succeed("launch", task.file, "--on=slurm", "--dry-run", "--set=device=cpu")
    assert "--engine" not in plan and "--gpus" not in plan


def test_replica_jobs_serve_the_base_that_is_trained(tmp_path):
    settings = ["load_in_4bit=true", "trust_remote_code=true", "replica_engine=transformers"]
    plan = succeed("launch", Task(tmp_path).file, *DRY_ON_JOBS, *(f"--set={each}" for each in settings))
    assert "--engine=transformers --load-in-4bit --trust-remote-code" in plan


def test_a_missing_secret_is_a_note_in_a_dry_run_and_stops_a_launch(tmp_path):
    task = Task(tmp_path, launch={"secrets": ["NOT_SET_ANYWHERE"]})
    assert "note: launch.secrets names NOT_SET_ANYWHERE" in succeed("launch", task.file, "--on=slurm", "--dry-run")
    assert "NOT_SET_ANYWHERE" in fail(2, "launch", task.file, "--on=slurm")
    assert not task.output_dir.exists()


def test_rewards_whose_packages_only_the_job_has_are_launched_untried(tmp_path):
    task = Task(tmp_path)
    task.write({"helper.py": "import only_in_the_job"})
    assert "No module named 'only_in_the_job'" in fail(2, "launch", task.file, *DRY_ON_JOBS)
    plan = succeed("launch", task.file, *DRY_ON_JOBS, '--set=launch.packages=["only-in-the-job"]')
    assert "note: the rewards were not tried" in plan


def test_a_package_that_only_this_machine_has_is_pointed_out(tmp_path):
    task = Task(tmp_path)
    task.write({"helper.py": "import json, pydantic, xxhash\nscore = None"})
    notes = [line for line in succeed("launch", task.file, *DRY_ON_JOBS).splitlines() if line.startswith("note")]
    assert len(notes) == 1 and "add xxhash to launch.packages" in notes[0]
    assert "note:" not in succeed("launch", task.file, *DRY_ON_JOBS, '--set=launch.packages=["XXHash>=1"]')


def test_a_job_installs_the_extras_that_the_run_uses(tmp_path):
    task = Task(tmp_path, report_to=["trackio"], launch={"packages": ["sympy"]})
    plan = succeed("launch", task.file, *DRY_ON_JOBS)
    assert re.search(r"also installs: trackio>=[\d.]+, sympy\n", plan), plan


def test_data_past_the_limit_is_refused_where_it_would_be_shipped(tmp_path):
    task = Task(tmp_path, model="model")
    task.write({"model/model.safetensors": ""})
    os.truncate(task.folder / "model/model.safetensors", user_files.MAX_BYTES)
    assert "at most 1 GiB" in fail(2, "launch", task.file, *DRY_ON_JOBS)
    succeed("launch", task.file, "--on=slurm", "--dry-run")


def test_the_shipped_source_is_the_checkouts():
    files = source_files()
    built = [path for folder in ("src", "bindings", "cmake") for path in (ROOT / folder).rglob("*") if path.is_file()]
    for path in [*built, *(ROOT / "python").rglob("*.py"), ROOT / "pyproject.toml", ROOT / "CMakeLists.txt"]:
        assert files[str(path.relative_to(ROOT))].read_bytes() == path.read_bytes()


def test_all_that_the_build_adds_to_the_package_is_left_out_of_the_source():
    """An editable install keeps those files apart. In a wheel they would change the fingerprint."""
    built = [path for path in Path(_core.__file__).parent.iterdir() if path.name != "__pycache__"]
    assert built and all((path.name + "/" * path.is_dir()).startswith(source._BUILT) for path in built)


def test_the_example_plans_two_vllm_replicas_with_a_slot_for_every_version():
    plan = succeed("launch", EXAMPLE, *DRY_ON_JOBS, "--set=bucket=hf://buckets/me/runs/first")
    assert "trainer: flavor h200x2" in plan and plan.count("the bucket at /lora") == 2
    lines = plan.splitlines()
    serves = [shlex.split(line) for line in lines if "noria serve" in line]
    assert len(serves) == 2
    assert {"--engine=vllm", "--stock", "--max-loras=6", "--max-lora-rank=1", "--max-model-len=4096"} <= set(serves[0])


@pytest.mark.parametrize(
    ("options", "nodes", "gpus"),
    [
        ("--mem=64G", 1, 0),
        ("--nodes=4 -N2 --gpus-per-node=h100:8", 2, 8),
        ("--nodes=2-4 --gpus=8", 2, 4),
        ("--gres=nvme:1,gpu:a100:4", 1, 4),
        ("--gres=gpu:a100", 1, 1),
    ],
)
def test_the_size_of_a_job_is_read_from_its_sbatch_options(options, nodes, gpus):
    assert (sbatch_options.nodes(options.split()), sbatch_options.gpus_a_node(options.split())) == (nodes, gpus)


@pytest.mark.parametrize(("node_cores", "shares", "each"), [([96] * 4, 10, 8), ([8, 8], 3, 4), ([2], 3, 1)])
def test_every_job_of_a_launch_finds_its_cores_at_once(node_cores, shares, each):
    assert sbatch_options.cores_a_share(node_cores, shares) == each


def test_environments_and_tools_are_shipped_with_what_they_import():
    run_file = ROOT / "examples/wordle/run.toml"
    table = f'environment_factory={{"a: b" = "{run_file.parent}/server.py:WordleService"}}'
    config = load_config(run_file, [table, "reward_funcs=exact_match"])
    shipment = user_files.find_user_files(run_file, config, with_data=True)
    assert {"files/server.py", "files/wordle.py", "files/train.csv"} <= set(shipment.files)
    with contextlib.chdir(run_file.parent):
        assert load_config(run_file, shipment.overrides) == config


def test_the_examples_reward_grades_the_last_box_of_a_finished_answer():
    config = load_config(EXAMPLE)
    (reward,), *_ = import_code(config, Given())
    cases = [
        (r"so \boxed{\frac{1}{2}}.", 9, "0.5", 1),
        (r"\boxed{3}, no: \boxed{4}", 9, "4", 1),
        (r"\boxed{4}, no: \boxed{3}", 9, "4", 0),
        (r"\boxed{\text{even}}", 9, r"\text{even}", 1),
        ("it is 4}", 9, "4", 0),
        (r"\boxed{4", 9, "4", 0),
        (r"\boxed{4} and on", config.max_completion_length, "4", 0),
    ]
    assert reward(
        completions=[[{"content": text}] for text, *_ in cases],
        completion_ids=[[0] * length for _, length, *_ in cases],
        reward_model=[{"ground_truth": truth} for *_, truth, _ in cases],
    ) == [expected for *_, expected in cases]


@pytest.mark.parametrize(
    ("history", "leaves_at"),
    [
        # One answer for each 100 s: absent, waiting, running, failed, cancelled or succeeded.
        ("--wwrrrrrrrrrrrrrrrr", None),
        ("-----", 4),
        ("rrff", 3),
        ("rrcc", 3),
        ("rrs", 2),
        ("rr--", 3),
        ("rrfwwrrfrr-rr", None),
        ("wwwwwwwwwwwww", 12),
        ("wwwwwwwwrwwwwwwwwwr", None),
        ("rrrwwwwwwwwwwww", 14),
    ],
)
def test_replicas_outlast_a_requeue_but_not_the_trainer(history, leaves_at):
    states = {state.name[0].lower(): state for state in State}
    watch = TrainerWatch(now=0, start_s=1000)
    jobs = [Job("1", states[letter], letter) if letter in states else None for letter in history]
    assert next((i for i, job in enumerate(jobs) if watch.reason_to_end(job, now=100 * i)), None) == leaves_at
