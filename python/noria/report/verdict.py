"""A run's diagnosis, as JSON's types and as text."""

import json
import math
import textwrap
from typing import Any

from noria import _core
from noria.report import learning, objectives
from noria.report.run_log import RunLog

Verdict = dict[str, Any]


def diagnose(log: RunLog) -> Verdict:
    """docs/reading-a-run.md describes the keys."""
    earlier = [record for record in log.history if record["step"] < log.latest[0]["step"]]
    found = _core.diagnose(log.latest, log.setup, earlier)
    skipped = [f"Lines left out because they are cut or are not JSON objects: {log.unreadable_lines}."]
    verdict = {
        "learning": learning.trouble(log),
        "bottleneck": found.bottleneck,
        "summary": found.summary,
        "evidence": found.evidence,
        "advice": [
            {
                "setting": advice.setting,
                "value": json.loads(advice.value),
                "gain": round(advice.gain, 3) if math.isfinite(advice.gain) else None,
                "at_most": advice.at_most,
                "next": advice.next,
                "text": advice.text,
            }
            for advice in found.advice
        ],
        "warnings": found.warnings + (skipped if log.unreadable_lines else []),
        "missing": found.missing,
        "phases": [
            {"bottleneck": phase.bottleneck, "first_step": int(phase.first_step), "last_step": int(phase.last_step)}
            for phase in found.phases
        ],
        "figures": found.figures,
    }
    return objectives.amended(verdict, log)


def judged_steps(verdict: Verdict) -> str:
    figures = verdict["figures"]
    return f"steps {figures['first_step']:.0f} to {figures['last_step']:.0f}" if figures else ""


def headline(verdict: Verdict) -> list[str]:
    steps = judged_steps(verdict)
    return [f"bottleneck: {verdict['bottleneck']}" + (f" ({steps})" if steps else ""), verdict["summary"]]


def as_text(verdict: Verdict, width: int = 100) -> str:
    phases = [f"{p['bottleneck']} at steps {p['first_step']} to {p['last_step']}" for p in verdict["phases"]]
    sections = {
        "Evidence": verdict["evidence"],
        "Advice": [advice["text"] for advice in verdict["advice"]],
        "Warnings": verdict["warnings"],
        "History": phases[-8:] if len(phases) > 1 else [],
        "Not in the log": verdict["missing"] if verdict["bottleneck"] != "unknown" else [],
    }
    lines = (
        [*textwrap.wrap(verdict["learning"], width, break_on_hyphens=False, break_long_words=False), ""]
        if verdict["learning"]
        else []
    )
    lines += headline(verdict)
    for title, items in sections.items():
        if items:
            lines += ["", title]
        for item in items:
            lines += textwrap.wrap(item, width, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(lines)
