"""Against the real verifiers and its renderers, in the Python environment that `make verifiers-env` makes."""

import json
import subprocess
import threading
from pathlib import Path

import psutil
import pytest
from call_models import tokenizer_of
from clients import routed
from commands import fail, succeed
from runs import read_metrics
from tiny import assert_same, load, logprobs, make_model
from waiting import wait_until

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / "build/verifiers/bin/python"
EXAMPLE = ROOT / "examples/verifiers/run.toml"
ASK = """
import asyncio, json, sys
from verifiers.v1.clients import resolve_client
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.types import SamplingConfig

async def main(url, folder):
    client = resolve_client(TrainClientConfig(base_url=url, api_key_var="NO_KEY", renderer_model_name=folder))
    body = {"model": "latest", "messages": [{"role": "user", "content": "Hello"}]}
    tokens = (await client.get_response(ChatDialect(), body, SamplingConfig(max_tokens=12, temperature=0.8))).tokens
    print(json.dumps([tokens.prompt_ids, tokens.completion_ids, tokens.completion_logprobs]))
    await client.close()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(autouse=True)
def contained(monkeypatch):
    """verifiers' files stay under build/, where it also finds no login."""
    monkeypatch.setenv("HOME", str(ROOT / "build/verifiers/home"))
    for name in ("HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "UV_SYSTEM_CERTS"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = tokenizer_of("qwen2_5")
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 1024}
    folder = make_model(tmp_path_factory.mktemp("model"), "qwen3", **sizes)
    tokenizer.save_pretrained(folder)
    return folder


def train(model, folder, **changes):
    changes = {"model": model, "output_dir": folder, "device": "cpu", "threads": 1, "max_staleness": 0} | changes
    small = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 16, "learning_rate": 0.01}
    return ["train", EXAMPLE, *(f"--set={key}={value}" for key, value in (small | changes).items())]


def workers():
    found = []
    for process in psutil.Process().children():
        if process.status() != psutil.STATUS_ZOMBIE and "worker.py" in " ".join(process.cmdline()):
            found.append(process)
    return found


def test_its_training_client_reads_a_replica_and_the_router(model):
    with routed(model) as router:
        for server in (router, router.replicas[0]):
            output = subprocess.check_output([PYTHON, "-c", ASK, f"{server.url}/v1", model], text=True)
            prompt, completion, reported = json.loads(output.splitlines()[-1])
            assert "Hello<|im_end|>" in tokenizer_of("qwen2_5").decode(prompt)
            assert_same(reported, logprobs(load(model), prompt, completion, 0.8))


def test_an_environment_of_several_turns_trains_with_ratios_of_one(model, tmp_path):
    succeed(*train(model, tmp_path, max_steps=3, eval_dataset_size=2, **{"dataset_options.tries": 2}))
    steps = read_metrics(tmp_path)
    assert len(steps) == 3 and any(step["grad_norm"] > 0 for step in steps[:-1])
    for step in steps:
        print({key: step[key] for key in ("reward", "ratio", "kl", "rollout/turns_mean", "rollout/branches_mean")})
        assert step["ratio"] == pytest.approx(1, abs=1e-5) and step["kl"] < 1e-9
        assert step["batch/samples_per_step"] == 4 and step["rollout/turns_mean"] > 1
    assert steps[-1]["tokens/generated_total"] == steps[-1]["tokens/trained_total"]
    assert [record["eval/prompts"] for record in read_metrics(tmp_path, "eval/reward")] == [2, 2]
    assert not workers()


def test_a_worker_that_dies_is_replaced(model, tmp_path):
    killed = []

    def kill_during_an_episode():
        (worker,) = wait_until(lambda: [each for each in workers() if each.children()], 300)
        worker.kill()
        killed.append(worker)

    threading.Thread(target=kill_during_an_episode, daemon=True).start()
    succeed(*train(model, tmp_path, max_steps=1, eval_dataset_size=0, max_tool_calling_iterations=0))
    (step,) = read_metrics(tmp_path)
    assert killed and step["rollout/turns_mean"] == 1 and not workers()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": "verifiers:absent"}, "'absent' not found"),
        ({"dataset_options.trys": 2}, "trys"),
        ({"environment_python": ROOT / ".venv/bin/python"}, "No module named 'verifiers'"),
        ({"environment_python": "./absent"}, "cannot run environment_python"),
    ],
)
def test_what_cannot_load_is_refused_at_the_start(model, tmp_path, change, message):
    assert message in fail(2, *train(model, tmp_path, **change))
