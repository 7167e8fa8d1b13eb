"""Nothing that a run has learnt is lost: not to divergence, to its own extension, to a full disk or to a signal."""

import json
import os
import re
import shutil
import signal
import stat
from pathlib import Path

import datasets
import pytest
import torch
from commands import fail, succeed
from noria.run.folder import RunFolder
from noria.store.buckets import open_bucket
from noria.task.data import Dataset
from processes import PROCESSES
from runs import ROWS, last_record, lower_half, read_metrics, settings, write_run
from safetensors.torch import load_file
from tiny import assert_same, load, make_model
from waiting import wait_until

import noria
from noria import _core
from noria.run import signals

FIXTURES = Path(__file__).parents[1] / "fixtures"
HELD_OUT = [{"prompt": "held out", "letter": "z"}]


def tensors(folder):
    return load_file(*folder.glob("*.safetensors"))


def assert_equal_weights(folder, other):
    torch.testing.assert_close(tensors(folder), tensors(other), rtol=0, atol=0)


def saved_steps(bucket):
    return [checkpoint.step for checkpoint in _core.list_checkpoints(open_bucket(str(bucket)))]


def scripted(held_out_rewards):
    """Training prompts get their usual reward, and the held-out one that of its step."""

    def reward(trainer_state, letter, completion_ids, **_):
        return [held_out_rewards[trainer_state.global_step]] if letter == ["z"] else lower_half(completion_ids, letter)

    return reward


@pytest.mark.parametrize("use_peft", [True, False])
def test_the_best_weights_outlast_a_collapse_an_extension_and_their_machine(tiny, tmp_path, use_peft):
    bucket, reward = tmp_path / "bucket", scripted({0: 0.49, 4: 1.0, 8: 0.21, 12: 0, 16: 0, 20: 0.9, 24: 0.9})
    common = {"use_peft": use_peft, "max_staleness": 0, "eval_steps": 4, "save_steps": 4, "bucket": str(bucket)}
    common |= {"keep_versions": 1, "anchor_interval": 2}

    def train(name, steps):
        config = settings(tiny, tmp_path / name, max_steps=steps, **common)
        return noria.train(config, dataset=ROWS, eval_dataset=HELD_OUT, reward_funcs=reward, resume=True)

    first = shutil.copytree(train("out", 16), tmp_path / "first")
    assert 4 not in _core.list_versions(open_bucket(str(bucket)))
    after_four = shutil.copytree(tmp_path / "out/best", tmp_path / "four")
    checkpoint = load_file(*bucket.glob("checkpoints/*-0000000004-*/state.safetensors"))
    assert all(torch.equal(tensor, checkpoint[name]) for name, tensor in tensors(after_four).items())

    extended = train("out", 20)
    assert_equal_weights(extended.with_name(f"{extended.name}-step-16"), first)
    versions = {record["step"]: record["version"] for record in read_metrics(tmp_path / "out", "eval/reward")}
    assert versions[16] == 16 and versions[20] > 20
    assert json.loads((tmp_path / "out/eval.jsonl").read_text().splitlines()[-1])["version"] == versions[20]

    train("elsewhere", 24)
    assert_equal_weights(tmp_path / "elsewhere/best", after_four)
    for flag, expected in {
        "--step=4": after_four,
        "--version=4": after_four,
        "--step=16": first,
        "--step=20": extended,
    }.items():
        succeed("pull", bucket, flag, "-o", tmp_path / flag)
        assert_equal_weights(tmp_path / flag, expected)
    assert "those of steps 4, 16, 20, " in fail(1, "pull", bucket, "--step=7", "-o", tmp_path / "absent")
    assert "best weights of step 4  ok" in succeed("verify", bucket)


