"""Jobs on Hugging Face, through huggingface_hub."""

import contextlib
import itertools
import math
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_session, get_token
from huggingface_hub.errors import HfHubHTTPError

from noria._core import BadInput, BucketUrl, Error
from noria.config.settings import Config, generated_by
from noria.launch.plan import ARCHIVE_FILE, TRAINER, Plan
from noria.launch.scheduler import Job, Scheduler, SignedOut, State

# The launcher's Python, which is the one that its wheel is for.
_PYTHON_IMAGE = f"python:3.{sys.version_info.minor}-bookworm"
# The default tag is Ubuntu 22.04, whose Boost and libcurl are too old.
_VLLM_IMAGE = "vllm/vllm-openai:v0.32.0-ubuntu2404"
_TIMEOUT_S = 24 * 3600
_PORT = 8000
_MOUNT, _WORK = "/noria/launch", "/noria/work"
_CALL_TIMEOUT_S = 60
_LAST_LINES_S = 10
_STATES = {"RUNNING": State.RUNNING, "COMPLETED": State.SUCCEEDED, "ERROR": State.FAILED}
_STATES |= dict.fromkeys(("CANCELED", "DELETED"), State.CANCELLED)


@contextlib.contextmanager
def _hub(task: str) -> Iterator[HfApi]:
    # By default a call waits forever.
    get_session().timeout = _CALL_TIMEOUT_S
    try:
        yield HfApi(token=get_token())
    except TypeError:
        # A release of the client that is too old must not pass for an outage, which the jobs would sit out.
        raise
    except HfHubHTTPError as error:
        status = error.response.status_code
        kind = SignedOut if status == 401 else BadInput if status in (400, 402, 403, 404) else Error
        raise kind(f"cannot {task}: {' '.join((error.server_message or str(error)).split())} ({status})") from None
    except Exception as error:
        # The client passes on the errors of Xet, and of whichever HTTP library its release uses.
        raise Error(f"cannot {task}: {' '.join(str(error).split()) or type(error).__name__}") from None


def with_owners(plan: Plan) -> Plan:
    """A resource group's id can be the namespace of jobs, but owns no bucket."""
    if plan.namespace and not re.fullmatch("[0-9a-f]{24}", plan.namespace):
        return plan
    with _hub("sign in to Hugging Face") as api:
        user = str(api.whoami()["name"])
    return plan.model_copy(update={"namespace": plan.namespace or user, "archive_owner": user})


def count_weights(model: str) -> int:
    """Of a model on the Hub, or 0 if the Hub does not know."""
    with _hub(f"read the model {model} on the Hub") as api:
        found = api.model_info(model, expand=["safetensors"], timeout=_CALL_TIMEOUT_S).safetensors
    return int(found.total) if found else 0


