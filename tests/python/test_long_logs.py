"""A log of any length is read in bounded memory, and says what it would say if it were held whole."""

import json
import os
import random
import tracemalloc

import pytest
from commands import fail, succeed
from noria.report import history, json_stream, run_log
from noria.report.page import content
from noria.report.run_log import RunReader, read_run
from noria.report.verdict import diagnose
from trl_logs import LIMITS, RUNS, SYNC, records, write

SAMPLES, DROPPED = "batch/samples_per_step", "sample/dropped_stale_total"


@pytest.fixture
def small(monkeypatch):
    """So that a few thousand steps are a long run."""
    for name, size in {"WHOLE_RECORDS": 128, "_MOST_SPANS": 128, "_MOST_EVALUATIONS": 64}.items():
        monkeypatch.setattr(history, name, size)


def peak_bytes(work, *arguments):
    tracemalloc.start()
    try:
        work(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["lines", "state"])
def test_memory_does_not_grow_with_the_run(small, tmp_path, form):
    def peak(steps):
        found = records(RUNS[2] | {"reward": 0.5, "eval/reward": 0.5}, steps=steps)
        log = write(tmp_path / "log", found)
        if form == "state":
            log.write_text(json.dumps({"log_history": found}))
        assert read_run(log).history[-1]["step"] == steps
        return max(peak_bytes(lambda: content(read_run(log))), peak_bytes(succeed, "compare", log, log))

    peak(10)
    assert peak(8000) < 1.3 * peak(1000)


def test_totals_and_evaluations_are_those_of_the_whole_log(small, tmp_path):
    generator, found = random.Random(0), records(RUNS[2] | {"reward": 0.5}, steps=3001)
    for record in found:
        record |= {SAMPLES: generator.randrange(99), DROPPED: generator.randrange(3), "time": 7 * record["step"]}
        record |= {"tokens/generated_total": 5 * record["step"], "eval/reward": generator.uniform(0.1, 0.2)}
    found[1234]["eval/reward"] = 0.9
    path = write(tmp_path / "log.jsonl", found)

    run = json.loads(succeed("compare", path, path, "--json"))["runs"][0]
    assert (run["steps"], run["wall_s"], run["eval_reward"]) == (3001, 7 * 3001, found[-1]["eval/reward"])
    assert run["samples"] == pytest.approx(sum(record[SAMPLES] for record in found))
    log = read_run(path)
    assert log.span > 1 and log.latest[-128:] == found[-128:]
    assert sum(count for _, count in log.series(DROPPED)) == sum(record[DROPPED] for record in found)
    assert all(tokens == 5 * step for step, tokens in log.series("tokens/generated_total"))
    assert "from 0.9 at step 1235" in diagnose(log)["learning"] and log.evaluations[0][0] == 1


def test_an_early_phase_and_a_late_slowdown_are_both_seen(small, tmp_path):
    found = records(RUNS[2] | {SYNC: 40}, RUNS[2], steps=2000)
    found += [record | {"step": record["step"] + 4000} for record in records(RUNS[3], steps=24)]
    verdict = json.loads(succeed("doctor", write(tmp_path / "log.jsonl", found), "--json", *LIMITS[3]))
    assert [(phase["bottleneck"], phase["last_step"]) for phase in verdict["phases"]] == [
        ("sync", pytest.approx(2000, abs=130)),
        ("trainer", 4000),
        ("inflight_cap", 4024),
    ]


def test_reading_again_takes_only_what_is_new_unless_the_log_was_replaced(small, tmp_path, monkeypatch):
    path, parsed = write(tmp_path / "log.jsonl", records(RUNS[2], steps=1000)), []
    whole, text = read_run(path), path.read_bytes()
    monkeypatch.setattr(run_log, "_record", lambda found, real=run_log._record: parsed.append(1) or real(found))
    reader, line_end = RunReader(path), text.index(b"\n", len(text) // 2)
    for end, cut in [(0, 0), (len(text) // 3, 1), (line_end, 0), (line_end + 1, 0), (len(text), 0)]:
        path.write_bytes(text[:end])
        assert (log := reader.read()).unreadable_lines == cut
    assert (len(parsed), log.history, log.latest) == (1000, whole.history, whole.latest)

    for steps in (1500, 30):
        write(path, records(RUNS[3], steps=steps))
        assert reader.read().history == read_run(path).history


def test_a_pipe_is_read_and_a_file_without_lines_is_refused(tmp_path, monkeypatch):
    out, into = os.pipe()
    with open(out, "rb"):
        with open(into, "wb") as pipe:
            pipe.write(write(tmp_path / "log", records(RUNS[2], steps=10)).read_bytes())
        assert succeed("doctor", f"/dev/fd/{out}").startswith("bottleneck: trainer")
    monkeypatch.setattr(json_stream, "LONGEST_RECORD", 1 << 17)
    (tmp_path / "log").write_bytes(bytes(1 << 18))
    assert "neither JSON Lines" in fail(2, "doctor", tmp_path / "log")