def test_no_room_for_the_best_weights_or_their_upload_ends_no_run(tiny, tmp_path, monkeypatch, capsys):
    def failing_once(work):
        faults = iter([OSError("no space left")])

        def attempt(*arguments):
            if fault := next(faults, None):
                raise fault
            return work(*arguments)

        return attempt

    monkeypatch.setattr(RunFolder, "keep_best", failing_once(RunFolder.keep_best))
    monkeypatch.setattr(_core, "write_result", failing_once(_core.write_result))
    config, reward = settings(tiny, tmp_path, max_steps=2, eval_steps=1), scripted([0.1, 0.3, 0.2])
    noria.train(config, dataset=ROWS, eval_dataset=HELD_OUT, reward_funcs=reward)
    assert capsys.readouterr().out.count("no space left") == 2
    stored = _core.list_results(open_bucket(str(tmp_path / "bucket")))
    assert [(result.kind, result.step) for result in stored] == [("best", 1), ("final", 2)]


def test_a_version_is_found_by_its_step_and_evaluated(tiny, tmp_path):
    run_file = write_run(tmp_path, tiny, weight_sync_steps=2, max_steps=6, eval_dataset="rows.jsonl", eval_steps=2)
    succeed("train", run_file)
    logged = {record["step"]: record for record in read_metrics(tmp_path / "out", "eval/reward")}
    report = json.loads(succeed("eval", run_file, "--step=4", "--json"))
    assert (report["step"], report["version"]) == (4, 2) == (4, logged[4]["version"])
    assert report["reward"]["mean"] == pytest.approx(logged[4]["eval/reward"])


def test_divergence_never_costs_the_last_good_checkpoint(tiny, tmp_path):
    config = settings(tiny, tmp_path, use_peft=False, max_staleness=1, save_steps=2, learning_rate=1e-4)

    def train(resume_from=None, **changes):
        def reward(trainer_state, **columns):
            # As good as it gets, until the samples come from weights that are ruined.
            ruined = changes.get("learning_rate") == 50 and trainer_state.global_step > 11
            return [0.01 * value + (0 if ruined else 1) for value in lower_half(**columns)]

        keywords = {"resume": True, "resume_from": resume_from}
        return noria.train(config | changes, dataset=ROWS, reward_funcs=reward, **keywords)

    good = shutil.copytree(train(max_steps=10), tmp_path / "good")
    train(max_steps=20, learning_rate=50)
    train(max_steps=30, learning_rate=50)
    kept = saved_steps(tmp_path / "bucket")
    assert 10 in kept and len(kept) <= 5
    with pytest.raises(noria.BadInput, match=r"no checkpoint of step 9; .* steps 10, "):
        train(resume_from=9, max_steps=30)

    assert_equal_weights(train(resume_from=10, max_steps=10), good)
    train(max_steps=12)
    assert [record["learning_rate"] for record in read_metrics(tmp_path)] == [1e-4] * 12
    assert tensors(tmp_path / "model-step-30")["model.norm.weight"].abs().max() > 10


@pytest.mark.parametrize(
    ("dtype", "use_peft", "rate"),
    [(torch.float32, True, 1e39), (torch.bfloat16, False, 1e39), (torch.float16, False, 1e5)],
)
def test_weights_that_would_be_infinite_are_never_published_or_saved(tmp_path, dtype, use_peft, rate):
    model, out = make_model(tmp_path / "model", "llama", dtype), tmp_path / "out"
    # The first step of a warm-up has a rate of 0, and so is taken.
    config = settings(model, out, use_peft=use_peft, learning_rate=rate, warmup_steps=1, save_steps=1)
    with pytest.raises(noria.Error, match="step 2 could make weights infinite"):
        noria.train(config, dataset=ROWS, reward_funcs=lower_half)
    assert max(_core.list_versions(open_bucket(str(out / "bucket")))) <= 1
    assert saved_steps(out / "bucket") == [1]
    for file in [*out.glob("checkpoint-1/*.safetensors"), *out.glob("bucket/checkpoints/*/state.safetensors")]:
        assert all(tensor.isfinite().all() for tensor in load_file(file).values())


