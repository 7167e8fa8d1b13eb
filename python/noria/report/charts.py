"""The report's charts, as plotly.js figures."""

import bisect
import html
import math
import re
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from noria.report.progress import reward_names
from noria.report.run_log import RunLog

_MOST_POINTS = 600
_MOST_IN_LEGEND = 8
_STEP_PARTS = {
    "perf/fwd_bwd_s": "compute",
    "perf/rollout_wait_s": "waiting",
    "perf/optimizer_s": "optimizer",
    "perf/weight_sync_s": "sync",
    "perf/checkpoint_s": "saving",
    "perf/other_s": "other",
}
_LEDGER = {
    "tokens/trained_total": "trained",
    "tokens/stale_total": "stale",
    "tokens/no_signal_total": "no signal",
    "tokens/failed_total": "failed",
    "tokens/pending": "pending",
}
Points = list[tuple[float, float]]
Trace = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    title: str
    traces: list[Trace]
    unit: str = ""
    against: str = "step"
    from_zero: bool = True

    def figure(self) -> dict[str, Any]:
        layout = {
            "xaxis": {"title": {"text": self.against, "standoff": 4}},
            "yaxis": {"title": {"text": self.unit}, "rangemode": "tozero" if self.from_zero else "normal"},
            "showlegend": 1 < len(self.traces) <= _MOST_IN_LEGEND,
        }
        return {"data": self.traces, "layout": layout}


def sections(log: RunLog) -> dict[str, list[Chart]]:
    """Only the charts that the log has figures for."""
    every = {"Learning": _learning(log), "Pipeline": _pipeline(log), "Replicas": _replicas(log)}
    drawn = {title: [chart for chart in charts if chart.traces] for title, charts in every.items()}
    return {title: charts for title, charts in drawn.items() if charts}


def _learning(log: RunLog) -> Iterator[Chart]:
    if log.config.get("objective") == "sft":
        yield Chart("Loss by step", _rewards(log.series("loss"), log.series("eval/loss"), log.span), "nats a token")
    distance = _rewards(log.series("teacher_kl"), log.series("eval/teacher_kl"), log.span)
    yield Chart("KL from the teacher", distance, "nats a token")
    training = log.series("reward")
    yield Chart("Reward by step", _rewards(training, log.evaluations, log.span), from_zero=False)
    clock = _clock(log)
    unit, seconds = ("minutes", 60) if clock and clock[-1][1] > 300 else ("seconds", 1)
    timed, held_out = ([(time / seconds, y) for time, y in _timed(clock, each)] for each in (training, log.evaluations))
    yield Chart("Reward by time", _rewards(timed, held_out, log.span), against=unit, from_zero=False)
    functions = reward_names(set().union(*log.history))
    yield Chart("Each reward", _lines(log, functions) if len(functions) > 1 else [], from_zero=False)
    shares = {"completions/clipped_ratio": "truncated answers", "frac_zero_std_groups": "groups with no signal"}
    yield Chart("Truncation and signal", _lines(log, shares), "share")
    yield Chart("Entropy", _lines(log, {"entropy": "entropy"}), "nats a token")
    yield Chart("KL", _lines(log, {"kl": "from the sampler", "reference_kl": "from the start"}), "nats a token")
    yield Chart("Gradient norm", _lines(log, {"grad_norm": "before clipping"}))
    yield Chart("Loss", _lines(log, {"loss": "loss"}), from_zero=False)
    yield Chart("Importance ratio", _lines(log, {"ratio": "ratio"}), from_zero=False)
    yield Chart("Staleness", _lines(log, {"sample/staleness_mean": "mean", "sample/staleness_max": "max"}), "versions")
    lengths = {"completions/mean_length": "mean", "completions/max_length": "max"}
    yield Chart("Completion length", _lines(log, lengths), "tokens")
    yield Chart("Generated tokens", _stack(log, _LEDGER), "tokens")


