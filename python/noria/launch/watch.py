"""Deciding from a scheduler's answers that a launch is over. No clock, and no calls."""

from noria.launch.scheduler import Job, State

# The trainer is submitted right after the replicas, unless the launcher has died in between.
SUBMISSION_S = 300.0


class TrainerWatch:
    def __init__(self, now: float, start_s: float, submission_s: float = SUBMISSION_S) -> None:
        """The trainer has `submission_s` to appear, and may wait for hardware for `start_s` at a stretch."""
        self._start_s = start_s
        self._appear_by = now + min(start_s, submission_s)
        self._last_running = now
        self._seen = False
        self._suspected = False

    def reason_to_end(self, trainer: Job | None, now: float) -> str | None:
        """It takes two answers in a row, because a job that is being requeued may look ended for a moment."""
        reason = self._reason(trainer, now)
        confirmed = self._suspected or (trainer is not None and trainer.state is State.SUCCEEDED)
        self._suspected = reason is not None
        return reason if confirmed else None

    def _reason(self, trainer: Job | None, now: float) -> str | None:
        if trainer is None:
            return "the trainer has no job" if self._seen or now >= self._appear_by else None
        self._seen = True
        if trainer.ended:
            return f"the trainer's job has ended: {trainer.detail}"
        if trainer.state is State.RUNNING:
            self._last_running = now
        if now - self._last_running > self._start_s:
            return f"the trainer's job has not started within launch.start_timeout: {trainer.detail}"
        return None
