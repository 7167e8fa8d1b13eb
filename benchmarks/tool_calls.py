"""A model that was trained to call tools calls one through the `openai` client, and then in a step of training."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
from transformers.utils import get_json_schema

import noria

CITIES = {"Oslo": 4, "Cairo": 31}


def temperature(city: str) -> int:
    """Gives the temperature in a city, in degrees Celsius.

    Args:
        city: The city's name.
    """
    return CITIES[city]


def question(city: str) -> list[dict]:
    return [{"role": "user", "content": f"What is the temperature in {city}?"}]


def reported(completions: list[list[dict]], city: list[str], **_: object) -> list[float]:
    """Half a point for the tool's result, and half for telling it. Shorter is a little better."""
    rewards = []
    for messages, name in zip(completions, city, strict=True):
        result, last = str(CITIES[name]), messages[-1]["content"]
        has_result = any(message["role"] == "tool" and message["content"] == result for message in messages)
        rewards.append(has_result * (1 + (result in last)) / 2 - len(last) / 1000)
    return rewards


def through_the_client(model: str) -> None:
    command = [sys.executable, "-m", "noria", "serve", model, "--port=0", "--kv-cache-gib=0.25"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("listening")).split()[-1]
            chat, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions, question("Oslo")
            fields = {"model": "latest", "tools": [get_json_schema(temperature)], "temperature": 0, "max_tokens": 40}
            with chat.stream(messages=messages, **fields) as stream:
                (choice,) = stream.get_final_completion().choices
            assert choice.finish_reason == "tool_calls", choice
            (call,) = choice.message.tool_calls
            print(f"called {call.function.name} with {call.function.arguments}")
            result = temperature(**json.loads(call.function.arguments))
            messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": str(result)}]
            answer = chat.create(messages=messages, **fields).choices[0].message.content
            print(f"answered: {answer}")
            assert str(result) in answer
        finally:
            server.kill()


def in_training(model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = {"model": model, "output_dir": folder, "max_steps": 2, "max_staleness": 0, "kv_cache_gib": 0.25}
        config |= {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 40}
        rows = [{"prompt": question(city), "city": city} for city in CITIES]
        noria.train(
            config | {"max_tool_calling_iterations": 1}, dataset=rows, reward_funcs=reported, tools=[temperature]
        )
        records = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
        steps = [record for record in records if "reward" in record]
    for step in steps:
        print(
            {key: step.get(key) for key in ("tools/call_frequency", "tools/failure_frequency", "reward", "ratio", "kl")}
        )
    assert any(step["tools/call_frequency"] and step["tools/failure_frequency"] < 1 for step in steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    chosen = parser.parse_args().model
    through_the_client(chosen)
    in_training(chosen)
