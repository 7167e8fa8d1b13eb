"""Launches on a real Slurm, and on Hugging Face's real client with a stand-in for the Hub."""

import json
import os
import secrets
import shutil
import signal
import ssl
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import trustme
from clients import Client
from gpu_machine import GpuMachine
from jobs_stand_in import TOKEN, USER, JobsStandIn
from launches import AWKWARD, CheapCommands, Launcher, Task, wait_for
from runs import read_metrics
from s3_server import WRITER
from slurm_cluster import SlurmCluster
from stand_ins import AwsSignIn, S3Proxy, save_login
from tiny import load

on_both = pytest.mark.parametrize("site", ["hf-jobs", "slurm"], indirect=True)
on_jobs = pytest.mark.parametrize("site", ["hf-jobs"], indirect=True)
on_slurm = pytest.mark.parametrize("site", ["slurm"], indirect=True)


@pytest.fixture(scope="module")
def s3(s3):
    s3.create_bucket("launches")
    return s3


@pytest.fixture(scope="module")
def slurm():
    with SlurmCluster() as cluster:
        yield cluster


class Site:
    """A scheduler, and a user who launches on it."""

    def __init__(self, on, scheduler, folder, model, env, **settings):
        self.on, self.scheduler, self.env = on, scheduler, env
        self._folder, self._model, self._settings = folder, model, settings
        self.commands = CheapCommands(folder / "commands")
        self.launchers = []

    def prepare(self, cheap=True, launch=(), **changes):
        launch = ({"env": self.commands.env} if cheap else {}) | dict(launch)
        self.task = Task(self._folder, self._model, launch, **self._settings | changes)

    def launch(self, *arguments):
        log = self._folder / f"launcher-{len(self.launchers)}.log"
        self.launchers.append(Launcher(log, self.env, self.task.file, "--on", self.on, *arguments))
        return self.launchers[-1]

    def start_training(self, **changes):
        self.prepare(**changes)
        launcher = self.launch()
        launcher.wait_for(lambda: self.commands.started("train") and "no longer need" in launcher.output)
        return launcher

    def assert_all_end(self):
        wait_for(lambda: not self.scheduler.alive(), self.scheduler.alive)
        pids = [record["pid"] for command in ("serve", "train") for record in self.commands.started(command)]
        wait_for(lambda: not any(map(psutil.pid_exists, pids)))


@pytest.fixture
def site(request, tmp_path, tiny):
    hub = JobsStandIn(tmp_path / "hub")
    if request.param == "slurm":
        cluster = request.getfixturevalue("slurm")
        site = Site("slurm", cluster, tmp_path, tiny, hub.environment | cluster.environment)
    else:
        env = hub.environment | request.getfixturevalue("s3").environment()
        site = Site("hf-jobs", hub, tmp_path, tiny, env, bucket=f"s3://launches/{secrets.token_hex(4)}")
    yield site
    for launcher in site.launchers:
        launcher.vanish()
    hub.close()
    if request.param == "slurm":
        cluster.cancel_everything()


def replicas_of(trainer):
    return json.loads(trainer["command"][-1].removeprefix("--set=replicas="))


@on_jobs
def test_a_run_on_jobs_comes_back_with_its_metrics_and_adapter(site, tiny):
    site.env["JUDGE_KEY"] = judge_key = "judge-0123456789abcdef"
    site.prepare(cheap=False, launch={"secrets": ["JUDGE_KEY"]}, eval_dataset="data/train.jsonl", max_steps=5)
    hub, task = site.scheduler, site.task
    launcher = site.launch()
    # From here on the jobs have only what was shipped.
    launcher.wait_for(lambda: "no longer need" in launcher.output)
    moved = (task.folder / "parts").rename(task.folder / "moved")
    output = launcher.expect(0)
    site.assert_all_end()

    assert [record["step"] for record in read_metrics(task.output_dir)] == [1, 2, 3, 4, 5]
    assert [record["step"] for record in read_metrics(task.output_dir, "eval/reward")] == [0, 5]
    assert any(
        weight.any() for name, weight in load(tiny, task.output_dir / "adapter").named_parameters() if "lora_B" in name
    )
    theirs = hub.work / "run/adapter/adapter_model.safetensors"
    assert (task.output_dir / "adapter" / theirs.name).read_bytes() == theirs.read_bytes()

    given = {job.name: job.spec.pop("secrets") for job in hub.jobs}
    assert given["trainer"]["JUDGE_KEY"] == judge_key and "JUDGE_KEY" not in given["replica-0"]
    assert all((x["HF_TOKEN"], x["AWS_SECRET_ACCESS_KEY"]) == (TOKEN, WRITER[1]) for x in given.values())
    (folder,) = (task.output_dir / "launches").iterdir()
    assert "listening on" in (folder / "replica-0.log").read_text()
    with zipfile.ZipFile(folder / "launch.zip") as archive:
        written = [archive.read(name) for name in archive.namelist()]
    written += [path.read_bytes() for path in task.output_dir.rglob("*") if path.is_file()]
    written += [output.encode(), json.dumps([job.spec for job in hub.jobs]).encode()]
    assert not [secret for secret in (TOKEN, judge_key, *WRITER) if any(secret.encode() in text for text in written)]
    assert not list(hub.folder.rglob("launch.zip")) and not list(task.folder.parent.rglob("ran"))

    moved.rename(task.folder / "parts")
    assert "already holds run" in site.launch("--set=output_dir=elsewhere").expect(2)
    assert len(hub.jobs) == 2