@pytest.mark.parametrize("name", ["eval.jsonl", "samples.jsonl", "run.json", "best/notes.txt", "adapter/notes.txt"])
@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_the_users_own_files_are_not_taken_for_a_runs(tiny, tmp_path, name, flags):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"prompt": "mine"}\n')
    complaint = fail(2, "train", write_run(tmp_path, tiny, output_dir="."), *flags)
    assert f"{Path(name).parts[0]} would be replaced" in complaint
    assert (tmp_path / name).read_text() == '{"prompt": "mine"}\n'


@pytest.mark.parametrize("name", ["run.toml", "index.html"])
def test_an_output_replaces_only_a_file_of_its_own_kind(tmp_path, name):
    (tmp_path / name).write_text("mine")
    old, new, delta = (FIXTURES / f"delta/{stem}.safetensors" for stem in ("old", "new", "noria-1"))
    commands = [
        ["report", FIXTURES / "stored-runs-v1/lora"],
        ["delta", "diff", old, new],
        ["delta", "apply", old, delta],
    ]
    for number, command in enumerate(commands):
        assert re.search("replace|overwrite", fail(2, *command, "-o", tmp_path / name))
        for _ in range(2):
            succeed(*command, "-o", tmp_path / f"own-{number}")
    assert (tmp_path / name).read_text() == "mine"


def test_a_full_run_with_no_scratch_folder_still_publishes_checkpoints_and_resumes(tiny, tmp_path, monkeypatch):
    config = settings(tiny, tmp_path, use_peft=False, save_steps=2, save_total_limit=0)
    # Nothing can be created there.
    monkeypatch.setenv("TMPDIR", "/proc")
    noria.train(config, dataset=ROWS, reward_funcs=lower_half)
    noria.train(config | {"max_steps": 5}, dataset=ROWS, reward_funcs=lower_half, resume=True)
    assert saved_steps(tmp_path / "bucket") == [2, 4, 5]


def _script(config):
    # As under a terminal, whatever started the tests.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    noria.train(config, dataset=ROWS, reward_funcs=lower_half)


@pytest.mark.parametrize(("number", "trainer"), [(signal.SIGHUP, "native"), (signal.SIGTERM, "transformers")])
def test_a_script_with_no_handler_leaves_a_checkpoint(tiny, tmp_path, number, trainer):
    process = PROCESSES.Process(
        target=_script, args=[settings(tiny, tmp_path, max_steps=10**6, save_steps=0, trainer=trainer)]
    )
    process.start()
    try:
        wait_until(lambda: last_record(tmp_path)["step"] >= 2, 300)
        os.kill(process.pid, number)
        process.join(120)
    finally:
        process.kill()
    assert process.exitcode == 128 + number
    assert saved_steps(tmp_path / "bucket") == [last_record(tmp_path)["step"]]


def test_a_programs_own_handler_stays_and_the_default_one_returns():
    own = signal.signal(signal.SIGTERM, print)
    try:
        with signals.handling(signals.exit_by_exception):
            assert signal.getsignal(signal.SIGTERM) is print
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with signals.handling(signals.exit_by_exception):
            assert signal.getsignal(signal.SIGTERM) is signals.exit_by_exception
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, own)


def test_a_merged_export_answers_as_a_small_adapter_on_bf16_does(tmp_path):
    base, tokens = make_model(tmp_path / "base", "llama", torch.bfloat16), torch.arange(20)[None]
    adapter = noria.train(settings(base, tmp_path / "out", learning_rate=1e-4), dataset=ROWS, reward_funcs=lower_half)
    succeed("pull", tmp_path / "out/bucket", "--merge", "-o", tmp_path / "whole")
    succeed("pull", tmp_path / "out/bucket", "--merge", "--dtype=bfloat16", "-o", tmp_path / "small")

    before, wanted = load(base)(tokens).logits, load(base, adapter)(tokens).logits
    assert_same(load(tmp_path / "whole")(tokens).logits - before, wanted - before, 1e-2)
    assert {tensor.dtype for tensor in tensors(tmp_path / "small").values()} == {torch.bfloat16}
    (tmp_path / "usual").touch()
    modes = {stat.S_IMODE(file.stat().st_mode) for file in [tmp_path / "usual", *tmp_path.glob("whole/*")]}
    assert len(modes) == 1


