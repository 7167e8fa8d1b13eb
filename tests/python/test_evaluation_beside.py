"""An evaluation belongs to the weights that it names, however far the trainer has gone meanwhile."""

import asyncio
import json

import pytest
import torch
from commands import succeed
from noria.config.settings import Config
from noria.run.stops import last_step_beside
from runs import ROWS, last_record, read_metrics, settings
from safetensors.torch import load_file
from tiny import EOS, load, make_tokenizer
from waiting import wait_until

import noria
from noria.run import run

HELD_OUT = [{"prompt": f"held out {number}", "letter": "z"} for number in range(6)]


def greedy_answers(tiny, adapter):
    model, tokenizer, answers = load(tiny, adapter), make_tokenizer(), []
    for row in HELD_OUT:
        prompt = tokenizer(row["prompt"]).input_ids
        output = model.generate(input_ids=torch.tensor([prompt]), do_sample=False, max_new_tokens=4, pad_token_id=EOS)
        answers.append(output[0, len(prompt) :].tolist())
    return answers


def pulled(out, step):
    succeed("pull", out / "bucket", f"--step={step}", "-o", out / f"pulled-{step}")
    return out / f"pulled-{step}"


def assert_best_is(out, weights, step):
    best, expected = (load_file(folder / "adapter_model.safetensors") for folder in (out / "best", weights))
    torch.testing.assert_close(best, expected, rtol=0, atol=0)
    assert json.loads((out / "best/result.json").read_text())["step"] == step


def test_training_goes_on_and_a_resume_makes_up_for_an_interrupted_evaluation(tiny, tmp_path):
    config = settings(tiny, tmp_path, max_steps=9, eval_steps=3, max_staleness=2, learning_rate=0.05)
    held_out_rewards, interruptions = {0: 0.1, 3: 0.5, 6: 0.7, 9: 0.2}, [KeyboardInterrupt]

    async def reward(trainer_state, letter, completion_ids, log_extra, **_):
        if letter != ["z"]:
            return [sum(ids) % 7 for ids in completion_ids]
        step = trainer_state.global_step
        while step in (3, 6) and interruptions and last_record(tmp_path)["step"] < step + 2:
            await asyncio.sleep(0.01)
        if step == 6 and interruptions:
            raise interruptions.pop()
        log_extra("tokens", [json.dumps(completion_ids[0])])
        return [held_out_rewards[step]]

    with pytest.raises(KeyboardInterrupt):
        noria.train(config, dataset=ROWS, eval_dataset=HELD_OUT, reward_funcs=reward)
    assert [record["step"] for record in read_metrics(tmp_path, "step")] == [0, 1, 2, 3, 4, 5, 3, 6, 7, 8]
    weights = {step: pulled(tmp_path, step) for step in (3, 6, 8)}
    assert_best_is(tmp_path, weights[3], 3)
    timed = read_metrics(tmp_path, "time")
    assert sum(r.get("perf/step_s", 0) + r.get("perf/eval_s", 0) for r in timed[:8]) == pytest.approx(
        timed[7]["time"], abs=timed[0]["time"] - timed[0]["perf/eval_s"] + 1e-6
    )

    noria.train(config, dataset=ROWS, eval_dataset=HELD_OUT, reward_funcs=reward, resume=True)
    evaluations, steps = read_metrics(tmp_path, "eval/reward"), read_metrics(tmp_path)
    assert [record["step"] for record in evaluations] == list(held_out_rewards)
    assert [record["eval/reward"] for record in evaluations] == pytest.approx(list(held_out_rewards.values()))
    assert [record["step"] for record in steps] == list(range(1, 10))
    assert_best_is(tmp_path, weights[6], 6)
    expected = {step: greedy_answers(tiny, adapter) for step, adapter in weights.items()}
    assert expected[3] != expected[6] != expected[8]
    answers = list(map(json.loads, (tmp_path / "eval.jsonl").read_text().splitlines()))
    for step, record in zip((3, 6), evaluations[1:3], strict=True):
        assert (record["version"], record["time"]) == (step, steps[step - 1]["time"])
        assert [json.loads(each["extra"]["tokens"]) for each in answers if each["step"] == step] == expected[step]
    parts = ["trained_total", "stale_total", "no_signal_total", "failed_total", "pending"]
    assert all(r["tokens/generated_total"] == sum(r[f"tokens/{name}"] for name in parts) for r in steps)
    assert steps[-1]["tokens/trained_total"] == sum(record["batch/trained_tokens_per_step"] for record in steps)


def test_episodes_whose_version_the_replicas_have_lost_are_played_on_another(tiny, tmp_path, monkeypatch, capsys):
    # Further than the replica keeps adapters, which is as if it had been started again.
    monkeypatch.setattr(run, "last_step_beside", lambda _, step: min(step + 3, 7))

    class Waits:
        def reset(self, letter, **_):
            if letter == "z" and last_record(tmp_path)["step"]:
                wait_until(lambda: '{"step":7,' in (tmp_path / "metrics.jsonl").read_text(), 300)

    def reward(trainer_state, letter, completion_ids, **_):
        return [float(trainer_state.global_step == 4)] if letter == ["z"] else [sum(ids) % 7 for ids in completion_ids]

    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in [*ROWS, HELD_OUT[0]]]
    config = settings(tiny, tmp_path, max_steps=7, eval_steps=4, max_staleness=0, per_device_train_batch_size=8)
    noria.train(config, dataset=chats[:-1], eval_dataset=chats[-1:], reward_funcs=reward, environment_factory=Waits)
    assert "no longer have the weights of step 4" in capsys.readouterr().out
    evaluations = read_metrics(tmp_path, "eval/reward")
    assert [(r["step"], r["version"], r["eval/reward"]) for r in evaluations] == [(0, 0, 0), (4, 4, 1), (7, 7, 0)]
    assert_best_is(tmp_path, pulled(tmp_path, 4), 4)


@pytest.mark.parametrize(
    ("changes", "last"),
    [
        ({}, 24),
        ({"weight_sync_steps": 2}, 28),
        ({"max_staleness": 50, "keep_versions": 0}, 30),
        ({"keep_versions": 3}, 21),
        ({"keep_versions": 1}, 20),
        ({"save_steps": 11}, 21),
        ({"max_steps": 22}, 22),
        ({"max_staleness": 0}, 20),
        ({"use_peft": False}, 20),
    ],
)
def test_how_far_the_trainer_goes_during_the_evaluation_of_step_20(changes, last):
    config = Config(**{"model": "m", "output_dir": "o", "max_steps": 100, "eval_steps": 10} | changes)
    assert last_step_beside(config, 20) == last