@on_slurm
def test_a_run_on_slurm_goes_on_from_its_checkpoint_after_a_requeue(site, tiny):
    site.prepare(cheap=False, max_steps=30, save_steps=1000)
    task = site.task
    hold = task.folder.parent / "hold"
    hold.touch()
    # Slow until the requeue, so that the run cannot end before it.
    helper = f"""
import os, time
from parts import halves
def score(*row):
    time.sleep(0.1 * os.path.exists({str(hold)!r}))
    return halves.score(*row)
"""
    task.write({"helper.py": helper})
    launcher = site.launch()
    launcher.wait_for(lambda: (task.output_dir / "metrics.jsonl").exists() and read_metrics(task.output_dir))

    (folder,) = (task.output_dir / "launches").iterdir()
    replica = Client((folder / "replica-0.url").read_text())
    assert replica.post("/v1/completions", {"prompt": [5]})[0] == 401
    assert "still has its trainer" in site.launch("--resume").expect(2)
    replica_id = site.scheduler.id_of("replica-0")
    site.scheduler.requeue("trainer")
    hold.unlink()
    assert site.scheduler.id_of("replica-0") == replica_id

    output = launcher.expect(0)
    site.assert_all_end()
    assert output.count("exit status is 143") == 1
    steps = read_metrics(task.output_dir)
    assert [record["step"] for record in steps] == list(range(1, 31))
    # The first trainer's steps are the run's own, and were not made again.
    assert steps[0] == read_metrics_of(task.output_dir / "logs/metrics-before-trainer-2.jsonl")[0]
    load(tiny, task.output_dir / "adapter")
    assert not list(task.folder.parent.rglob("ran"))


def read_metrics_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@on_both
def test_a_killed_trainer_is_restarted_and_its_failure_is_the_launchers(site):
    launch = {"max_restarts": 1, "replica_args": ["--", AWKWARD]}
    launcher = site.start_training(launch=launch, replicas=2, max_staleness=7)
    os.kill(site.commands.started("train")[0]["pid"], signal.SIGKILL)
    launcher.wait_for(lambda: len(site.commands.started("train")) == len(site.commands.started("serve")) == 2)
    site.commands.end_trainer(7)
    assert "killed by SIGKILL" in launcher.expect(7)
    site.assert_all_end()

    _, trainer = site.commands.started("train")
    assert "--resume" in trainer["command"] and len(set(replicas_of(trainer))) == 2
    key = trainer["env"]["NORIA_UPSTREAM_TOKEN" if site.on == "slurm" else "NORIA_UPSTREAM_KEY"]
    for replica in site.commands.started("serve"):
        assert "--max-loras=9" in replica["command"] and replica["command"][-2:] == ["--", AWKWARD]
        assert key == replica["env"]["NORIA_API_KEY"] != TOKEN
    written = [path.read_bytes() for path in site.task.output_dir.rglob("*") if path.is_file()]
    assert not any(key.encode() in text for text in [*written, launcher.output.encode()])


@on_jobs
def test_a_resource_groups_jobs_use_every_gpu_that_it_pays_for(site, tmp_path, monkeypatch):
    machine = GpuMachine(tmp_path / "machine", monkeypatch)
    machine.set_cards((140, 141), (140, 141))
    site.scheduler.job_env["LD_LIBRARY_PATH"] = str(machine.folder)
    launch = {"trainer_flavor": "h200x2", "replica_flavor": "h200x2", "namespace": "66980ecfc1e12a49c8f0e42d"}
    launcher = site.start_training(launch=launch, device="cuda", replica_engine="vllm")
    launcher.wait_for(lambda: len(site.commands.started("train")) == 2)
    site.commands.end_trainer(2)
    launcher.expect(2)
    site.assert_all_end()

    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
    ranks = sorted([rank["env"][name] for name in names] for rank in site.commands.started("train"))
    assert ranks == [["0", "0", "2", "2"], ["1", "1", "2", "2"]]
    assert site.commands.started("serve")[0]["command"][-2:] == ["--", "--tensor-parallel-size=2"]
    assert {job.spec["volumes"][0]["source"] for job in site.scheduler.jobs} == {f"{USER}/jobs-artifacts"}


