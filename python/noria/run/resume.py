"""Taking charge of a run, new or resumed, and leaving a checkpoint however it ends."""

import contextlib
from collections.abc import Iterator

from noria import _core
from noria.config.options import checkpoint_options, publisher_options
from noria.monitor.display import Display
from noria.run.folder import RunFolder
from noria.run.ranks import leading_trainer
from noria.run.results import Results
from noria.run.start import Start


@contextlib.contextmanager
def take_charge(
    start: Start, display: Display, leaves_checkpoint: bool = True
) -> Iterator[tuple[_core.RunState, Results]]:
    """Whatever can be checked is checked before a trainer that is still running is fenced off."""
    bucket, rescue = start.buckets()
    request = start.check([bucket, rescue])
    bucket.check_writable()
    with leading_trainer(start.inputs.config, start.inputs.model) as trainer:
        lease = _core.Lease(bucket, request)
        try:
            with (
                contextlib.closing(_restore(start, trainer, lease, rescue, display)) as state,
                contextlib.closing(Results(start, state, display.say)) as results,
                _leaving_a_checkpoint(start.folder, state, rescue, display)
                if leaves_checkpoint
                else contextlib.nullcontext(),
            ):
                yield state, results
        except BaseException:
            with contextlib.suppress(_core.Error):
                if not trainer.steps and lease.discard_run():
                    start.folder.discard()
            raise


def _restore(
    start: Start, trainer: _core.Trainer, lease: _core.Lease, rescue: _core.Bucket, display: Display
) -> _core.RunState:
    config, model, folder = start.inputs.config, start.inputs.model, start.folder
    resumes = lease.generation > 1
    checkpoint = _core.read_checkpoint_for(trainer, [lease.bucket, rescue], start.from_step) if resumes else None
    folder.create(config, lease.run_id, {reward.name: reward.weight for reward in start.inputs.rewards})
    for damage in folder.rewind(checkpoint, lease.generation):
        display.say(damage)
    publishing, checkpointing = publisher_options(config, model.name), checkpoint_options(config, folder.logs)
    if start.saved:
        trainer.restore(start.saved.tensors)
    from_base = not (model.adapter or start.saved)
    state = _core.RunState(trainer, lease, checkpoint, publishing, checkpointing, starts_from_base=from_base)
    if start.saved:
        start.saved.use_up_prompts(state)
    if resumes:
        display.say(f"resuming run {lease.run_id} after step {trainer.steps}, as version {state.version}")
    if start.from_step is not None:
        # From now on a plain --resume goes on with this history too.
        state.checkpoint_now(rescue)
    return state


@contextlib.contextmanager
def _leaving_a_checkpoint(
    folder: RunFolder, state: _core.RunState, rescue: _core.Bucket, display: Display
) -> Iterator[None]:
    inherited, history = state.trainer.steps, folder.logged_bytes()
    try:
        yield
    except BaseException:
        if state.trainer.steps > inherited:
            _save_on_the_way_out(folder, state, rescue, display)
        raise
    if folder.logged_bytes() > history or folder.rescue.exists():
        state.checkpoint_now(rescue)


def _save_on_the_way_out(folder: RunFolder, state: _core.RunState, rescue: _core.Bucket, display: Display) -> None:
    """Raises nothing of its own, so that the cause of the run's end is the one reported."""
    step = state.trainer.steps
    try:
        # The bucket comes first, because a pre-empted machine's disk is about to go.
        state.checkpoint_now(rescue)
        display.say(f"saved step {step} to the bucket; --resume continues from there")
    except (_core.Error, OSError, RuntimeError) as error:
        display.say(f"not saved to the bucket: {error}")
    # A sharded state may be far more than this machine has room for.
    if state.lease.lost or state.trainer.is_sharded:
        return
    try:
        state.trainer.save_checkpoint(folder.checkpoint(step))
        display.say(f"saved {folder.checkpoint(step)}")
    except (_core.Error, OSError, RuntimeError) as error:
        display.say(f"not saved to {folder.path}: {error}")
