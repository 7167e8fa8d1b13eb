"""What the launcher and the jobs need from a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from noria._core import BadInput, Error
from noria.config.settings import Config
from noria.launch.plan import HF_JOBS, TRAINER, Plan


class SignedOut(BadInput):
    """The scheduler does not accept the token."""


class State(Enum):
    # For a first start, or for another after a requeue.
    WAITING = auto()
    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()


@dataclass(frozen=True)
class Job:
    id: str
    state: State
    # The scheduler's own words for the state.
    detail: str
    # Where a replica can be reached, once that is known.
    url: str | None = None

    @property
    def ended(self) -> bool:
        return self.state not in (State.WAITING, State.RUNNING)

    @property
    def crashed(self) -> bool:
        return self.state is State.FAILED


class Scheduler(ABC):
    """The jobs of one launch, by the names "trainer", "replica-0" and so on. Calls that fail raise Error.

    Jobs are found by the launch's id, so that one whose submission was never confirmed is found too.
    """

    def __init__(self, plan: Plan, folder: Path) -> None:
        """`folder` is the launch's own, on the machine of the caller."""
        self.plan = plan
        self.folder = folder

    @abstractmethod
    def describe(self, config: Config, name: str) -> str:
        """What would be asked of the scheduler. It sends nothing, and raises BadInput for what cannot work."""

    def check(self, config: Config) -> None:  # noqa: B027
        """Raises BadInput for what the service says that the jobs could not do."""

    @abstractmethod
    def submit(self, config: Config, shared: Mapping[str, str], for_trainer: Mapping[str, str]) -> None:
        """Submits the replicas and then the trainer, with these secrets. The archive is in the folder."""

    @abstractmethod
    def jobs(self) -> dict[str, Job]:
        """A job that ended long ago may be absent."""

    @abstractmethod
    def cancel(self, job: Job) -> None: ...

    def announce(self, name: str, port: int) -> int:
        """Called in a replica's job, so that `jobs` gives its address. Returns the port to listen on."""
        return port

    def copy_logs(self, jobs: Mapping[str, Job]) -> None:  # noqa: B027
        """Sees to it that NAME.log in the folder grows with each job's output from now on."""

    def finish(self) -> None:  # noqa: B027
        """Once the jobs have ended: completes the logs, and deletes what was uploaded."""

    def cancel_all(self, but: str | None = None) -> None:
        """The trainer first: replicas that are missed here then leave by themselves."""
        failures = []
        for name, job in sorted(self.jobs().items(), key=lambda item: item[0] != TRAINER):
            try:
                if name != but and not job.ended:
                    self.cancel(job)
            except Error as error:
                failures.append(f"{name} ({job.id}): {error}")
        if failures:
            raise Error("; ".join(failures))


def open_scheduler(plan: Plan, folder: Path) -> Scheduler:
    from noria.launch.hf_jobs import HfJobs
    from noria.launch.slurm import Slurm

    return (HfJobs if plan.on == HF_JOBS else Slurm)(plan, folder)
