"""Runs that train agents: exact ratios on branches, many episodes at once, and the commands."""

import asyncio
import contextlib
import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import openai
import psutil
import pytest
from agent_faults import new_tag, sleepers, time_skipper
from call_models import tokenizer_of
from commands import succeed
from noria.config.file import load_config
from noria.launch.user_files import find_user_files
from runs import LEARNERS, read_metrics, settings, write_run
from tiny import assert_same, load, logprobs, make_model
from waiting import wait_until

import noria

EXAMPLES = Path(__file__).parents[2] / "examples/agents"
# An agent as a program of its own. Its last argument is a way to fail.
PROGRAM = r"""
import http.client, json, os, subprocess, sys, time
_, _, host, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
connection = http.client.HTTPConnection(host)
body = json.dumps({"messages": [{"role": "user", "content": "a"}]})
key = os.environ["OPENAI_API_KEY"]
connection.request("POST", f"/{path}/chat/completions", body, {"Authorization": f"Bearer {key}"})
assert connection.getresponse().status == 200
if sys.argv[2]:
    subprocess.Popen(["sleep", sys.argv[1]], start_new_session=True)
print(sys.argv[2], flush=True)
if sys.argv[2]:
    os._exit(1) if sys.argv[2] == "crash" else time.sleep(600)
"""
AGENT_FILE = """
import os, subprocess, time
from concurrent.futures import ThreadPoolExecutor
import openai

def play(base_url, api_key, model, letter):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    said = [{"role": "user", "content": letter}]
    said += [client.chat.completions.create(model=model, messages=said).choices[0].message, *said]
    client.chat.completions.create(model=model, messages=said, max_tokens=1)

def stick(**access):
    play(**access)
    subprocess.Popen(["sleep", os.environ["TAG"]], start_new_session=True)
    ThreadPoolExecutor().submit(time.sleep, 600).result()

def turns(completions, completion_ids, **_):
    return [len(messages) + ids[0] % 2 for messages, ids in zip(completions, completion_ids)]
"""


def user(text):
    return {"role": "user", "content": text}


def assert_ledger_adds_up(record):
    parts = ("trained_total", "stale_total", "no_signal_total", "failed_total", "pending")
    assert record["tokens/generated_total"] == sum(record[f"tokens/{part}"] for part in parts)


