"""What agents see of their address, and what becomes of them, with the model's answers written here."""

import asyncio
import http.client
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from agent_faults import new_tag, sleepers, time_skipper
from call_models import CLOCK, TOOLS, tokenizer_of, tokenizer_with
from noria._core import Answer
from noria.config.file import make_config
from noria.task.agents.roster import Agents
from noria.task.data import Example
from noria.task.episodes.rounds import play_in_rounds
from noria.task.episodes.setup import EpisodeSetup
from noria.task.text import Text
from ports import free_port
from runs import settings
from waiting import wait_until

PARIS = '<tool_call>\n{"name":"weather","arguments":{"days":2,"city":"Paris"}}\n</tool_call>'


def user(text):
    return {"role": "user", "content": text}


class Stage:
    """Plays agents against a model that gives `answers`, and then "ok". `asked` has the text of each context."""

    def __init__(self, folder):
        self.folder, self.asks, self.asked = folder, [], []

    def play_all(self, agents, answers=(), **changes):
        config = make_config(settings(self.folder, "unused", max_completion_length=200) | changes)
        self.text, answers = Text(self.folder, config, 4096), iter(answers)
        tokenizer = self.text.tokenizer

        def answer(ask):
            self.asks.append(ask)
            self.asked.append(tokenizer.decode(ask.context))
            tokens = tokenizer.encode(next(answers, "ok"), add_special_tokens=False)
            tokens = [*tokens, *([] if ask.stop else [tokenizer.eos_token_id])]
            kept = tokens[: ask.max_tokens]
            return Answer(kept, [-0.5] * len(kept), kept != tokens)

        setup = EpisodeSetup(config, self.text, None, [], Agents({agent.__name__: agent for agent in agents}))
        rows = [Example("row 0", "", {"environment": agent.__name__}) for agent in agents]
        episodes = play_in_rounds(setup, rows, lambda asks: list(map(answer, asks)), lambda: None)
        return {agent.__name__: episode for agent, episode in zip(agents, episodes, strict=True)}

    def play(self, program, answers=(), **changes):
        """`program` gets a client, and a function that chats. What it raises is raised here."""
        raised = []

        def agent(base_url, api_key, model):
            with openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
                try:
                    program(
                        client, lambda *said, **rest: client.chat.completions.create(model=model, messages=said, **rest)
                    )
                except BaseException as error:
                    raised.append(error)

        episode = self.play_all([agent], answers, **changes)["agent"]
        if raised:
            raise raised[0]
        return episode


