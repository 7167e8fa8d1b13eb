"""A run's diagnosis, as JSON's types and as text."""

import json
import math
import re
import textwrap
from typing import Any

from noria import _core
from noria.report import learning, objectives
from noria.report.run_log import RunLog

Verdict = dict[str, Any]
_A_SETTING = re.compile(r"\w+ = (\[.*?\]|\S)")


def diagnose(log: RunLog) -> Verdict:
    """docs/reading-a-run.md describes the keys."""
    earlier = [record for record in log.history if record["step"] < log.latest[0]["step"]]
    found = _core.diagnose(log.latest, log.setup, earlier)
    skipped = [f"Lines left out because they are cut or are not JSON objects: {log.unreadable_lines}."]
    faults, drift = learning.faults(log), learning.ratio_drift(log)
    warnings = [drift] if drift else []
    warnings += [fault.text for fault in faults if fault.name == "no_signal"]
    verdict = {
        "learning": " ".join(fault.text for fault in faults) or None,
        "faults": [{"name": fault.name, "settings": dict(fault.settings), "text": fault.text} for fault in faults],
        "bottleneck": found.bottleneck,
        "summary": found.summary,
        "evidence": found.evidence,
        "advice": [
            {"setting": advice.setting, "value": json.loads(advice.value)} | _forecast(advice)
            for advice in found.advice
            if advice.setting
        ],
        "beyond_settings": [_forecast(advice) for advice in found.advice if not advice.setting],
        "warnings": warnings + (skipped if log.unreadable_lines else []),
        "missing": found.missing,
        "phases": [
            {"bottleneck": phase.bottleneck, "first_step": int(phase.first_step), "last_step": int(phase.last_step)}
            for phase in found.phases
        ],
        "figures": found.figures,
    }
    return objectives.amended(verdict, log)


def _forecast(advice: _core.Advice) -> dict[str, Any]:
    gain = round(advice.gain, 3) if math.isfinite(advice.gain) else None
    return {"gain": gain, "at_most": advice.at_most, "next": advice.next, "text": advice.text}


def remedies(verdict: Verdict) -> list[str]:
    """The settings, then what no setting does, then whether another replica would help."""
    advice = verdict["advice"]
    return [each["text"] for each in [*advice[:-1], *verdict["beyond_settings"], *advice[-1:]]]


def other_warnings(verdict: Verdict) -> list[str]:
    """Those that are not among the faults."""
    faults = {fault["text"] for fault in verdict["faults"]}
    return [warning for warning in verdict["warnings"] if warning not in faults]


def wrapped(text: str, width: int = 100, **indents: Any) -> list[str]:
    """No line ends inside `key = value`, so that it can be pasted."""
    joined = _A_SETTING.sub(lambda match: match[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(joined, width, break_on_hyphens=False, break_long_words=False, **indents)
    return [line.replace("\0", " ") for line in lines]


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
        "Advice": remedies(verdict),
        "Warnings": other_warnings(verdict),
        "History": phases[-8:] if len(phases) > 1 else [],
        "Not in the log": verdict["missing"] if verdict["bottleneck"] != "unknown" else [],
    }
    lines = [line for fault in verdict["faults"] for line in [*wrapped(fault["text"], width), ""]]
    lines += headline(verdict)
    for title, items in sections.items():
        if items:
            lines += ["", title]
        for item in items:
            lines += wrapped(item, width, initial_indent="  - ", subsequent_indent="    ")
    return "\n".join(lines)
