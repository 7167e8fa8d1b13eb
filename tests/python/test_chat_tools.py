"""Tool calls through the `openai` client, from models that recite a call in their family's form."""

import contextlib
import json

import openai
import pytest
import transformers
from call_models import TOOLS, make_reciter, tokenizer_of
from clients import replica
from openai.lib.streaming.chat import ChatCompletionStreamState

ASKED = {"model": "base", "messages": [{"role": "user", "content": "Weather?"}], "tools": TOOLS, "max_tokens": 30}
CALLS = [("weather", {"city": "Zürich", "days": 3}), ("clock", {})]
LLAMA_REST = [' {"city": "Zü', 'rich", "days": 3}}', '; {"name": "clock", "parameters": {}}', "<|eom_id|>"]
# For each template: the scripts, and the reasoning and content before the calls.
RECITALS = {
    "llama3_1": (
        [["\n", "Well,", "<|python_tag|>", '{"name": "weather", "parameters":', *LLAMA_REST], [":", LLAMA_REST[0]]],
        None,
        "Well,",
    ),
    "mistral_medium_3_5": (
        [
            [
                *("[/INST]", "[TOOL_CALLS]", "weather", "[ARGS]", '{"city": "Zürich", "days": 3}'),
                *("[TOOL_CALLS]clock[ARGS]{}", "</s>"),
            ]
        ],
        None,
        None,
    ),
    "qwen3_5_think": (
        [
            [
                *("\n", "Hm, so", " yes.\n</th", "ink>\n\nWell,", "\n\n<tool_c", "all>\n<function=weather>\n"),
                "<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
                *("\n<tool_call>\n<function=clock>\n</function>\n</tool_call>", "<|im_end|>"),
            ]
        ],
        "Hm, so yes.",
        "Well,",
    ),
}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        clients = {}
        for name, (scripts, _, _) in RECITALS.items():
            folder = make_reciter(tmp_path_factory.mktemp(name), tokenizer_of(name), *scripts)
            url = stack.enter_context(replica(folder, text=True)).url
            client = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0))
            clients[name] = client.chat.completions
            clients[name].folder = folder
        yield clients


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


@pytest.mark.parametrize("name", RECITALS)
def test_calls_come_whole_or_streamed_and_go_back_with_their_results(chats, name):
    chat, (_, reasoning, content) = chats[name], RECITALS[name]
    whole = chat.create(**ASKED, n=2).choices
    # The client's own code puts the pieces together.
    state = ChatCompletionStreamState()
    for chunk in chat.create(**ASKED, n=2, stream=True):
        state.handle_chunk(chunk)
    choices = [*whole, *state.get_final_completion().choices]
    for choice in choices:
        assert (choice.finish_reason, choice.message.role, calls_of(choice)) == ("tool_calls", "assistant", CALLS)
        assert (getattr(choice.message, "reasoning_content", None), choice.message.content or None) == (
            reasoning,
            content,
        )
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 8

    answer = whole[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in answer.tool_calls]
    history = {"messages": [*ASKED["messages"], answer, *results], "max_tokens": 1}
    reply = chat.create(**ASKED | history, extra_body={"return_token_ids": True})
    prompt = transformers.AutoTokenizer.from_pretrained(chat.folder).decode(reply.prompt_token_ids)
    assert prompt.count("sunny") == 2 and prompt.count("Zürich") == 1 and '\\"city' not in prompt


def test_tool_choice_and_the_limits_of_an_answer(chats):
    chat = chats["llama3_1"]

    def answer(**fields):
        (choice,) = chat.create(**ASKED | fields).choices
        return choice.finish_reason, choice.message.content, calls_of(choice)

    assert answer(parallel_tool_calls=False) == ("tool_calls", "Well,", CALLS[:1])
    clock = {"type": "function", "function": {"name": "clock"}}
    assert answer(tool_choice=clock) == ("tool_calls", None, [("clock", CALLS[0][1])])
    reason, content, calls = answer(tool_choice="none")
    assert (reason, calls) == ("stop", []) and content.startswith('Well,{"name": "weather"')
    assert answer(max_tokens=3) == ("length", 'Well,<|python_tag|>{"name": "weather", "parameters":', [])
    assert answer(stop="; ") == ("tool_calls", "Well,", CALLS[:1])
    assert calls_of(chats["mistral_medium_3_5"].create(**ASKED, tool_choice="required").choices[0]) == CALLS


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "function"}]}, "tools must be"),
        ({"tools": "weather"}, "tools must be"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice must be"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice must be"),
    ],
)
def test_bad_tools(chats, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chats["llama3_1"].create(**ASKED | fields)
