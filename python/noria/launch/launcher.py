"""`noria launch`: checks what can be checked for free, submits the jobs, and stays with them."""

import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import requires, version
from pathlib import Path

from noria import _core
from noria._core import BadInput, Error
from noria.config.file import load_config
from noria.config.settings import Config, generated_by
from noria.fleet.local import engine_wanted
from noria.launch.archive import refuse_secrets, rehearse, write_archive
from noria.launch.credentials import Credentials, find_credentials
from noria.launch.follow import follow, say
from noria.launch.hf_jobs import count_weights, with_owners
from noria.launch.plan import ARCHIVE_FILE, HF_JOBS, PLAN_FILE, TRAINER, Plan, override, serve_command, shown
from noria.launch.results import fetch_results
from noria.launch.scheduler import Scheduler, open_scheduler
from noria.launch.source import fingerprint
from noria.launch.user_files import UserFiles, find_user_files, unlisted_packages
from noria.launch.wheels import find_wheels
from noria.run.folder import RunFolder
from noria.store.buckets import open_bucket
from noria.store.hub_room import check_room
from noria.task.parts import blaming
from noria.task.task import Given, check_required

_FILES_SHOWN = 30
_NO_WHEEL = "none of this source (`make wheel` builds one), so a job that lacks this Noria compiles it"


def launch(run_file: Path, overrides: Sequence[str], on: str, *, resume: bool, dry_run: bool) -> int:
    """Returns the trainer's exit status."""
    config = load_config(run_file, overrides)
    for name, part in config.parts().items():
        with blaming(name):
            check_required(part, Given())
    if config.bucket_mount and not config.use_peft:
        raise BadInput("replicas can load only adapters from a mount; leave out bucket_mount for a full run")
    remote = on == HF_JOBS
    shipment = find_user_files(run_file, config, with_data=remote)
    plan = _make_plan(config, on, shipment, overrides)
    folder = config.output_dir / "launches" / plan.id
    jobs = {name: open_scheduler(plan, folder).describe(config, name) for name in [*plan.replicas, TRAINER]}
    if not dry_run:
        _refuse_second_launch(config)
    run_id = RunFolder(config, resume).run_id
    credentials = find_credentials(config, remote)
    plan = plan.model_copy(update={"expires_at": credentials.expires_at})
    refuse_secrets(plan, shipment.files, credentials.secret_values())
    if credentials.missing and not dry_run:
        raise BadInput("; ".join(credentials.missing))
    if remote and not dry_run:
        plan = with_owners(plan)

    with tempfile.TemporaryDirectory(prefix="noria-") as scratch:
        archive = Path(scratch, ARCHIVE_FILE)
        wheels = find_wheels(Path(scratch))
        write_archive(archive, plan, shipment.files, wheels, credentials.files)
        notes = [*credentials.missing, *credentials.notes, rehearse(archive)]
        notes += unlisted_packages(shipment, config) if remote else []
        print(_describe(plan, config, shipment, wheels, jobs, credentials, notes), flush=True)
        if dry_run:
            return 0
        _check_bucket(config, resume, run_id)
        scheduler = open_scheduler(plan, folder)
        scheduler.check(config)
        folder.mkdir(parents=True)
        shutil.move(archive, folder)
    (folder / PLAN_FILE).write_text(plan.model_dump_json(indent=2) + "\n", encoding="utf-8")

    try:
        scheduler.submit(config, credentials.shared, credentials.for_trainer)
    except BaseException:
        _end(scheduler)
        raise
    say("the jobs no longer need this command; --attach follows them again, and Ctrl-C cancels them")
    return _stay(scheduler, config, just_submitted=True)


def attach(run_file: Path, overrides: Sequence[str], on: str) -> int:
    config = load_config(run_file, overrides)
    scheduler = _last_launch(config)
    if not scheduler or scheduler.plan.on != on:
        found = f"its last launch was on {scheduler.plan.on}" if scheduler else "nothing was launched from it"
        raise BadInput(f"cannot attach to {config.output_dir}: {found}")
    return _stay(scheduler, config, just_submitted=False)


def _make_plan(config: Config, on: str, shipment: UserFiles, overrides: Sequence[str]) -> Plan:
    count = config.replicas if isinstance(config.replicas, int) and config.objective != "sft" else 0
    # Jobs on other disks have their own, beside the unpacked archive.
    output_dir = str(config.output_dir) if on != HF_JOBS else "../" * len(Path(shipment.run_file).parts) + "run"
    places = [override("output_dir", output_dir), override("bucket", config.bucket_url), *shipment.overrides]
    replaced = {text.partition("=")[0] for text in places}
    return Plan(
        id=f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}",
        on=on,
        namespace=config.launch.namespace,
        bucket=config.bucket_url,
        replicas=[f"replica-{index}" for index in range(count)],
        run_file=shipment.run_file,
        overrides=[*(text for text in overrides if text.partition("=")[0].strip() not in replaced), *places],
        fingerprint=fingerprint(),
        # A job asks only whether it is vLLM.
        replica_engine=engine_wanted(config) or "builtin",
        packages=[*(_optional_packages(config) if on == HF_JOBS else []), *config.launch.packages],
        replica_packages=_requirements({"4bit"}) if on == HF_JOBS and config.load_in_4bit else [],
        env=config.launch.env,
    )


