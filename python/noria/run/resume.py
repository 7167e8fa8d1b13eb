"""A trainer's time in charge of a run: claiming or resuming it, and leaving a checkpoint however it ends."""

import contextlib
from collections.abc import Iterator

from noria import _core, engine
from noria.config.options import checkpoint_options, publisher_options, trainer_options
from noria.config.settings import Config
from noria.monitor.display import Display
from noria.run.folder import RunFolder
from noria.run.ranks import leading_trainer
from noria.store.buckets import open_bucket
from noria.task.inputs import Inputs

# The settings that give a checkpoint's tensors and prompt numbers their meaning.
_FIXED = ("use_peft", "seed", "shuffle_dataset")
_FIXED_FOR_LORA = ("lora_r", "lora_alpha", "use_rslora")


@contextlib.contextmanager
def take_charge(inputs: Inputs, folder: RunFolder, display: Display) -> Iterator[engine.Tenure]:
    """Whatever can be checked is checked before a trainer that is still running is fenced off."""
    config = inputs.config
    bucket, rescue = open_bucket(config.bucket_url), open_bucket(str(folder.rescue))
    request = _lease_request(inputs, folder)
    _core.Lease.check_request(bucket, request)
    bucket.check_writable()
    done = max((saved[-1].step for saved in map(_core.list_checkpoints, [bucket, rescue]) if saved), default=0)
    if done > config.max_steps:
        raise _core.BadInput(f"max_steps is {config.max_steps}, but the run has already done {done}")
    with (
        leading_trainer(config, inputs.model_folder) as trainer,
        _hold(config, folder, trainer, _core.Lease(bucket, request), bucket, rescue, display) as tenure,
    ):
        yield tenure


@contextlib.contextmanager
def _hold(
    config: Config,
    folder: RunFolder,
    trainer: engine.Trainer,
    lease: _core.Lease,
    bucket: _core.Bucket,
    rescue: _core.Bucket,
    display: Display,
) -> Iterator[engine.Tenure]:
    try:
        with contextlib.closing(_restore(config, folder, trainer, lease, [bucket, rescue])) as tenure:
            inherited, history = trainer.steps, folder.logged_bytes()
            if lease.generation > 1:
                display.say(f"resuming run {lease.run_id} after step {inherited}, as version {tenure.version}")
            try:
                yield tenure
            except BaseException:
                if trainer.steps > inherited:
                    _save_on_the_way_out(folder, tenure, lease, rescue, display)
                raise
            if folder.logged_bytes() > history or folder.rescue.exists():
                tenure.checkpoint_now(rescue)
    except BaseException:
        with contextlib.suppress(_core.Error):
            if not trainer.steps and lease.discard_run():
                folder.discard()
        raise


def _lease_request(inputs: Inputs, folder: RunFolder) -> _core.LeaseRequest:
    config = inputs.config
    request = _core.LeaseRequest()
    request.resume, request.run_id, request.max_staleness = folder.resume, folder.run_id, config.max_staleness
    fixed = _FIXED + (_FIXED_FOR_LORA if config.use_peft else ())
    settings = {key: str(getattr(config, key)) for key in fixed}
    if lora := trainer_options(config).lora:
        settings["lora_target_modules"] = str(sorted(lora.target_modules))
    request.identity = settings | {
        "model": f"weights {_core.weights_hash(inputs.model_folder)}",
        "dataset": inputs.prompts.dataset.fingerprint(),
    }
    return request


def _restore(
    config: Config, folder: RunFolder, trainer: engine.Trainer, lease: _core.Lease, buckets: list[_core.Bucket]
) -> engine.Tenure:
    checkpoint = _core.read_newest_checkpoint(buckets) if lease.generation > 1 else None
    folder.create(config, lease.run_id)
    folder.rewind(checkpoint, lease.generation)
    return engine.Tenure(trainer, lease, checkpoint, publisher_options(config), checkpoint_options(config, folder.logs))


def _save_on_the_way_out(
    folder: RunFolder, tenure: engine.Tenure, lease: _core.Lease, rescue: _core.Bucket, display: Display
) -> None:
    """Raises nothing of its own, so that the cause of the run's end is the one reported."""
    step = tenure.trainer.steps
    try:
        # The bucket comes first, because a pre-empted machine's disk is about to go.
        tenure.checkpoint_now(rescue)
        display.say(f"saved step {step} to the bucket; --resume continues from there")
    except (_core.Error, OSError, RuntimeError) as error:
        display.say(f"not saved to the bucket: {error}")
    if lease.lost:
        return
    try:
        tenure.trainer.save_checkpoint(folder.checkpoint(step))
        display.say(f"saved {folder.checkpoint(step)}")
    except (_core.Error, OSError, RuntimeError) as error:
        display.say(f"not saved to {folder.path}: {error}")