@pytest.mark.parametrize("learner", LEARNERS)
def test_each_token_on_every_branch_is_trained_once_at_a_ratio_of_one(tmp_path, learner):
    # With thinking off, this template opens each answer with tags that it drops from the history.
    tokenizer = tokenizer_of("qwen3")
    model = make_model(tmp_path / "model", "qwen3", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(model)
    numbers, calls = itertools.count(), []

    async def agent(base_url, api_key, model, topic):
        number = next(numbers)

        async def chat(*said, **fields):
            fields |= {"temperature": 0, "logprobs": True, "extra_body": {"return_token_ids": True}}
            response = await client.chat.completions.create(model=model, messages=said, **fields)
            calls.extend((number, response.prompt_token_ids, choice) for choice in response.choices)
            return response.prompt_token_ids + response.choices[-1].token_ids, response.choices[-1].message

        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            await chat(user(topic))
            tokens, retried = await chat(user(topic))
            await asyncio.gather(chat(user("first aside"), n=2), chat(user("second aside"), max_tokens=2, stop="a"))
            longer, answer = await chat(user(topic), retried, user("And?"))
            assert longer[: len(tokens)] == tokens
            history = [user(topic), retried.model_dump(), user("And?")]
            rewritten = tokenizer.apply_chat_template(history, add_generation_prompt=True, enable_thinking=False)
            assert rewritten["input_ids"][: len(tokens)] != tokens
            await chat(user(f"So far: {answer.content}"))
        return number

    config = settings(model, tmp_path, max_steps=2, max_staleness=0, trainer=learner, temperature=0.7, token_budget=150)
    config |= {"num_generations": 4, "per_device_train_batch_size": 4, "importance_sampling_level": "sequence"}
    noria.train(config | {"chat_template_kwargs": {"enable_thinking": False}}, agent=agent, dataset=[{"topic": "Tea"}])

    steps = read_metrics(tmp_path)
    for step, record in enumerate(steps):
        sampled = sum(len(choice.token_ids) for number, _, choice in calls if number // 4 == step)
        assert record["batch/trained_tokens_per_step"] == sampled == 4 * record["completions/mean_length"]
        assert record["ratio"] == pytest.approx(1, abs=1e-5) and record["kl"] < 1e-9
        assert record["batch/samples_per_step"] == record["batch/samples_with_signal"] == 4
        assert (record["rollout/turns_mean"], record["rollout/branches_mean"]) == (7, 6)
        assert record["reward"] == record["rewards/agent"] == 4 * step + 1.5
    total = sum(len(choice.token_ids) for *_, choice in calls)
    assert len(steps) == 2 and steps[-1]["tokens/generated_total"] == steps[-1]["tokens/trained_total"] == total
    reference = load(model)
    for _, context, choice in (call for call in calls if call[0] == 0):
        assert_same(
            [each.logprob for each in choice.logprobs.content], logprobs(reference, context, choice.token_ids, 0.7)
        )


def test_hundreds_of_episodes_at_once_with_a_tenth_failing_leave_nothing_behind(
    tiny, tmp_path, new_children, monkeypatch
):
    at_once, steps, tag, skip_time = 256, 4, new_tag(), time_skipper(monkeypatch)
    numbers, never, ending, hanging, usage = itertools.count(), threading.Event(), [], [], []
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def time_out_the_hung():
        wait_until(lambda: len(hanging) == 13 and not any(thread.is_alive() for thread in ending), 500, 0.05)
        hanging.clear()
        ending.clear()
        skip_time()

    def begin_step():
        gc.collect()
        usage.append((psutil.Process().memory_info().rss >> 20, psutil.Process().num_fds()))
        threading.Thread(target=time_out_the_hung, daemon=True).start()

    def agent(base_url, api_key):
        def chat():
            body, headers = json.dumps({"messages": [user("b" * 100)]}).encode(), {"Authorization": f"Bearer {api_key}"}
            opener.open(urllib.request.Request(f"{base_url}/chat/completions", body, headers)).close()

        number = next(numbers) % at_once
        fault = {0: "crash", 10: "hang"}.get(number % 20, "")
        if fault != "hang":
            ending.append(threading.current_thread())
        together.wait(500)
        chat()
        if number < 16:
            access = {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key}
            command = [sys.executable, "-S", "-c", PROGRAM, tag, fault]
            with subprocess.Popen(command, env=access, stdout=subprocess.PIPE) as program:
                if program.stdout.readline() == b"hang\n":
                    hanging.append(number)
            assert program.returncode == 0
        elif fault == "hang":
            hanging.append(number)
            never.wait()
        elif fault:
            sys.exit(1)
        else:
            chat()
        return number

    together = threading.Barrier(at_once, begin_step)
    config = settings(tiny, tmp_path, max_steps=steps, per_device_train_batch_size=at_once, max_staleness=0)
    try:
        noria.train(config | {"environment_timeout": 600}, agent=agent)
        assert not sleepers(tag) and not new_children()
    finally:
        never.set()
    records = read_metrics(tmp_path)
    assert [(r["sample/dropped_failed_total"], r["batch/samples_per_step"]) for r in records] == [(26, 230)] * steps
    assert_ledger_adds_up(records[-1])
    print("MiB and descriptors as each step's episodes begin:", usage)
    (memory, descriptors), (last_memory, last_descriptors) = usage[1], usage[-1]
    assert last_memory < memory + 40 and last_descriptors < descriptors + 40


def agent_run(folder, model, **changes):
    (folder / "agent.py").write_text(AGENT_FILE)
    values = {"agent": "agent.py:play", "reward_funcs": ["agent.py:turns"], "per_device_train_batch_size": 8}
    return write_run(folder, model, [{"letter": "x"}, {"letter": "y"}], **values | changes)


def test_an_agents_file_trains_is_evaluated_resumes_and_is_shipped(tiny, tmp_path):
    run_file, out = agent_run(tmp_path, tiny, eval_dataset="rows.jsonl", max_steps=1), tmp_path / "out"
    succeed("train", run_file)
    succeed("train", run_file, "--resume", "--set=max_steps=2")
    assert [record["step"] for record in read_metrics(out) if 3 <= record["reward"] <= 4] == [1, 2]
    assert [record["eval/prompts"] for record in read_metrics(out, "eval/reward")] == [2, 2, 2]
    result = json.loads(succeed("eval", run_file, "--samples=2", "--json"))
    assert result["prompts"] == 2 and 3 <= result["reward"]["mean"] <= 4
    sample = json.loads((out / "samples.jsonl").read_text().splitlines()[0])
    assert sample["prompt"] in ("user: x", "user: y") and f"\n{sample['prompt']}\n" in sample["completions"][0]["text"]
    assert not any(b"sk-" in file.read_bytes() for file in out.rglob("*") if file.suffix in (".json", ".jsonl", ".log"))

    config = load_config(run_file, ["reward_funcs=exact_match"])
    shipment = find_user_files(run_file, config, with_data=False)
    assert "files/agent.py" in shipment.files and "openai" in shipment.imports
    with contextlib.chdir(tmp_path):
        assert load_config(run_file, shipment.overrides) == config


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_trainer_that_is_ended_takes_its_agents_processes_along(tiny, tmp_path, ending):
    tag, run_file = new_tag(), agent_run(tmp_path, tiny, agent="agent.py:stick")
    with subprocess.Popen([sys.executable, "-m", "noria", "train", run_file], env=os.environ | {"TAG": tag}) as trainer:
        try:
            wait_until(lambda: len(sleepers(tag)) >= 8, 300, 0.5)
            trainer.send_signal(ending)
            assert trainer.wait(120) in (128 + signal.SIGTERM, -signal.SIGKILL)
        finally:
            trainer.kill()
    wait_until(lambda: not sleepers(tag), pause_s=0.1)


def test_rows_choose_between_agents_and_environments(tiny, tmp_path):
    class Game:
        def reset(self, **_): ...

        def get_reward(self):
            return 1

    def agent(base_url, api_key, model, prompt):
        openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(model=model, messages=[user(prompt)])
        return 3

    rows = [{"prompt": "a", "environment": name} for name in ("game", "chat")]
    config = settings(tiny, tmp_path, max_steps=1, num_generations=2, per_device_train_batch_size=4)
    noria.train(config, dataset=rows, agent={"chat": agent}, environment_factory={"game": Game})
    (record,) = read_metrics(tmp_path)
    assert (record["rewards/Game"], record["rewards/agent"], record["reward"]) == (1, 3, 2)


def test_an_agent_that_cannot_play_ends_the_run_with_the_cause(tiny, tmp_path):
    config, rows = settings(tiny, tmp_path, num_generations=2, per_device_train_batch_size=2), [{"environment": "b"}]
    with pytest.raises(noria.BadInput, match=r"row 0: the agent cannot be called: .*'city'.* model, environment"):
        noria.train(config, dataset=rows, agent=lambda city: 1)
    with pytest.raises(noria.BadInput, match=r"row 0: its environment column names none of \['a'\]"):
        noria.train(config, dataset=rows, agent={"a": lambda: 1})
    with pytest.raises(noria.BadInput, match="cannot go with tools"):
        noria.train(config, agent=lambda: 1, tools=[user])
    with pytest.raises(noria.Error, match=r"all failed: .*the agent raised ZeroDivisionError"):
        noria.train(config, agent=lambda: 1 / 0)


@pytest.mark.parametrize(("example", "turns"), [("directory", 2), ("doors", 3)])
def test_the_examples_play_whole_episodes_without_noria(tiny, tmp_path, example, turns):
    assert "noria" not in (EXAMPLES / f"{example}.py").read_text().lower()
    changes = [
        f"model={tiny}",
        f"output_dir={tmp_path}",
        "max_steps=1",
        "per_device_train_batch_size=8",
        "eval_dataset=",
    ]
    succeed("train", EXAMPLES / f"{example}.toml", *(f"--set={change}" for change in changes))
    (record,) = read_metrics(tmp_path)
    assert (record["rollout/turns_mean"], record["rollout/branches_mean"], record["batch/samples_per_step"]) == (
        turns,
        1,
        8,
    )
