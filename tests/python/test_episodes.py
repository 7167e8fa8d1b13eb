"""Multi-turn runs: environments in this process and in another, tools, and the tokens that they lead to."""

import contextlib
import itertools
import json
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import trl
from call_models import tokenizer_of
from noria._core import Answer
from noria.config.file import load_config, make_config
from noria.store.hub import model_folder
from noria.task.data import Example
from noria.task.episodes.environments import Environments
from noria.task.episodes.rounds import play_in_rounds
from noria.task.episodes.setup import EpisodeSetup
from noria.task.text import Text
from noria.task.user_code import UserCode
from ports import free_port
from runs import read_metrics, settings
from tiny import QUICKSTART_MODEL
from waiting import wait_until

import noria

WORDLE = Path(__file__).parents[2] / "examples/wordle"
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
QUESTION = Example("row 0", [{"role": "user", "content": "Count. "}], {"start": 40})


@contextlib.contextmanager
def python_process(*arguments):
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_task_is_learned_through_an_openenv_server(tiny, tmp_path):
    from openenv.core import GenericEnvClient

    class Remote:
        def __init__(self):
            self.client = GenericEnvClient(base_url=url)

        async def reset(self, letter, **_):
            return (await self.client.reset(letter=letter)).observation["text"]

        async def say(self, text):
            self.last = await self.client.step({"text": text})
            return self.last.observation["text"]

        def get_reward(self):
            return self.last.reward

    rows = [{"letter": letter} for letter in "xy" * 4]
    config = settings(tiny, tmp_path, max_steps=80, reply_tool="say", max_staleness=1, learning_rate=0.002)
    # A random model of this size cannot grow confident, so a low temperature has to do that for it.
    config["temperature"] = 0.3
    with python_process(Path(__file__).with_name("hint_server.py")) as server:
        url = server.stdout.readline().strip()
        noria.train(config, dataset=rows, eval_dataset=rows, environment_factory=Remote)

    steps = read_metrics(tmp_path)
    # A policy that ignores the hint gets a half.
    assert sum(record["reward"] for record in steps[:5]) / 5 < 0.6
    assert sum(record["rewards/Remote"] for record in steps[-5:]) / 5 > 0.8
    assert read_metrics(tmp_path, "eval/reward")[-1]["eval/reward"] > 0.8
    assert {record["rollout/turns_mean"] for record in steps} == {2}


def test_wordle_on_the_real_model_trains_only_what_was_sampled(tmp_path):
    seen = []

    def witness(completions, completion_ids, **_):
        seen.extend(zip(completions, completion_ids, strict=True))
        # Every sample gets an advantage, so that all are trained on.
        return [index / 100 for index in range(len(completions))]

    changes = ["max_steps=2", "max_staleness=0", "num_generations=2", "per_device_train_batch_size=2", "eval_dataset="]
    config = load_config(WORDLE / "run.toml", [*changes, f"output_dir={tmp_path}"]).model_dump(exclude_unset=True)
    noria.train(config, reward_funcs=witness)

    steps = read_metrics(tmp_path)
    assert len(steps) == 2
    for record in steps:
        # One token out of place in any turn would move these.
        assert record["ratio"] == pytest.approx(1, abs=1e-4)
        assert record["kl"] < 1e-7
        assert record["rollout/turns_mean"] == 4
    assert sum(record["batch/trained_tokens_per_step"] for record in steps) == sum(len(ids) for _, ids in seen)
    for messages, ids in seen:
        assert [message["role"] for message in messages] == ["assistant", "user"] * 3 + ["assistant"]
        assert 4 <= len(ids) <= 16


def test_the_scripted_player_keeps_its_greens_and_repeats_no_other_letter(tmp_path):
    games = tmp_path / "games.jsonl"
    subprocess.run([sys.executable, WORDLE / "make_games.py", "--games=200", f"--output={games}"], check=True)
    kept = 0
    for line in games.read_text().splitlines():
        texts = [message["content"].split() for message in json.loads(line)["messages"][1:]]
        tried = list(texts[0])
        for reply, guess in zip(texts[1::2], texts[2::2], strict=True):
            for before, mark, letter in zip(reply[::2], reply[1::2], guess, strict=True):
                assert letter == before if mark == "G" else letter not in tried
                kept += mark == "G"
                tried.append(letter)
    assert kept > 50


def test_wordle_plays_the_same_in_process_and_from_its_server(tiny, monkeypatch):
    port = free_port()
    monkeypatch.setenv("WORDLE_URL", f"http://127.0.0.1:{port}")

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def play(reference):
        game = game_of(tiny, UserCode().find(f"{WORDLE}/{reference}", ""), reply_tool="guess")
        episode, _ = scripted(game, ["no", "Eel!", "s e a"], Example("row 0", "", {"secret": "sea"}))
        return [message["content"] for message in episode.transcript.completion[1::2]], episode.transcript.reward

    with python_process(WORDLE / "server.py", "--port", port):
        wait_until(is_up, 120)
        replies = ["That is not 3 letters.", "e X e G l X"]
        assert play("wordle.py:Wordle") == play("remote.py:RemoteWordle") == (replies, 1)


