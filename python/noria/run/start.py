"""Everything that is settled and checked before a run writes anything, and so all that a dry run does."""

import dataclasses
from dataclasses import dataclass

from noria import _core
from noria._core import BadInput
from noria.config.defaults import inherited_values, to_record
from noria.config.file import with_values
from noria.config.options import trainer_options
from noria.config.settings import Config
from noria.fleet.teacher import Teacher, open_teacher_files
from noria.machine import torchrun
from noria.run.folder import RunFolder
from noria.run.saved_state import SavedState
from noria.store.buckets import open_bucket
from noria.store.hub import ADAPTER_WEIGHTS
from noria.store.hub_room import check_room
from noria.task.inputs import Inputs, open_inputs
from noria.task.lessons import Lessons
from noria.task.task import Given

# The settings that give a checkpoint's tensors and prompt numbers their meaning.
_FIXED = ("use_peft", "seed", "shuffle_dataset", "load_in_4bit")
_FIXED_FOR_LORA = ("lora_r", "lora_alpha", "use_rslora")
_ROWS = "set of answers or other columns (allow_changed_dataset = true accepts that)"


@dataclass(frozen=True)
class Start:
    # Their config has no value left to choose.
    inputs: Inputs
    folder: RunFolder
    # The step of the checkpoint to go on from, if that is not the newest.
    from_step: int | None
    # For a new run that goes on from another's state.
    saved: SavedState | None = None
    # For a supervised run.
    lessons: Lessons | None = None
    # For a distilling run. It has not been started or asked yet.
    teacher: Teacher | None = None

    def buckets(self) -> list[_core.Bucket]:
        """The run's own, and the one for checkpoints that it refuses."""
        return [open_bucket(self.inputs.config.bucket_url), open_bucket(str(self.folder.rescue))]

    def check(self, buckets: list[_core.Bucket]) -> _core.LeaseRequest:
        """Raises BadInput unless this run can start or go on there. It disturbs no trainer that is running."""
        config, request = self.inputs.config, self._lease_request()
        _core.Lease.check_request(buckets[0], request)
        check_room(config, lambda: _core.weights_size(self.inputs.model.folder)[0])
        saved = sorted((each.generation, each.step) for bucket in buckets for each in _core.list_checkpoints(bucket))
        steps = [step for _, step in saved]
        if self.from_step is not None and self.from_step not in steps:
            found = f"those of steps {', '.join(map(str, sorted(set(steps))))}" if steps else "none"
            raise BadInput(f"there is no checkpoint of step {self.from_step}; {config.bucket_url} has {found}")
        done = self.from_step if self.from_step is not None else steps[-1] if steps else 0
        if done > config.max_steps:
            raise BadInput(f"max_steps is {config.max_steps}, but the run has already done {done}")
        return request

    def _lease_request(self) -> _core.LeaseRequest:
        config, model, dataset = self.inputs.config, self.inputs.model, self.inputs.prompts.dataset
        request = _core.LeaseRequest()
        request.resume, request.run_id = self.folder.resume, self.folder.run_id
        request.max_staleness, request.settings = config.max_staleness, to_record(config)
        identity = {key: str(getattr(config, key)) for key in _FIXED + (_FIXED_FOR_LORA if config.use_peft else ())}
        if (lora := trainer_options(config).lora) and not model.adapter:
            identity["lora_target_modules"] = str(sorted(lora.target_modules))
        identity["model"] = f"weights {_core.weights_hash(model.folder)}"
        if model.adapter:
            identity["model"] += f" with adapter {_core.weights_hash(model.adapter / ADAPTER_WEIGHTS)}"
        use = {"grpo": "", "sft": f" for sft on {config.completion_column!r}", "distill": " for distill"}[
            config.objective
        ]
        request.identity = identity | {"dataset": dataset.fingerprint() + use, _ROWS: dataset.digest()}
        request.may_change = {_ROWS} if config.allow_changed_dataset else set()
        return request


def prepare(config: Config, given: Given, resume: bool, from_step: int | None) -> Start:
    folder = RunFolder(config, resume or from_step is not None)
    if folder.resume and (recorded := _core.Lease.settings_of(open_bucket(config.bucket_url))) is not None:
        config = with_values(config, inherited_values(config, recorded, folder.earlier_config))
    inputs = open_inputs(config, given)
    lessons = Lessons(inputs) if config.objective == "sft" else None
    teacher, tokenizer = None, inputs.text.tokenizer
    if config.objective == "distill":
        teacher = Teacher(inputs.config, open_teacher_files(config, tokenizer), tokenizer, torchrun.local_ranks())

    from noria.learners.choice import choose_learner

    trainer, obstacle = choose_learner(inputs.config, inputs.model, torchrun.ranks())
    if obstacle:
        inputs.notes.append(f"the native learner is not used: {obstacle}")
    config = inputs.config.model_copy(update={"trainer": trainer})
    return Start(dataclasses.replace(inputs, config=config), folder, from_step, lessons=lessons, teacher=teacher)