@on_slurm
def test_slurm_jobs_share_the_cores_and_get_only_the_secrets_that_they_need(site):
    unneeded = {"OPENAI_API_KEY": "a", "AWS_SECRET_ACCESS_KEY": "b", "DATABASE_URL": "postgres://me:hunter2@db/main"}
    plain = {
        "TOKENIZERS_PARALLELISM": "false",
        "NCCL_DEBUG": "WARN",
        "JUDGE_URL": "http://judge:8000",
        "HF_TOKEN": TOKEN,
    }
    site.env |= unneeded | plain | {"JUDGE_KEY": "c"}
    launcher = site.start_training(launch={"secrets": ["JUDGE_KEY"]}, threads=None)
    (trainer,), (replica,) = ([job["env"] for job in site.commands.started(x)] for x in ("train", "serve"))
    for env in trainer, replica:
        assert plain.items() <= env.items() and not unneeded.keys() & env.keys()
        # The one node has eight.
        assert env["SLURM_CPUS_PER_TASK"] == env["CPU_CORES"] == "4"
    assert trainer["JUDGE_KEY"] == "c" and "JUDGE_KEY" not in replica
    (note,) = [line for line in launcher.output.splitlines() if "the jobs do not get" in line]
    assert all(name in note for name in unneeded)


@on_both
def test_replicas_leave_when_the_trainers_job_dies_after_the_launcher(site):
    site.start_training().vanish()
    assert site.scheduler.alive() == ["replica-0", "trainer"]
    os.kill(site.commands.started("train")[0]["supervisor"], signal.SIGKILL)
    site.assert_all_end()
    output = site.launch("--attach").expect(1)
    assert "line 4" in output and "the trainer's job has ended" in output


@on_both
def test_ctrl_c_cancels_every_job(site):
    launcher = site.start_training()
    launcher.process.send_signal(signal.SIGINT)
    launcher.expect(130)
    site.assert_all_end()


@on_jobs
def test_replicas_leave_when_the_trainers_job_runs_out_of_time_after_the_launcher(site):
    site.start_training().vanish()
    site.scheduler.job("trainer").stop("ERROR", "Job timeout")
    site.assert_all_end()
    assert "Job timeout" in site.launch("--attach").expect(143)


@on_jobs
def test_replicas_give_up_on_a_trainer_that_gets_no_hardware(site):
    site.scheduler.unscheduled.add("trainer")
    site.prepare(launch={"start_timeout": "3s"})
    launcher = site.launch()
    launcher.wait_for(lambda: "no longer need" in launcher.output)
    launcher.vanish()
    site.assert_all_end()
    assert "has not started within launch.start_timeout" in site.scheduler.job("replica-0").lines[-1]


@on_both
def test_a_failure_half_way_through_leaves_no_job(site):
    # On Jobs the trainer does start, but the launcher never learns its id.
    site.scheduler.fail_reply_to = "trainer"
    site.prepare(launch={"trainer_sbatch": ["--partition=none"]})
    output = site.launch().expect(1)
    assert ("invalid partition" if site.on == "slurm" else "cannot start trainer: the gateway timed out") in output
    site.assert_all_end()


@on_jobs
@pytest.mark.parametrize(
    ("fault", "start_timeout", "causes"),
    [
        ("sick", "3s", ["no replica became healthy within launch.start_timeout"]),
        ("crash", "1h", ["every replica has ended", "replica-0: the model does not fit"]),
    ],
)
def test_no_trainer_starts_without_a_healthy_replica(site, fault, start_timeout, causes):
    (site.commands.folder / fault).touch()
    site.prepare(launch={"start_timeout": start_timeout})
    output = site.launch().expect(1)
    assert all(cause in output for cause in causes), output
    assert not site.commands.started("train")
    site.assert_all_end()