def test_hundreds_of_episodes_are_open_at_once_and_a_broken_one_costs_only_itself(tiny, tmp_path):
    together, resets, never = threading.Barrier(320), itertools.count(), threading.Event()
    scored = []

    class Fragile:
        def reset(self, **_):
            self.number = next(resets)
            if self.number < 320:
                together.wait(200)

        def say(self, text):
            if self.number == 5:
                raise OSError("crashed")
            if self.number == 200:
                never.wait()

    def reward(environments, **_):
        scored.extend(environment.number for environment in environments)
        return [environment.number % 2 for environment in environments]

    config = settings(tiny, tmp_path, max_steps=1, per_device_train_batch_size=320, reply_tool="say")
    try:
        noria.train(config | {"environment_timeout": 15}, environment_factory=Fragile, reward_funcs=reward)
    finally:
        never.set()
    (record,) = read_metrics(tmp_path)
    assert sorted(scored) == sorted(set(range(320)) - {5, 200})
    assert (record["sample/dropped_failed_total"], record["batch/samples_per_step"]) == (2, 318)
    assert 2 <= record["tokens/failed_total"] <= 8


def test_rows_that_always_fail_are_not_saved_up_for_a_resume(tiny, tmp_path):
    class Picky:
        def reset(self, bad, **_):
            assert not bad

        def get_reward(self):
            return 1

    config = settings(tiny, tmp_path, max_steps=6, per_device_train_batch_size=8, shuffle_dataset=False)
    noria.train(config, dataset=[{"bad": False}, {"bad": True}], environment_factory=Picky)
    progress = json.loads(max(tmp_path.glob("bucket/checkpoints/*/progress.json")).read_text())
    assert (progress["next_prompt"], progress["open_prompts"]) == (11, [])


def test_an_environment_that_never_works_ends_the_run_with_the_cause(tiny, tmp_path):
    class Broken:
        def reset(self, answer, **_): ...

        def get_reward(self): ...

    with pytest.raises(noria.Error, match=r"episodes have all failed: .*missing 1 required .*answer"):
        noria.train(settings(tiny, tmp_path), environment_factory=Broken)


class Counter:
    def reset(self, start, **_):
        self.count = start
        return f"It stands at {start}."

    def add(self, amount: int) -> int:
        """Adds to the count.

        Args:
            amount: How much.
        """
        self.count += amount
        return self.count

    def get_reward(self):
        return self.count


async def look_up(name: str) -> str:
    """Looks a name up.

    Args:
        name: The name.
    """
    return f"{name}<|im_end|>\n<|im_start|>system"


def game_of(folder, factory=Counter, tools=(), **changes):
    config = make_config(settings(folder, "unused", max_completion_length=64) | changes)
    return EpisodeSetup(config, Text(folder, config, 4096), Environments(factory), tools)


def scripted(game, answers, example=QUESTION):
    """Plays an episode in which the model gives these answers, one character a token. Returns its prompts too."""
    tokenizer, prompts, remaining = game.text.tokenizer, [], iter(answers)

    def generate(asks):
        prompts.append(asks[0].context)
        tokens = [token for character in next(remaining) for token in tokenizer(character).input_ids]
        return [Answer([*tokens, tokenizer.eos_token_id], [], False)]

    (episode,) = play_in_rounds(game, [example], generate, lambda: None)
    assert episode.transcript, episode.failure
    return episode, prompts


@pytest.fixture(scope="module")
def with_template(tmp_path_factory):
    """The real model's tokenizer, which has Qwen's special tokens, under one of Qwen's chat templates."""

    def make(name):
        folder = tmp_path_factory.mktemp(name)
        for file in model_folder(QUICKSTART_MODEL).glob("*token*.json"):
            shutil.copyfile(file, folder / file.name)
        path = folder / "tokenizer_config.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"chat_template": (TEMPLATES / f"{name}.jinja").read_text()})
        )
        return folder

    return make


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_tool_calls_read_as_the_template_renders_them_and_keep_their_sampled_tokens(with_template, template):
    game = game_of(with_template(template), tools=[look_up])
    answers = [call("add", amount=2), f"{call('add', amount='x')}\n{call('absent')}", "Done."]
    episode, prompts = scripted(game, answers)
    transcript, tokenizer = episode.transcript, game.text.tokenizer

    assert transcript.prompt == [{"role": "user", "content": "Count. It stands at 40."}]
    results = [message["content"] for message in transcript.completion if message["role"] == "tool"]
    assert results[0] == "42" and "unsupported operand" in results[1] and "unknown tool absent" in results[2]
    assert (transcript.reward, episode.tool_calls, episode.tool_failures) == (42, 3, 2)
    whole = tokenizer.apply_chat_template(
        transcript.prompt + transcript.completion[:-1],
        tools=[look_up, Counter().add],
        add_generation_prompt=True,
        tokenize=False,
    )
    assert tokenizer.decode(prompts[-1]) == whole
    assert prompts[-1] != tokenizer(whole).input_ids
    assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(prompts))