def _optional_packages(config: Config) -> list[str]:
    """The requirements of those of Noria's extras that this run uses."""
    tasks = config.parts().values()
    used = {
        "4bit": config.load_in_4bit,
        "math": any("math_verify" in task.reward_funcs for task in tasks),
        "reasoning-gym": any(generated_by(task.dataset)[0] == "reasoning-gym" for task in tasks),
        "tools": any(task.tools or task.environment_factory or task.agent for task in tasks),
    }
    return _requirements({*config.report_to, *(extra for extra, is_used in used.items() if is_used)})


def _requirements(extras: set[str]) -> list[str]:
    needs = (need.partition(";") for need in requires("noria") or [])
    return [need for need, _, marker in needs if marker.rpartition("==")[2].strip(" '\"") in extras]


def _describe(
    plan: Plan,
    config: Config,
    shipment: UserFiles,
    wheels: list[Path],
    jobs: dict[str, str],
    credentials: Credentials,
    notes: list[str],
) -> str:
    files = list(shipment.files.values())
    lines = [
        f"launch {plan.id} on {plan.on}" + (f", for {plan.namespace}" if plan.namespace else ""),
        f"bucket: {plan.bucket}",
        f"ships Noria {version('noria')} (source {plan.fingerprint}) and {sum(map(os.path.getsize, files)):,} bytes:",
        *(f"    {file}" for file in files[:_FILES_SHOWN]),
        *([f"    and {len(files) - _FILES_SHOWN} more"] if len(files) > _FILES_SHOWN else []),
        f"wheels: {', '.join(wheel.name for wheel in wheels) or _NO_WHEEL}",
        *([f"the trainer also installs: {', '.join(plan.packages)}"] if plan.packages else []),
        f"secrets: {', '.join([*credentials.shared, *credentials.for_trainer]) or 'none to pass'}",
    ]
    addresses = [f"<{name}>" for name in plan.replicas]
    for name, request in jobs.items():
        command = plan.train_command(addresses) if name == TRAINER else serve_command(config, "0.0.0.0", "PORT")
        lines += [f"{name}: {request}", f"    {shown(command)}"]
    return "\n".join([*lines, *(f"note: {note}" for note in notes if note)])


def _check_bucket(config: Config, resume: bool, run_id: str) -> None:
    """The trainer would say the same, but only once every job had been paid for."""
    request = _core.LeaseRequest()
    request.resume, request.run_id = resume, run_id
    bucket = open_bucket(config.bucket_url)
    _core.Lease.check_request(bucket, request)
    bucket.check_writable()
    check_room(config, lambda: _count_weights(config.model))


def _count_weights(model: str) -> int:
    if not Path(model).is_dir():
        return count_weights(model)
    return _core.weights_size(model)[0] if any(Path(model).glob("model*.safetensors")) else 0


def _last_launch(config: Config) -> Scheduler | None:
    plans = config.output_dir.glob(f"launches/*/{PLAN_FILE}")
    folder = max((path.parent for path in plans), default=None)
    return open_scheduler(Plan.read(folder), folder) if folder else None


def _refuse_second_launch(config: Config) -> None:
    last = _last_launch(config)
    try:
        trainer = last.jobs().get(TRAINER) if last else None
    except Error as error:
        # It may have been on another machine's cluster. If it is still running, the new trainer fences it off.
        say(f"warning: cannot tell whether the last launch has ended: {error}")
        return
    if trainer and not trainer.ended:
        raise BadInput(
            f"the last launch from {config.output_dir} still has its trainer, job {trainer.id}; "
            "follow it with --attach, where Ctrl-C cancels it"
        )


def _stay(scheduler: Scheduler, config: Config, just_submitted: bool) -> int:
    """Only Ctrl-C and the trainer's end cancel the jobs. A closed terminal or pipe leaves them to themselves."""
    try:
        status = follow(scheduler, config.launch, just_submitted, at_end=lambda: _end(scheduler))
    except KeyboardInterrupt:
        _end(scheduler)
        say("cancelled; --attach fetches the metrics so far, and --resume continues")
        raise
    if scheduler.plan.on != HF_JOBS:
        say(f"the run is in {config.output_dir}")
    else:
        try:
            fetch_results(config, scheduler.plan.bucket, finished=status == 0)
        except (Error, OSError) as error:
            print(f"noria: error: cannot fetch the results, so try --attach: {error}", file=sys.stderr)
            return status or 1
    return status


def _end(scheduler: Scheduler) -> None:
    try:
        scheduler.cancel_all()
    except Error as error:
        say(f"warning: jobs of the launch {scheduler.plan.id} may still be running: {error}")
    try:
        scheduler.finish()
    except Error as error:
        say(f"warning: {error}")
