"""A step's or an evaluation's figures, under the names that TRL's GRPOTrainer logs."""

import itertools
import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence

from noria.grpo.config import GRPOConfig
from noria.task.evaluation import Results, mean_of_scored

# From Noria's names. The last three are Noria's own.
_FROM_THE_RUN = {
    "reference_kl": "kl",
    "entropy": "entropy",
    "clip_ratio/low_mean": "clip_ratio/low_mean",
    "clip_ratio/high_mean": "clip_ratio/high_mean",
    "clip_ratio/region_mean": "clip_ratio/region_mean",
    "tools/call_frequency": "tools/call_frequency",
    "tools/failure_frequency": "tools/failure_frequency",
    "perf/step_s": "step_time",
    "ratio": "ratio",
    "sample/staleness_mean": "sample/staleness_mean",
    "sample/staleness_max": "sample/staleness_max",
}


def of_record(record: Mapping[str, float]) -> dict[str, float]:
    return {name: record[ours] for ours, name in _FROM_THE_RUN.items() if ours in record}


def of_groups(groups: Results, end_tokens: Collection[int], max_length: int) -> dict[str, float]:
    if not groups:
        return {}
    completions = [tokens for answers, _ in groups for tokens in answers.tokens]
    ended = [len(tokens) for tokens in completions if not _is_cut(tokens, end_tokens, max_length)]
    figures = {"completions/clipped_ratio": 1 - len(ended) / len(completions)}
    for kind, lengths in (("length", list(map(len, completions))), ("terminated_length", ended or [0])):
        figures[f"completions/mean_{kind}"] = statistics.fmean(lengths)
        figures[f"completions/min_{kind}"] = float(min(lengths))
        figures[f"completions/max_{kind}"] = float(max(lengths))
    for name in dict.fromkeys(name for _, scores in groups for name in scores.by_function):
        values = [value for _, scores in groups for value in scores.by_function.get(name, [])]
        figures[f"rewards/{name}/mean"], figures[f"rewards/{name}/std"] = mean_of_scored(values), _deviation(values)
    totals = [scores.totals for _, scores in groups]
    figures["reward"] = mean_of_scored(itertools.chain(*totals))
    figures["reward_std"] = _deviation(itertools.chain(*totals))
    figures["frac_reward_zero_std"] = statistics.fmean(not _deviation(group) > 1e-8 for group in totals)
    return mean_of([scores.metrics for _, scores in groups]) | figures


def mean_of(records: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Of each name, over the records that have a number for it."""
    names = dict.fromkeys(itertools.chain(*records))
    return {name: mean_of_scored(record[name] for record in records if name in record) for name in names}


def advantages(rewards: Sequence[float], args: GRPOConfig) -> list[float]:
    scale = _deviation(rewards) + 1e-4 if args.scale_rewards == "group" else 1
    values = [(reward - mean_of_scored(rewards)) / scale for reward in rewards]
    return [0.0 if math.isnan(value) else value for value in values]


def loss_when_fresh(groups: Results, end_tokens: Collection[int], args: GRPOConfig) -> float:
    """The clipped loss where every ratio is 1, as it is in an evaluation."""
    limit = args.max_completion_length or 0
    samples = [
        (advantage, 0 if args.mask_truncated_completions and _is_cut(tokens, end_tokens, limit) else len(tokens))
        for answers, scores in groups
        for advantage, tokens in zip(advantages(scores.totals, args), answers.tokens, strict=True)
    ]
    if args.loss_type == "grpo":
        return -statistics.fmean(advantage * bool(length) for advantage, length in samples)
    tokens = len(samples) * limit if args.loss_type == "dr_grpo" else sum(length for _, length in samples)
    return -sum(advantage * length for advantage, length in samples) / max(1, tokens)


def _is_cut(tokens: list[int], end_tokens: Collection[int], max_length: int) -> bool:
    return len(tokens) >= max_length and tokens[-1] not in end_tokens


def _deviation(values: Iterable[float]) -> float:
    scored = [value for value in values if not math.isnan(value)]
    return statistics.stdev(scored) if len(scored) > 1 else math.nan
