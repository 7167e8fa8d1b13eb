"""Filling in the report's templates, which escape everything but plotly's own script."""

from dataclasses import dataclass
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from noria.report.charts import sections
from noria.report.run_log import RunLog, read_samples
from noria.report.verdict import Verdict, diagnose, judged_steps, other_warnings, remedies

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("noria.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_SHOWN_GROUPS = 12
# Each stage, the verdicts that blame it, and its figures.
_STAGES = {
    "Admission": (("inflight_cap", "staleness"), {"inflight": "{:.0f} in flight", "inflight_cap": "cap {:.0f}"}),
    "Replicas": (("generation",), {"replicas": "{:.0f} up", "generated_tok_s": "{:,.0f} tokens/s"}),
    "Rewards": (("reward",), {"score_s": "{:.2g} s a group"}),
    "Queue": ((), {"queue": "{:.0f} samples", "staleness": "staleness {:.1f}"}),
    "Trainer": (("trainer",), {"compute_s": "computes {:.3g} s", "rollout_wait_s": "waits {:.2g} s"}),
    "Sync": (("sync",), {"weight_sync_s": "{:.2g} s a step", "version_lag_s": "served after {:.2g} s"}),
}


@dataclass(frozen=True)
class _Stage:
    name: str
    state: str
    figures: list[str]


def page(log: RunLog, live: bool = False) -> bytes:
    return _render("page.html", log, live=live, plotly=get_plotlyjs())


def content(log: RunLog) -> bytes:
    """The part of the page that changes during a run."""
    return _render("content.html", log)


def _render(template: str, log: RunLog, **more: Any) -> bytes:
    verdict = diagnose(log)
    groups = read_samples(log.folder)[::-1] if log.folder else []
    text = _TEMPLATES.get_template(template).render(
        name=log.folder.resolve().name if log.folder else log.name,
        model=log.config.get("model"),
        steps=int(log.history[-1]["step"]) if log.history else 0,
        max_steps=int(log.setup.max_steps) if log.setup.max_steps >= 1 else None,
        verdict=verdict,
        remedies=remedies(verdict),
        warnings=other_warnings(verdict),
        judged=judged_steps(verdict),
        stages=[] if log.config.get("objective") == "sft" else _stages(verdict),
        sections=sections(log),
        groups=groups[:: -(-len(groups) // _SHOWN_GROUPS) or 1],
        **more,
    )
    return text.encode(errors="replace")


def _stages(verdict: Verdict) -> list[_Stage]:
    bottleneck, figures = verdict["bottleneck"], verdict["figures"]
    waiting = {"trainer": "Replicas", "balanced": None, "unknown": None}.get(bottleneck, "Trainer")
    return [
        _Stage(
            name,
            "bottleneck" if bottleneck in blamed_by else "waiting" if name == waiting else "",
            [form.format(figures[key]) for key, form in forms.items() if key in figures],
        )
        for name, (blamed_by, forms) in _STAGES.items()
    ]