def _pipeline(log: RunLog) -> Iterator[Chart]:
    yield Chart("Where a step goes", _stack(log, _STEP_PARTS), "seconds")
    inflight = "rollout/inflight_mean" if log.series("rollout/inflight_mean") else "rollout/inflight"
    requests = {inflight: "open", "rollout/inflight_cap": "cap", "rollout/vllm_queued_requests": "queued on replicas"}
    yield Chart("Requests in flight", _lines(log, requests))
    queues = {"sample/rollout_queue_size": "samples to train", "rollout/score_queue_size": "groups to score"}
    yield Chart("Queue", _lines(log, queues))
    syncs = {"perf/weight_sync_s": "trainer held", "sync/lag_s": "until served", "sync/pause_s": "replica paused"}
    yield Chart("Sync time", _lines(log, syncs), "seconds")
    yield Chart("Sync size", _lines(log, {"sync/bytes": "bytes"}), "bytes")
    yield Chart("Generation", _lines(log, {"rollout/generated_tok_s": "received"}), "tokens a second")
    yield Chart("Sync density", _lines(log, {"sync/density": "changed"}), "share of weights")


def _replicas(log: RunLog) -> Iterator[Chart]:
    names = {name for record in log.history for name in record}
    numbers = sorted({int(match[1]) for name in names if (match := re.match(r"replicas/([0-9]{1,6})/", name))})
    for title, figure, unit in [
        ("Load", "inflight", "requests"),
        ("Prefix cache hits", "prefix_cache_hit_frac", "share of prompt tokens"),
        ("Version served", "version", ""),
    ]:
        yield Chart(title, _lines(log, {f"replicas/{n}/{figure}": f"replica {n}" for n in numbers}), unit)


def _clock(log: RunLog) -> Points:
    """Steps, and the seconds since the start."""
    if logged := log.series("time"):
        return logged
    clock, last_step, now = [], 0.0, 0.0
    for step, seconds in log.series("perf/step_s"):
        now += seconds * (step - last_step)
        clock.append((step, now))
        last_step = step
    return clock


def _timed(clock: Points, points: Points) -> Points:
    """Each point at the first time that the clock has for its step or a later one."""
    places = ((bisect.bisect_left(clock, step, key=lambda tick: tick[0]), value) for step, value in points)
    return [(clock[place][1], value) for place, value in places if place < len(clock)]


def _trace(name: str, points: Points, **style: Any) -> Trace:
    size = math.ceil(len(points) / _MOST_POINTS)
    bins = [points[start : start + size] for start in range(0, len(points), size)]
    x, y = [each[-1][0] for each in bins], [sum(value / len(each) for _, value in each) for each in bins]
    # plotly reads a few HTML tags in names.
    return {"name": html.escape(name), "x": x, "y": y, "mode": "lines" if len(x) > 1 else "markers", **style}


def _lines(log: RunLog, metrics: Mapping[str, str]) -> list[Trace]:
    found = {name: log.series(metric) for metric, name in metrics.items()}
    return [_trace(name, points, line={"width": 1.6}) for name, points in found.items() if points]


def _stack(log: RunLog, metrics: Mapping[str, str]) -> list[Trace]:
    records = [record for record in log.history if not metrics.keys().isdisjoint(record)]
    return [
        _trace(name, [(r["step"], r.get(metric, 0)) for r in records], stackgroup="all", line={"width": 0.5})
        for metric, name in metrics.items()
        if any(metric in record for record in records)
    ]


def _rewards(training: Points, held_out: Points, span: int) -> list[Trace]:
    traces = []
    if training:
        length = min(max(len(training) // 10, 1), 100)
        values = [value for _, value in training]
        smooth = [(x, statistics.fmean(values[max(0, i + 1 - length) : i + 1])) for i, (x, _) in enumerate(training)]
        traces.append(
            _trace("each step" if span == 1 else f"mean of {span}", training, line={"width": 1, "color": "#9dbcf0"})
        )
        traces.append(_trace(f"mean of {length * span}", smooth, line={"width": 2.2, "color": "#2f6fde"}))
    if held_out:
        traces.append(_trace("held out", held_out, mode="markers", marker={"size": 9, "color": "#e8801a"}))
    return traces