def test_a_dry_run_notices_what_a_resume_would_refuse(tiny, tmp_path):
    run_file = write_run(tmp_path, tiny, max_steps=1)
    succeed("train", run_file)
    succeed("train", run_file, "--resume", "--dry-run")
    assert "another lora_r: it had 8, and this has 4" in fail(
        2, "train", run_file, "--resume", "--dry-run", "--set=lora_r=4"
    )

    write_run(tmp_path, tiny, [*ROWS[:-1], ROWS[-1] | {"letter": "x"}], max_steps=1)
    for flags in (["--dry-run"], []):
        assert "another set of answers" in fail(2, "train", run_file, "--resume", *flags)
    succeed("train", run_file, "--resume", "--set=allow_changed_dataset=true")
    succeed("train", run_file, "--resume", "--dry-run")


def test_a_checkpoint_and_results_of_format_2_resume(tmp_path):
    bucket = shutil.copytree(FIXTURES / "checkpoint-v2", tmp_path / "bucket")
    config = {"model": str(FIXTURES / "stored-runs-v1/model"), "output_dir": tmp_path, "device": "cpu", "max_steps": 2}
    config |= {"lora_r": 1, "lora_target_modules": ["k_proj"]}
    result = noria.train(config, dataset=ROWS, eval_dataset=ROWS[:2], reward_funcs=lower_half, resume=True)
    assert_equal_weights(result, bucket / "results/000001-0000000002-final")
    assert_equal_weights(tmp_path / "best", bucket / "results/000001-0000000000-best")
    assert [record["step"] for record in read_metrics(tmp_path)] == [1, 2]


def test_the_same_rows_have_one_digest_in_any_container():
    rows = [{"prompt": "a", "answer": {"x": 1}}, {"answer": {"y": [2]}, "prompt": "b", "note": "c"}]
    columnar = datasets.Dataset.from_list([{"note": None} | row for row in rows])
    assert Dataset(columnar, "columnar").digest() == Dataset(rows, "list").digest() != Dataset(rows[::-1], "").digest()


@pytest.mark.parametrize(("name", "keeps_folder"), [("lora", True), ("full", True), ("lora", False)])
def test_a_run_stored_in_format_1_resumes_with_its_own_defaults(tmp_path, name, keeps_folder):
    stored = shutil.copytree(FIXTURES / "stored-runs-v1", tmp_path / "stored")
    out, weights = stored / name if keeps_folder else tmp_path / "empty", "adapter" if name == "lora" else "model"
    config = {"model": str(stored / "model"), "output_dir": str(out), "bucket": str(stored / name / "bucket")}
    config |= {"max_steps": 3, "max_completion_length": 4, "use_peft": name == "lora", "lora_r": 1, "device": "cpu"}
    earlier = read_metrics(stored / name)
    noria.train(config, dataset=ROWS, eval_dataset=ROWS[:2], reward_funcs=lower_half, resume=True)

    *inherited, added = read_metrics(out)
    assert inherited == earlier
    assert (added["step"], added["learning_rate"], added["batch/samples_per_step"]) == (3, 1e-6, 8)
    succeed("pull", config["bucket"], "--step=2", "-o", tmp_path / "pulled")
    for folder in [tmp_path / "pulled", *([out / f"{weights}-step-2"] if keeps_folder else [])]:
        assert_equal_weights(folder, FIXTURES / "stored-runs-v1" / name / weights)
    succeed("verify", config["bucket"], "--base", stored / "model")
