"""Everything that a run reads, opened and checked before anything starts, the quickest checks first."""

import functools
import hashlib
import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from noria._core import MAX_CANDIDATES, BadInput
from noria.config.defaults import fitted_defaults, steps_from_epochs
from noria.config.objectives import unused_values
from noria.config.settings import Config
from noria.machine.devices import choose_device
from noria.models.description import describe
from noria.store.hub import ModelFiles, open_model
from noria.task.data import Dataset, Example
from noria.task.episodes.director import answers_of
from noria.task.episodes.episode import Episode
from noria.task.episodes.mixed import MixedSetup
from noria.task.episodes.setup import EpisodeSetup
from noria.task.mix import MixedOrder, MixedRows
from noria.task.parts import Part, blaming, open_parts
from noria.task.prompts import PromptOrder
from noria.task.reward_models import RewardModel
from noria.task.rewards import Answers, Reward
from noria.task.starting_point import adapter_settings
from noria.task.streams import Stream
from noria.task.task import Given
from noria.task.text import Text, TooLong

_PROMPTS_CHECKED_AHEAD = 4096


@dataclass(frozen=True)
class Inputs:
    # With max_steps, the device and the defaults that depend on the model filled in.
    config: Config
    model: ModelFiles
    text: Text
    rewards: list[Reward]
    # None for a single-turn task.
    episodes: EpisodeSetup | None
    prompts: PromptOrder
    held_out: list[tuple[Example, list[int]]]
    # For the user, such as about prompts that will be skipped.
    notes: list[str]
    # Held-out rewards can be compared where this is the same.
    evaluation_id: str
    # All of them. `held_out` has those that are answered.
    held_out_rows: Dataset | None = None

    @property
    def is_judged_by_teacher(self) -> bool:
        """Whether it distils and has no rewards or episodes of its own to report."""
        return self.config.objective == "distill" and not self.rewards and not self.episodes

    def encode(self, example: Example) -> list[int]:
        """No tokens for an episode, whose prompt is known only once its environment has been reset."""
        if not self.episodes:
            return self.text.encode(example)
        if setup := self.episodes.for_row(example):
            setup.check_row(example)
        else:
            self.text.encode(example)
        return []

    def fit_to(self, context: int, of_teacher: bool = False) -> list[str]:
        """From now on skips what is too long for replicas with this context. Returns notes for the user."""
        if context >= self.text.context:
            return []
        cure = "raise kv_cache_gib" if isinstance(self.config.replicas, int) else "raise their --max-model-len"
        owner, cure = ("the teacher's", "give it a longer one") if of_teacher else ("the replicas'", cure)
        if context <= (length := self.config.max_completion_length):
            raise BadInput(
                f"{owner} context of {context} tokens cannot hold a prompt and max_completion_length ({length}): "
                + cure
            )
        self.text.context, self.text.context_owner = context, owner
        known = len(self.notes)
        try:
            _check_prompts(self, [example for example, _ in self.held_out])
        except BadInput as error:
            raise BadInput(f"{error}: {cure}") from None
        return [f"{note}; to keep them, {cure}" for note in self.notes[known:]]

    def holding_out(self, rows: Dataset) -> "Inputs":
        """The same, with these held-out rows, and with notes on those alone."""
        other = replace(self, held_out=[], notes=[])
        examples = (rows[index] for index in range(len(rows)))
        other.held_out[:] = _encode_what_fits(other, examples, f"the {len(rows)} held-out prompts")
        return other

    def answers(self, example: Example, completions: list[list[int]]) -> Answers:
        """For a single-turn task."""
        texts = list(map(self.text.decode, completions))
        return Answers(example, completions, texts, in_reasoning=self.text.opens_reasoning(example))

    def answers_in(self, example: Example, episodes: Sequence[Episode]) -> Answers:
        if self.episodes and self.episodes.for_row(example):
            return answers_of(example, episodes)
        return self.answers(example, [episode.sampled for episode in episodes])