class HfJobs(Scheduler):
    def __init__(self, plan: Plan, folder: Path) -> None:
        super().__init__(plan, folder)
        self._copiers: dict[str, threading.Thread] = {}

    def describe(self, config: Config, name: str) -> str:
        if "://" not in config.bucket_url or config.bucket_url.startswith("file://"):
            raise BadInput(
                f"the bucket {config.bucket_url} is a folder on this machine, which the jobs cannot reach, and they "
                "share no disk; set bucket to hf://buckets/NAMESPACE/NAME or s3://BUCKET/PREFIX"
            )
        if config.bucket_mount and not config.bucket_url.startswith("hf://"):
            raise BadInput("Jobs can mount only an hf:// bucket; choose one, or leave out bucket_mount")
        request = _request(config, name)
        mount = f", the bucket at {config.bucket_mount}" if config.bucket_mount and name != TRAINER else ""
        return f"flavor {request['flavor']}, image {request['image']}{mount}, at most {request['timeout'] / 3600:g} h"

    def check(self, config: Config) -> None:
        datasets = [(name, "dataset") for part in config.parts().values() for name in (part.dataset, part.eval_dataset)]
        for repo, kind in [(config.model, "model"), *datasets]:
            if repo and not generated_by(repo)[0] and not Path(repo).is_absolute():
                with _hub(f"read the {kind} {repo} on the Hub") as api:
                    api.auth_check(repo, repo_type=kind)
        with _hub(f"use the bucket {self._artifacts}") as api:
            api.create_bucket(self._artifacts, private=True, exist_ok=True)
            is_private = api.bucket_info(self._artifacts).private
        if not is_private:
            raise BadInput(f"the bucket {self._artifacts} is public, so anyone could read the shipped files")

    def submit(self, config: Config, shared: Mapping[str, str], for_trainer: Mapping[str, str]) -> None:
        with _hub(f"upload to the bucket {self._artifacts}") as api:
            key = f"noria/{self.plan.id}/{ARCHIVE_FILE}"
            api.batch_bucket_files(self._artifacts, add=[(self.folder / ARCHIVE_FILE, key)])
        # The Jobs proxy takes the token, and admits any that can read the namespace.
        replica_key = secrets.token_urlsafe(32)
        for name in self.plan.replicas:
            self._submit(config, name, {**shared, "NORIA_API_KEY": replica_key})
        to_replicas = {"NORIA_UPSTREAM_TOKEN": shared["HF_TOKEN"], "NORIA_UPSTREAM_KEY": replica_key}
        self._submit(config, TRAINER, {**shared, **for_trainer, **(to_replicas if self.plan.replicas else {})})

    def jobs(self) -> dict[str, Job]:
        with _hub("list the jobs") as api:
            found = list(
                api.list_jobs(
                    labels={"noria-launch": self.plan.id}, namespace=self.plan.namespace, timeout=_CALL_TIMEOUT_S
                )
            )
        jobs = {}
        for job in found:
            labels, status = job.labels or {}, job.status
            # Whatever the Hub made of the filter, these are the jobs that may be cancelled.
            if labels.get("noria-launch") == self.plan.id:
                detail = f"{status.stage} ({status.message})" if status.message else str(status.stage)
                url = status.expose_urls[0] if status.expose_urls else None
                jobs[labels["noria-job"]] = Job(job.id, _STATES.get(status.stage, State.WAITING), detail, url)
        return jobs

    def cancel(self, job: Job) -> None:
        with _hub("cancel the job") as api:
            api.cancel_job(job_id=job.id, namespace=self.plan.namespace)

    def copy_logs(self, jobs: Mapping[str, Job]) -> None:
        for name, job in jobs.items():
            if name not in self._copiers and job.state is not State.WAITING:
                path = self.folder / f"{name}.log"
                # The Hub sends a log from its start.
                path.write_text("")
                self._copiers[name] = threading.Thread(target=self._copy_log, args=(job, path), daemon=True)
                self._copiers[name].start()

    def finish(self) -> None:
        deadline = time.monotonic() + _LAST_LINES_S
        for copier in self._copiers.values():
            copier.join(max(0, deadline - time.monotonic()))
        with _hub("delete the uploaded files") as api:
            api.batch_bucket_files(self._artifacts, delete=[f"noria/{self.plan.id}/{ARCHIVE_FILE}"])

    @property
    def _artifacts(self) -> str:
        """Where `hf jobs` puts the files that it ships. A job can mount it before it has installed anything."""
        return f"{self.plan.archive_owner or self.plan.namespace}/jobs-artifacts"

    def _submit(self, config: Config, name: str, hidden: Mapping[str, str]) -> None:
        # Here, because an older client, as in some image, is enough for watching and cancelling.
        from huggingface_hub import Volume

        folder = f"noria/{self.plan.id}"
        listen = [] if name == TRAINER else [f"0.0.0.0:{_PORT}"]
        volumes = [Volume(type="bucket", source=self._artifacts, path=folder, mount_path=_MOUNT, read_only=True)]
        # The trainer writes by the URL. Through a mount it could not tell whether a key is taken.
        if config.bucket_mount and name != TRAINER:
            place = BucketUrl.parse(config.bucket_url)
            source = f"{place.owner}/{place.bucket}"
            volumes.append(Volume(type="bucket", source=source, mount_path=config.bucket_mount, read_only=True))
        with _hub(f"start {name}") as api:
            api.run_job(
                **_request(config, name),
                command=["python3", f"{_MOUNT}/{ARCHIVE_FILE}", _WORK, name, *listen],
                env={"HF_ENDPOINT": api.endpoint} if "HF_ENDPOINT" in os.environ else {},
                secrets=dict(hidden),
                volumes=volumes,
                expose=[_PORT] if listen else None,
                labels={"name": f"noria-{name}-{self.plan.id}", "noria-launch": self.plan.id, "noria-job": name},
                namespace=self.plan.namespace,
            )

    def _copy_log(self, job: Job, path: Path) -> None:
        """The client reconnects a few times. This goes on after it has given up, as when a laptop has slept."""
        copied = 0
        # A stream that broke as the job ended lacks the last lines, which the second pass gets.
        for follow in (True, False):
            for failures in itertools.count():
                with contextlib.suppress(Error), _hub("read the log") as api, path.open("a", encoding="utf-8") as file:
                    lines = api.fetch_job_logs(job_id=job.id, namespace=self.plan.namespace, follow=follow)
                    for line in itertools.islice(lines, copied, None):
                        print(line, file=file, flush=True)
                        copied += 1
                    break
                time.sleep(min(30, 1 + failures))


def _request(config: Config, name: str) -> dict[str, Any]:
    settings, role = config.launch, "trainer" if name == TRAINER else "replica"
    wants_gpu = config.device.startswith("cuda")
    flavor = getattr(settings, f"{role}_flavor")
    if not flavor:
        # A GPU should not wait for a CPU by oversight.
        other = settings.replica_flavor if name == TRAINER else settings.trainer_flavor
        if wants_gpu or (config.device == "auto" and other and not other.startswith("cpu-")):
            given = f"device = {config.device!r}" if wants_gpu else f"a job on {other!r}"
            raise BadInput(f"with {given}, launch.{role}_flavor is required; `hf jobs hardware` lists them")
        flavor = "cpu-upgrade"
    on_gpu = not flavor.startswith("cpu-")
    if config.device != "auto" and on_gpu != wants_gpu:
        raise BadInput(f"launch.{role}_flavor = {flavor!r} does not go with device = {config.device!r}")
    if role == "replica" and re.search(r"x([2-9]|\d\d+)$", flavor) and config.replica_engine != "vllm":
        raise BadInput(
            f"a replica would use one GPU of {flavor!r}: take a flavor with one and more replicas, "
            'or set replica_engine = "vllm"'
        )
    image = getattr(settings, f"{role}_image")
    if not image and role == "replica" and config.replica_engine == "vllm":
        if not on_gpu:
            raise BadInput("vLLM's usual image needs a GPU; set launch.replica_flavor, or launch.replica_image")
        image = _VLLM_IMAGE
    # A replica may have started that much earlier, and must outlast the trainer.
    timeout = (settings.timeout or _TIMEOUT_S) + (0 if name == TRAINER else settings.start_timeout)
    return {"flavor": flavor, "image": image or _PYTHON_IMAGE, "timeout": math.ceil(timeout)}
