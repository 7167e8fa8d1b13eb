"""Evaluating a published version outside a run, on a replica started for the purpose."""

import itertools
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from noria import _core
from noria.config.options import rollout_options
from noria.fleet.fleet import Fleet
from noria.run import estimates
from noria.store.buckets import open_bucket
from noria.store.hub import ADAPTER_CONFIG
from noria.store.versions import Fetched, fetch_weights
from noria.task.evaluation import Results, answer_held_out, mean_of_scored
from noria.task.inputs import Inputs
from noria.task.reward_hooks import TrainerState
from noria.task.rewards import Reward
from noria.task.scoring import Scorer

# So many answers, at that temperature, to each held-out prompt of the inputs.
Answer = Callable[[Inputs, int, float], Results]


def evaluate_version(
    inputs: Inputs, version: int | None, step: int | None, samples: int, temperature: float
) -> tuple[Fetched, Results]:
    with serving(inputs, version, step) as (found, answer):
        return found, answer(inputs, samples, temperature)


@contextmanager
def serving(
    inputs: Inputs, version: int | None, step: int | None, trainer_state: Any = None, teacher: Sequence[Reward] = ()
) -> Iterator[tuple[Fetched, Answer]]:
    """By default the newest. Version 0 is the base model and step 0 the run's start, and neither needs a bucket."""
    with ExitStack() as resources:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="noria-eval-")))
        # A replica follows its bucket to the newest version, so it gets a bucket with this version alone.
        private = {"output_dir": scratch, "bucket": str(scratch / "bucket"), "replicas": 1}
        model, weights = inputs.model, scratch / "weights"
        if (version, step) == (0, None):
            found, model = Fetched(0, None if model.adapter else 0), replace(model, adapter=None)
        elif (version, step) == (None, 0):
            found = Fetched(1 if model.adapter else 0, 0)
        else:
            found = fetch_weights(open_bucket(inputs.config.bucket_url), weights, lambda _: model.folder, version, step)
            is_adapter = (weights / ADAPTER_CONFIG).exists()
            model = replace(model, adapter=weights) if is_adapter else replace(model, folder=weights)
        served = 1 if model.adapter else 0
        if model.adapter:
            _core.publish_adapter(open_bucket(str(scratch / "bucket")), served, model.adapter)
        config = inputs.config.model_copy(update=private)
        fleet = resources.enter_context(Fleet(config, model))
        for note in inputs.fit_to(fleet.context):
            if "held-out" in note:
                print(note, file=sys.stderr)
        options = rollout_options(config, fleet.url, fleet.key)
        options.start_version = served
        rollout = _core.Rollout(options)
        resources.callback(rollout.stop)
        scorer = resources.enter_context(closing(Scorer([*inputs.rewards, *teacher], config.reward_timeout)))
        # An evaluation outside a run is as at the run's end.
        scorer.state = trainer_state or TrainerState(config.max_steps, config.max_steps)

        def answer(asked: Inputs, samples: int, temperature: float) -> Results:
            rounds = itertools.count()

            def generate(asks: list[_core.Ask]) -> list[_core.Answer]:
                return rollout.generate(asks, served, temperature, next(rounds))

            return answer_held_out(asked, generate, scorer, lambda: None, samples)

        yield found, answer


def summarize(results: Results, samples: int, threshold: float) -> dict[str, Any]:
    """pass@k for each power of two and for `samples`. An answer that has no score does not pass."""
    rewards = [mean for _, scores in results if not math.isnan(mean := mean_of_scored(scores.totals))]
    if not rewards:
        raise _core.Error("the rewards scored none of the answers")
    passes = [[total >= threshold for total in scores.totals] for _, scores in results]
    passes = [each + [False] * (samples - len(each)) for each in passes]
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {"prompts": len(results), "samples": samples, "reward": asdict(estimates.mean_of(rewards))} | {
        f"pass@{k}": asdict(estimates.pass_at(k, passes)) for k in sizes
    }