def open_inputs(config: Config, given: Given | None = None) -> Inputs:
    for name in config.report_to:
        if importlib.util.find_spec(name) is None:
            raise BadInput(f"report_to names {name}, which is not installed; pip install 'noria[{name}]'")
    unused = unused_values(config)
    config = config.model_copy(update=unused)
    parts = open_parts(config, given or Given())
    dataset, held_out = _rows_of(config, parts)
    rewards = [reward for part in parts.values() for reward in part.task.rewards]
    streams = isinstance(dataset, Stream)
    if streams and config.max_steps == -1:
        raise BadInput("a dataset that has no length has no epochs either; give max_steps")
    config = config.model_copy(update=steps_from_epochs(config, len(dataset)))

    from noria import engine  # noqa: F401 (it sets what torch reads as it loads)

    config = config.model_copy(update={"device": choose_device(config.device)})
    check = functools.partial(describe, trust_remote_code=config.trust_remote_code)
    files = open_model(config.model, config.trust_remote_code, check)
    model = check(files.folder)
    config = config.model_copy(update=adapter_settings(config, files, model))
    config = config.model_copy(update=fitted_defaults(config, model.hidden_size, model.max_positions))
    text = Text(files.tokenizer, config, model.max_positions)
    episodes = _episode_setup(config, parts, files, text, model.vocab_size)
    seed = config.seed if config.shuffle_dataset and not streams else None
    prompts = MixedOrder(dataset, seed) if isinstance(dataset, MixedRows) else PromptOrder(dataset, seed)
    notes = [f'objective = "{config.objective}" does not use {", ".join(unused)}'] if unused else []
    if config.truncates and not config.top_k:
        notes.append(f"sampling with top_k = {MAX_CANDIDATES}, the most candidates that a token can have")
    evaluation_id = _evaluation_id(config, held_out, rewards)
    inputs = Inputs(config, files, text, rewards, episodes, prompts, [], notes, evaluation_id, held_out)
    if config.objective == "sft" and not (rewards or episodes):
        held_out = None
    _check_prompts(inputs, [held_out[index] for index in range(len(held_out))] if held_out else [])
    for reward in rewards:
        if isinstance(reward.function, RewardModel):
            reward.function.load(config)
    return inputs


def _rows_of(config: Config, parts: Mapping[str, Part]) -> tuple[Dataset, Dataset | None]:
    """To train on, and held out."""
    if not config.mix:
        return parts[""].task.dataset, parts[""].task.held_out
    weights = {name: part.weight for name, part in config.mix.items()}
    held_out = {name: part.task.held_out for name, part in parts.items() if part.task.held_out}
    dataset = MixedRows({name: part.task.dataset for name, part in parts.items()}, weights)
    return dataset, MixedRows(held_out) if held_out else None


def _episode_setup(
    config: Config, parts: Mapping[str, Part], files: ModelFiles, text: Text, vocabulary: int
) -> EpisodeSetup | None:
    setups = {}
    for name, own in config.parts().items():
        task, verifiers = parts[name].task, parts[name].verifiers
        if verifiers:
            verifiers.fit(own, files)
        if task.has_episodes:
            with blaming(name):
                setups[name] = EpisodeSetup(
                    own, text, task.environments, task.tools, task.agents, vocabulary, verifiers
                )
    return MixedSetup(config, text, setups) if config.mix and setups else setups.get("")


def _evaluation_id(config: Config, held_out: Dataset | None, rewards: list[Reward]) -> str:
    if not held_out:
        return ""
    weights = [(reward.name, reward.weight) for reward in rewards]
    facts = [held_out.fingerprint(), held_out.digest(), weights, config.max_completion_length]
    if config.teacher_model and not rewards:
        facts += [config.teacher_model, config.temperature]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _check_prompts(inputs: Inputs, held_out: list[Example]) -> None:
    config, prompts = inputs.config, inputs.prompts
    # More than a short run needs, so that a few long prompts at the start are not taken for all of them.
    ahead = min(len(prompts.dataset), max(config.max_steps * config.groups_per_step, 256), _PROMPTS_CHECKED_AHEAD)
    if config.objective != "sft":
        _encode_what_fits(inputs, (prompts[number] for number in range(ahead)), f"the first {ahead} training prompts")
    if held_out:
        inputs.held_out[:] = _encode_what_fits(inputs, held_out, f"the {len(held_out)} held-out prompts")


def _encode_what_fits(inputs: Inputs, examples: Iterable[Example], which: str) -> list[tuple[Example, list[int]]]:
    fitting = []
    too_long: dict[str, list[str]] = {}
    for example in examples:
        try:
            fitting.append((example, inputs.encode(example)))
        except TooLong as error:
            too_long.setdefault(example.part, []).append(str(error))
    for part, causes in too_long.items():
        if not any(example.part == part for example, _ in fitting):
            raise BadInput(f"none of {which}{part and f' from {part}'} fits: {causes[0]}")
        inputs.notes.append(f"skipping {len(causes)} of {which} as too long, such as {causes[0]}")
    return fitting