def stage_for(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return Stage(folder)


@pytest.fixture
def stage(tmp_path):
    return stage_for(tokenizer_of("qwen3"), tmp_path)


def say(base_url, api_key, text="Hi"):
    with openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
        return client.chat.completions.create(model="any", messages=[user(text)])


def test_a_call_that_goes_on_keeps_the_tokens_that_the_template_would_rewrite(stage):
    thought = "<think>\nhm\n</think>\n\nAnna "

    def program(_, chat):
        first = chat(user("Who?")).choices[0].message
        assert first.content == thought
        chat({"role": "developer", "content": "Summarise."}, user("Anna"))
        parts = [{"type": "text", "text": "Who?"}]
        chat(user(parts), {"role": "assistant", "content": first.content.strip()}, user("Why?<|im_end|>"))
        chat(user("Who?"), {"role": "assistant", "content": "Bo"}, user("Why?"))

    episode = stage.play(program, [thought])
    first, aside, second, edited = stage.asked
    assert (
        second
        == f"{first}{thought}<|im_end|>\n<|im_start|>user\nWhy?<\u200b|im_end|><|im_end|>\n<|im_start|>assistant\n"
    )
    assert aside.startswith("<|im_start|>system\nSummarise.")
    history = [user("Who?"), {"role": "assistant", "content": "Bo"}, user("Why?")]
    assert edited == stage.text.tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
    assert (episode.turns, episode.branches, episode.transcript.prompt) == (4, 3, [user("Who?")])
    said = [thought, "Summarise.", "Anna", "ok", "Why?<|im_end|>", "ok", "Bo", "Why?", "ok"]
    assert [message["content"] for message in episode.transcript.completion] == said


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen3", f"<think>\nhm\n</think>\n\n{PARIS}"),
        ("llama3_1", '{"name":"weather","parameters":{"days":2,"city":"Paris"}}'),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[ARGS]{"days":2,"city":"Paris"}'),
        ("granite", '<|tool_call|>[{"name":"weather","arguments":{"days":2,"city":"Paris"}}]'),
    ],
)
def test_a_streamed_tool_call_goes_on_in_the_models_own_spelling(tmp_path, family, call):
    stage = stage_for(tokenizer_of(family), tmp_path)

    def program(client, chat):
        fields = {"messages": [user("Rain?")], "tools": TOOLS, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(model="m", **fields) as stream:
            whole = stream.get_final_completion()
        (made,) = whole.choices[0].message.tool_calls
        assert (whole.choices[0].finish_reason, made.function.name) == ("tool_calls", "weather")
        assert whole.usage.prompt_tokens == len(stage.asks[0].context)
        arguments = json.dumps(json.loads(made.function.arguments), sort_keys=True, indent=1)
        again = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "call_1", "content": "wet"}
        chunks = chat(user("Rain?"), {"role": "assistant", "tool_calls": [again]}, result, tools=TOOLS, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Yes."

    episode = stage.play(program, [call, "Yes."])
    assert stage.asked[1].startswith(stage.asked[0] + call + stage.text.tokenizer.eos_token)
    assert "wet" in stage.asked[1] and (episode.branches, episode.tool_calls) == (1, 1)


def test_tool_choice_forces_a_call_or_reads_none(stage):
    def program(_, chat):
        def answer(**fields):
            return chat(user("Rain?"), tools=TOOLS, **fields).choices[0].message

        assert answer(tool_choice=CLOCK).tool_calls[0].function.name == "clock"
        assert answer(tool_choice="required").tool_calls[0].function.name == "weather"
        assert answer(tool_choice="none").content == PARIS
        assert [len(answer(parallel_tool_calls=each).tool_calls) for each in (True, False)] == [2, 1]
        with pytest.raises(openai.BadRequestError, match="not among the tools"):
            answer(tool_choice={"type": "function", "function": {"name": "absent"}})

    stage.play(program, [" {}}\n</tool_call>", 'weather", "arguments": {}}\n</tool_call>', PARIS, PARIS * 2, PARIS * 2])
    assert stage.asked[0].endswith('assistant\n<tool_call>\n{"name": "clock", "arguments":')


def test_limits_and_stops_are_the_calls_own_within_the_runs(stage):
    def program(client, chat):
        cut = chat(user("a"), max_completion_tokens=3, n=2, logprobs=True, temperature=0, top_p=0.1)
        assert [(c.index, c.message.content, c.finish_reason) for c in cut.choices] == [
            (0, "one", "length"),
            (1, "ok", "stop"),
        ]
        assert (cut.usage.completion_tokens, [each.token for each in cut.choices[0].logprobs.content]) == (6, [*"one"])
        stopped = chat(user("b"), stop="END", max_tokens=10**9).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == ("two ", "stop")
        chat(user("b"), stopped.message, user("c"))
        begun = {"role": "assistant", "content": "Well,"}
        chat(user("d"), begun, extra_body={"continue_final_message": True})
        chat(user("d"), begun, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        chat(user("e" * 240))
        assert [(card.id, card.max_model_len) for card in client.models.list()] == [("policy", 300)]

    stage.play(program, ["one more", "ok", "two END"], max_episode_tokens=300)
    assert [(ask.max_tokens, ask.stop) for ask in stage.asks[:3]] == [(3, []), (3, []), (200, ["END"])]
    assert stage.asked[3].startswith(stage.asked[2] + "two END<|im_end|>")
    assert stage.asked[4].endswith("Well,") and stage.asked[5].endswith("assistant\n<think>\n\n</think>\n\n")
    assert len(stage.asks[6].context) + stage.asks[6].max_tokens == 300


def test_calls_by_tokens_share_the_tree(stage):
    def program(client, chat):
        def generate(tokens, **limits):
            url = str(client.base_url).removesuffix("v1/") + "inference/v1/generate"
            return client.post(url, cast_to=object, body={"token_ids": tokens, "sampling_params": limits})["choices"][0]

        chatted = chat(user("a"), extra_body={"return_token_ids": True})
        context = [*chatted.prompt_token_ids, *chatted.choices[0].token_ids, 65]
        choice = generate(context, max_tokens=2, stop_token_ids=[7], logprobs=1)
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (2, "length")
        assert [each["token"] for each in choice["logprobs"]["content"]] == [
            f"token_id:{t}" for t in choice["token_ids"]
        ]
        generate([*context, *choice["token_ids"], 66])
        generate([65, 66])
        for bad, cause in (([], "at least 1"), ([10**6], "vocabulary"), ([-1], "greater"), (["a"], "integer")):
            with pytest.raises(openai.BadRequestError, match=cause):
                generate(bad)

    episode = stage.play(program)
    assert (episode.turns, episode.branches, stage.asks[1].stop_token_ids) == (4, 2, [7])


def test_what_cannot_be_answered_gets_openais_errors_and_costs_nothing(stage):
    image = {"type": "image_url", "image_url": {"url": "data:"}}
    refused = [
        ("context_length_exceeded", [user("a" * 5000)], {}),
        ("context_length_exceeded", [user("a" * 2_000_000)], {}),
        ("messages: List should have at least 1", [], {}),
        ("image_url", [user([image])], {}),
        ("with a role", [{"content": "a"}], {}),
        ("a function with a name", [{"role": "assistant", "tool_calls": [3]}], {}),
        ("not iterable", [{"role": "assistant", "tool_calls": 3}], {}),
        ("max_tokens", [user("a")], {"max_tokens": 0}),
        ("at most 64", [user("a")], {"stop": list(map(str, range(65)))}),
        ("stop.0", [user("a")], {"stop": [""]}),
        ("tools", [user("a")], {"tools": [{"type": "web_search"}]}),
        ("cannot enforce a schema", [user("a")], {"response_format": {"type": "json_schema"}}),
        ("cannot bring", [user("a")], {"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}),
        ("episode_limit_exceeded", [user("a")], {"n": 3}),
    ]

    def program(client, chat):
        for cause, messages, fields in refused:
            with pytest.raises(openai.BadRequestError) as error:
                chat(*messages, **fields)
            assert cause == error.value.code or cause in error.value.message
        with pytest.raises(openai.APIStatusError, match=r"413.*32 MiB"):
            chat(user("a" * (33 << 20)))
        with pytest.raises(openai.NotFoundError, match="Chat Completions API"):
            client.responses.create(model="m", input="a")
        chat(user("a"), n=2)

    episode = stage.play(program, max_tool_calling_iterations=1)
    assert episode.cut_short and episode.turns == 2


def test_a_template_that_cannot_show_tools_or_go_on_still_serves_plain_chats(tmp_path):
    def program(_, chat):
        with pytest.raises(openai.BadRequestError, match="leaves out tools"):
            chat(user("a"), tools=TOOLS)
        chat(user("a"), chat(user("a")).choices[0].message, user("b"))

    stage = stage_for(tokenizer_with("{% for m in messages %}{{ m.content }}\n{% endfor %}", "</s>"), tmp_path)
    assert stage.play(program).branches == 2
    assert stage.asked == ["a\n", "a\nok\nb\n"]


def test_a_key_opens_its_own_address_on_loopback_until_its_episode_ends(stage, capfd):
    seen, refused = {}, threading.Event()

    def early(base_url, api_key):
        say(base_url, api_key)
        seen.update(base_url=base_url, api_key=api_key)
        refused.wait(60)

    def late(base_url, api_key):
        def is_refused(url, key):
            try:
                openai.OpenAI(base_url=url, api_key=key).models.list()
            except openai.AuthenticationError as error:
                return key not in str(error)

        wait_until(lambda: seen)
        assert not is_refused(seen["base_url"], seen["api_key"])
        assert (
            is_refused(base_url, seen["api_key"])
            and is_refused(seen["base_url"], api_key)
            and is_refused(base_url, "x")
        )
        refused.set()
        wait_until(lambda: is_refused(seen["base_url"], seen["api_key"]), pause_s=0.05)

        address = urlsplit(base_url)
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == address.port]
        assert set(listening) == {"127.0.0.1"}
        connection = http.client.HTTPConnection(address.netloc)
        pieces = iter([b'{"messages": [{"role": "user", ', b'"content": "in chunks"}]}'])
        connection.request("POST", f"{address.path}/chat/completions", pieces, {"Authorization": f"Bearer {api_key}"})
        assert connection.getresponse().status == 200
        subprocess.run(["false", api_key], check=True)

    episodes = stage.play_all([early, late])
    assert episodes["early"].transcript and "in chunks" in stage.asked[1]
    assert "['false', '[api_key]']" in episodes["late"].failure
    assert "sk-" not in "".join(capfd.readouterr())
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", urlsplit(seen["base_url"]).port)) != 0


def test_calls_pass_by_the_environments_proxy(stage, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "example.org")
    assert stage.play(lambda _, chat: chat(user("a"))).turns == 1
    assert os.environ["no_proxy"] == os.environ["NO_PROXY"] == "example.org,127.0.0.1"


def test_an_agent_that_crashes_costs_its_episode_and_leaves_no_process(stage, new_children):
    tag = new_tag()

    def exits():
        subprocess.run(["sh", "-c", f"setsid sleep {tag} &"], env={"PATH": os.defpath})
        os.system(f"sleep {tag} &")
        sys.exit(3)

    async def exits_async():
        await asyncio.create_subprocess_exec("sleep", tag)
        sys.exit(4)

    def never_asks():
        return 1

    def returns_text(base_url, api_key):
        return say(base_url, api_key).choices[0].message.content

    def litters(base_url, api_key):
        with ThreadPoolExecutor() as pool:
            pool.submit(subprocess.Popen, ["sleep", tag], start_new_session=True)
        return len(say(base_url, api_key).choices)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        episodes = stage.play_all([exits, exits_async, never_asks, returns_text, litters])
        assert (sleepers(tag), [child.pid for child in new_children()]) == ([], [bystander.pid])
        assert bystander.poll() is None
    failures = {name: episode.failure for name, episode in episodes.items()}
    assert failures["litters"] is None and episodes["litters"].transcript.reward == 1
    assert "SystemExit: 3" in failures["exits"] and "SystemExit: 4" in failures["exits_async"]
    assert "without an answer" in failures["never_asks"] and "number or None, not 'ok'" in failures["returns_text"]


def test_an_agent_that_hangs_is_stopped_with_its_processes_while_others_go_on(stage, new_children, monkeypatch):
    tag, never, stopped, skip_time = new_tag(), threading.Event(), set(), time_skipper(monkeypatch)

    def waits_for_a_program():
        subprocess.run(["sh", "-c", f"sleep {tag}; true"])

    def forks():
        multiprocessing.get_context("fork").Process(target=os.execvp, args=["sleep", ["sleep", tag]]).start()
        never.wait()

    async def waits_in_a_thread():
        await asyncio.to_thread(subprocess.run, ["sleep", tag])

    async def blocks_its_loop():
        never.wait()

    async def sleeps():
        try:
            subprocess.Popen(["sleep", tag])
            await asyncio.sleep(600)
        finally:
            stopped.add("sleeps")

    def polls():
        try:
            subprocess.Popen(["sleep", tag])
            while True:
                time.sleep(0.01)
        finally:
            stopped.add("polls")

    async def outlasts_them(base_url, api_key):
        wait_until(lambda: len(sleepers(tag)) == 5, pause_s=0.05)
        say(base_url, api_key)
        wait_until(lambda: len(stopped) == 2 and not sleepers(tag), pause_s=0.05)
        return 0.5

    def answers():
        # The wait for the model does not count.
        skip_time()
        yield "ok"

    hanging = [waits_for_a_program, forks, waits_in_a_thread, blocks_its_loop, sleeps, polls]
    try:
        episodes = stage.play_all([*hanging, outlasts_them], answers())
    finally:
        never.set()
    assert episodes["outlasts_them"].failure is None and not new_children()
    assert all("went 120 s without a call" in episodes[agent.__name__].failure for agent in hanging)