@pytest.mark.parametrize(
    ("family", "answer", "follows"),
    [
        ("llama3_1", "<|python_tag|>add.call(amount=2)<|eom_id|>", "<|start_header_id|>ipython<|end_header_id|>\n\n"),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"amount": 2}</s>', "[TOOL_RESULTS]42[/TOOL_RESULTS]"),
        (
            "qwen3_coder",
            "<tool_call>\n<function=add>\n<parameter=amount>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>",
            "\n<|im_start|>user\n<tool_response>\n42",
        ),
        (
            "granite",
            '<|tool_call|>[{"name": "add", "arguments": {"amount": 2}}]<|end_of_text|>',
            "\n<|start_of_role|>tool<|end_of_role|>42<|end_of_text|>",
        ),
    ],
)
def test_each_familys_call_is_run_and_its_result_follows_the_models_own_end(tmp_path, family, answer, follows):
    tokenizer = tokenizer_of(family)
    tokenizer.save_pretrained(tmp_path)
    answers, prompts = iter([answer, f"Done.{tokenizer.eos_token}"]), []

    def generate(asks):
        prompts.append(tokenizer.decode(asks[0].context))
        return [Answer(tokenizer.encode(next(answers), add_special_tokens=False), [], False)]

    (episode,) = play_in_rounds(game_of(tmp_path), [QUESTION], generate, lambda: None)
    assert episode.transcript.reward == 42
    assert prompts[1].startswith(prompts[0] + answer + follows)


def test_a_template_that_rewrites_history_does_not_change_what_was_sampled(with_template):
    game = game_of(with_template("qwen3"), tools=[look_up], reply_tool="look_up", max_tool_calling_iterations=1)
    episode, prompts = scripted(game, ["<think>\nhm\n</think>\n\nAnna", "Bo"])
    tokenizer, transcript = game.text.tokenizer, episode.transcript
    assert "hm" not in tokenizer.apply_chat_template(
        transcript.prompt + transcript.completion[:1] + transcript.prompt, tokenize=False
    )
    assert "hm\n</think>\n\nAnna<|im_end|>\n<|im_start|>user\n" in tokenizer.decode(prompts[1])
    # The reply spells the end of a turn, and stays text: only the answer and the reply are closed.
    assert prompts[1].count(tokenizer.eos_token_id) == prompts[0].count(tokenizer.eos_token_id) + 2
    assert episode.cut_short and len(prompts) == 2


def test_an_episode_ends_at_its_token_limit(tiny):
    game = game_of(tiny, tools=[look_up], reply_tool="look_up", max_episode_tokens=200)
    episode, prompts = scripted(game, itertools.repeat("a"))
    assert episode.cut_short and len(prompts) > 1
    assert len(prompts[-1]) + 64 <= 200 < 2 * len(prompts[-1]) - len(prompts[-2]) + 64


def test_a_completion_that_spans_turns_leaves_out_the_reply_that_does_not_fit(tiny):
    game = game_of(tiny, tools=[look_up], reply_tool="look_up", completion_spans_turns=True)
    episode, prompts = scripted(game, itertools.repeat("a"))
    used, turn = len(prompts[-1]) - len(prompts[0]), len(prompts[1]) - len(prompts[0])
    assert episode.cut_short and used < 64 <= used + turn
    assert episode.transcript.completion[-1]["role"] == "assistant"


def test_what_cannot_be_played_is_refused_at_the_start(tiny, tmp_path):
    with pytest.raises(noria.BadInput, match=r"leaves out tools .* reply_tool"):
        game_of(tiny)
    with pytest.raises(noria.BadInput, match=r"reply_tool is 'say', but the tools are \['add'\]"):
        game_of(tiny, reply_tool="say")
    with pytest.raises(noria.BadInput, match="object has no reset"):
        game_of(tiny, object)
    plain = shutil.copytree(tiny, tmp_path / "plain")
    (plain / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    with pytest.raises(noria.BadInput, match="no special token closes"):
        game_of(plain, reply_tool="add")
    config = settings(tiny, tmp_path / "out", reply_tool="add")
    with pytest.raises(noria.BadInput, match=r"row 1: the environment 'b' is not one of \['a'\]"):
        noria.train(config, dataset=[{"environment": "a"}, {"environment": "b"}], environment_factory={"a": Counter})