@on_jobs
def test_an_outage_of_the_hub_ends_nothing_and_loses_no_line(site):
    hub = site.scheduler
    hub.cut_logs["trainer"] = 3
    launcher = site.start_training()
    launcher.wait_for(lambda: "line 4" in launcher.output)
    hub.is_down = True
    launcher.wait_for(lambda: sum("the Hub is down" in line for line in hub.job("replica-0").lines) > 10)
    assert hub.alive() == ["replica-0", "trainer"]
    site.commands.end_trainer(3)
    launcher.wait_for(lambda: hub.job("trainer").ended)
    hub.is_down = False
    lines = launcher.expect(3).splitlines()
    assert [line for line in lines if line.startswith(("line", "the last"))] == [
        *(f"line {number}" for number in range(5)),
        "the last line",
    ]
    site.assert_all_end()


@on_jobs
def test_a_run_stops_in_order_while_its_login_is_still_good(site):
    hub, life_s = site.scheduler, 2 * 86400
    site.env["HF_TOKEN"] = ""
    save_login(Path(site.env["HF_HOME"]), TOKEN, time.time() + life_s)
    launcher = site.start_training()
    launcher.vanish()
    assert "jobs cannot renew the token of `hf auth login`, so a run that is still going in 47." in launcher.output
    site.commands.advance_clocks(life_s - 600)
    site.assert_all_end()
    # SIGTERM is what makes a trainer write its checkpoint.
    assert hub.job("trainer").lines[-1].endswith("exit status is 143")
    assert any("credentials are at their end; launch again with --resume" in x for x in hub.job("trainer").lines)
    assert hub.job("replica-0").stage == "CANCELED"


@on_jobs
def test_no_job_bills_on_once_the_token_is_refused(site):
    site.start_training(launch={"poll_interval": 0.1}).vanish()
    site.scheduler.revoke_token()
    site.assert_all_end()
    assert site.scheduler.job("trainer").lines[-1].endswith("exit status is 143")
    assert any("leaving, because the scheduler no longer" in line for line in site.scheduler.job("replica-0").lines)


@on_jobs
def test_a_profiles_role_addressing_style_and_authority_reach_the_jobs(site, s3, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("launches.localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with S3Proxy(s3, context) as proxy, AwsSignIn() as aws:
        aws.on_issue = lambda keys: setattr(proxy, "credentials", keys)
        (tmp_path / "config").write_text(
            f"[default]\nrole_arn = arn:aws:iam::123456789012:role/runs\nsource_profile = me\n"
            f"ca_bundle = {tmp_path}/ca.pem\ns3 =\n  addressing_style = virtual\n"
            "[profile me]\naws_access_key_id = AKIAME\naws_secret_access_key = opens-every-role\n"
        )
        site.env |= s3.environment(("", "")) | aws.environment() | {"AWS_CONFIG_FILE": str(tmp_path / "config")}
        site.env["AWS_ENDPOINT_URL_S3"] = f"https://localhost:{proxy.port}"
        assert "jobs cannot renew the bucket's temporary credentials" in site.start_training().output
        for name in "ca.pem", "config":
            (tmp_path / name).unlink()
        proxy.credentials = aws.issued[0]
        proxy.requests.clear()
        for (job,) in map(site.commands.started, ("serve", "train")):
            assert "opens-every-role" not in str(job)
            script = "from noria.store.buckets import open_bucket; open_bucket('s3://launches/run')"
            subprocess.run([sys.executable, "-c", script], env=job["env"], check=True)
        assert [request.headers["Host"] for request in proxy.requests] == [f"launches.localhost:{proxy.port}"] * 2


@on_slurm
def test_a_requeued_replica_is_found_at_its_new_address(site):
    launcher = site.start_training()
    site.scheduler.requeue("replica-0")
    launcher.wait_for(lambda: len(site.commands.started("train")) == 2)
    port = next(word for word in site.commands.started("serve")[1]["command"] if word.startswith("--port="))
    assert replicas_of(site.commands.started("train")[1]) == [f"http://127.0.0.1:{port.removeprefix('--port=')}"]
    site.commands.end_trainer(0)
    launcher.expect(0)
    site.assert_all_end()


@on_slurm
def test_a_launch_of_the_first_format_is_attached_to_after_slurm_has_forgotten_it(site):
    site.prepare()
    shutil.copytree(Path(__file__).parents[1] / "fixtures/launches/v1", site.task.output_dir)
    site.launch("--attach").expect(143)


@on_jobs
def test_nothing_is_started_for_a_launch_that_cannot_work(site):
    site.prepare()
    assert "cannot read the model no/such on the Hub" in site.launch("--set=model=no/such").expect(2)
    site.scheduler.public = True
    assert "anyone could read" in site.launch().expect(2)
    assert "does not exist" in site.launch("--set=bucket=s3://absent/run").expect(2)
    assert not site.scheduler.jobs
