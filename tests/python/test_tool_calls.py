"""Reading tool calls. What a model writes is taken from its real chat template, where that can write it."""

import functools
import json
import random

import pytest
from call_models import TEMPLATES, TOOLS, tokenizer_of, tokenizer_with
from noria.task.tool_calls import formats
from noria.task.tool_calls.history import for_tokenizer
from noria.task.tool_calls.parser import CallParser, for_openai, message_of
from noria.task.tool_calls.readers import Piece

import noria

QUESTION = [{"role": "user", "content": "Weather?"}]
ARGUMENTS = {"city": ' Zü "x"\n</tool_call> ]} ', "code": "75001", "days": 3, "metric": False, "hours": [1.5, 2]}
PARIS, ROME = ("weather", {"city": "Paris"}), ("weather", {"city": "Rome"})
FAMILIES = sorted(
    path.stem
    for path in TEMPLATES.glob("*.jinja")
    if path.stem.startswith(("qwen", "llama3_", "mistral_", "nemotron"))
    and "training" not in path.stem
    and "tool_calls" in path.read_text()
    and path.stem != "mistral_v2"
)
tokenizer_of = functools.cache(tokenizer_of)


def assistant(*calls, **more):
    made = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": ""} | ({"tool_calls": made} if made else {}) | more


def render(tokenizer, messages, **options):
    ready = for_tokenizer(messages, tokenizer)
    return tokenizer.apply_chat_template(ready, tools=TOOLS, tokenize=False, **options)


def written(tokenizer, message, **options):
    """What follows the prompt when the template shows the message."""
    prompt = render(tokenizer, QUESTION, add_generation_prompt=True, **options)
    whole = render(tokenizer, [*QUESTION, message], **options)
    assert whole.startswith(prompt)
    return whole[len(prompt) :].rstrip("\n")


def read(tokenizer, answer, tools=TOOLS, **options):
    """The message, which must be the same however the text is cut into pieces."""
    parser = CallParser(tokenizer)
    prompt, sampled = (
        tokenizer.encode(text, add_special_tokens=False)
        for text in (render(tokenizer, QUESTION, add_generation_prompt=True, **options), answer)
    )
    message = parser.parse(sampled, prompt, tools)
    ended = sampled[-1] in tokenizer.added_tokens_decoder
    text, end = parser.decode(sampled[: len(sampled) - ended]), parser.spell(sampled[-1]) * ended
    for longest in (1, 3, 20):
        reader, rest, pieces, sizes = parser.reader(prompt, tools), text, [], random.Random(longest)
        while rest:
            size = sizes.randint(1, longest)
            pieces.append(reader.read(rest[:size]))
            rest = rest[size:]
        pieces.append(reader.finish("", end))
        joined = Piece("".join(p.reasoning for p in pieces), "".join(p.content for p in pieces), pieces[-1].calls)
        assert message_of(joined) == message
    return message


@pytest.mark.parametrize("name", [*FAMILIES, "granite"])
def test_what_a_template_writes_is_read_back(name):
    tokenizer = tokenizer_of(name)
    reasons = render(tokenizer, QUESTION, add_generation_prompt=True).endswith("<think>\n")
    thought = {"reasoning_content": "Hm."} if reasons else {}
    for message in (
        assistant(("weather", ARGUMENTS), **thought),
        assistant(("clock", {}), **thought),
        assistant(PARIS, ("clock", {}), ROME, **thought),
        assistant(content='It is {"sunny": [true]} <b>.', **thought),
    ):
        assert read(tokenizer, written(tokenizer, message)) == message


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_thinking_2507"])
def test_reasoning_and_text_come_before_a_call_and_a_draft_is_no_call(name):
    tokenizer = tokenizer_of(name)
    draft = written(tokenizer, assistant(ROME)).partition("</think>")[2].strip().removesuffix("<|im_end|>")
    message = assistant(PARIS, content="Let me see.", reasoning_content=f"Maybe {draft} or not.")
    answer = written(tokenizer, message)
    assert read(tokenizer, answer) == message
    unclosed = answer.partition(" or not")[0]
    assert read(tokenizer, unclosed) == assistant(reasoning_content=f"Maybe {draft}")
    assert read(tokenizer, unclosed + "<|im_end|>") == assistant(ROME, reasoning_content="Maybe")


def test_llamas_built_in_tools_end_with_the_end_of_a_message():
    tokenizer = tokenizer_of("llama3_1")
    answer = written(tokenizer, assistant(PARIS), builtin_tools=["weather"])
    assert answer == '<|python_tag|>weather.call(city="Paris")<|eom_id|>'
    assert read(tokenizer, answer) == assistant(PARIS)
    interpreter = [{"type": "function", "function": {"name": "code_interpreter"}}]
    code = "import math\nprint(math.pi)"
    assert read(tokenizer, f"<|python_tag|>{code}<|eom_id|>", interpreter) == assistant(
        ("code_interpreter", {"code": code})
    )


P, R = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in (PARIS, ROME))
LLAMA_P = P.replace("arguments", "parameters")


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("llama3_1", f"<|python_tag|>{LLAMA_P}<|eom_id|>", assistant(PARIS)),
        ("llama3_1", f'<|python_tag|>{{"type": "function", {LLAMA_P[1:]}; {R}<|eom_id|>', assistant(PARIS, ROME)),
        ("llama3_1", f'{{\n "type": "function", "function": {LLAMA_P}}}<|eot_id|>', assistant(PARIS)),
        ("llama3_1", f"Sure: {LLAMA_P}<|eot_id|>", assistant(PARIS, content="Sure:")),
        ("llama3_1", '<function=weather>{"city": "Paris"}</function><|eom_id|>', assistant(PARIS)),
        (
            "llama3_2",
            "[weather(city='Paris'), weather(metric=true, hours=[-1])]<|eot_id|>",
            assistant(PARIS, ("weather", {"metric": True, "hours": [-1]})),
        ),
        ("qwen2_5", f"<tool_call>\n{P}<|im_end|>", assistant(PARIS)),
        ("qwen2_5", f"<tool_call>{P}</tool_call> Done.<|im_end|>", assistant(PARIS, content="Done.")),
        (
            "qwen2_5",
            f"<tool_call>{{oops</tool_call>\n<tool_call>{R}</tool_call><|im_end|>",
            assistant(ROME, content="<tool_call>{oops</tool_call>"),
        ),
        (
            "qwen3_coder",
            "<function=weather><parameter=days>2.0</parameter><parameter=metric>true</parameter>"
            "<parameter=hours>noon</parameter></function>\n</tool_call><|im_end|>",
            assistant(("weather", {"days": 2, "metric": True, "hours": "noon"})),
        ),
        ("mistral_medium_3_5", f"[TOOL_CALLS] [{P}, {R}]</s>", assistant(PARIS, ROME)),
        (
            "mistral_medium_3_5",
            '[THINK]Hm.[/THINK]So.[TOOL_CALLS]weather{"city": "Paris"}</s>',
            assistant(PARIS, content="So.", reasoning_content="Hm."),
        ),
        ("granite", f"<tool_call>[{P}]<|end_of_text|>", assistant(PARIS)),
        ("granite", f" [{P}]<|end_of_text|>", assistant(PARIS)),
    ],
)
def test_the_forms_that_models_write_and_their_templates_do_not(name, answer, expected):
    assert read(tokenizer_of(name), answer) == expected


@pytest.mark.parametrize(
    "answer", ['weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Paris"}', f'[{P[:-1]}, "id": "a1b2c3d4e"}}]']
)
def test_an_id_that_mistral_wrote_is_kept(answer):
    (call,) = for_openai(read(tokenizer_of("mistral_medium_3_5"), f"[TOOL_CALLS]{answer}</s>"))["tool_calls"]
    function = {"name": "weather", "arguments": '{"city": "Paris"}'}
    assert call == {"id": "a1b2c3d4e", "type": "function", "function": function}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "weather", "arguments": {"city": \n</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "weather", "city": "Paris"}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": {"city": "\\ud800"}}</tool_call>'),
        pytest.param("qwen2_5", "<tool_call>" + "[" * 3000, id="deep"),
        ("qwen2_5", f" {P} is how Llama calls <tool "),
        ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nPar"),
        ("llama3_1", '{"name": "Anna"}'),
        ("llama3_1", "[print(end='')]"),
        ("llama3_1", "[weather(city=open('x'))]"),
        ("llama3_1", "<|python_tag|>print(1)"),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[ARGS]{"city"'),
        ("granite", "<|tool_call|>[]"),
        ("granite", "[1, 2]"),
    ],
)
def test_a_malformed_call_stays_text(name, text):
    tokenizer = tokenizer_of(name)
    assert read(tokenizer, text + tokenizer.eos_token) == assistant(content=text)


def test_text_is_given_out_before_the_answer_ends():
    reader = CallParser(tokenizer_of("qwen3")).reader([], TOOLS)
    assert reader.read("<think>\nHm <") == Piece("Hm")
    assert reader.read("/think>\n\nSo <tool") == Piece("", "So")
    assert reader.read("s> it is") == Piece("", " <tools> it is")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "granite"])
def test_a_begun_call_is_the_start_of_what_the_template_writes(name):
    tokenizer = tokenizer_of(name)
    prompt = render(tokenizer, QUESTION, add_generation_prompt=True)
    for chosen in (None, "weather"):
        closing, start = CallParser(tokenizer).begin(prompt, chosen)
        assert written(tokenizer, assistant(PARIS)).startswith(closing + start)
        assert start and ("weather" in start) == bool(chosen)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "granite"])
def test_a_history_in_openais_form_shows_every_call_and_result(name):
    tokenizer, answer = tokenizer_of(name), for_openai(assistant(PARIS, ROME))
    ids = [call["id"] for call in answer["tool_calls"]]
    assert answer["content"] is None and len(set(ids)) == 2
    results = [{"role": "tool", "tool_call_id": each, "content": f"result{n}"} for n, each in enumerate(ids)]
    text = render(tokenizer, [*QUESTION, answer, *results], add_generation_prompt=True)
    assert written(tokenizer, assistant(PARIS, ROME)) in text
    assert text.index("Paris") < text.index("Rome") < text.index("result0") < text.index("result1")


def test_mistral_gets_ids_of_nine_characters_that_still_match():
    answer = assistant(PARIS, ROME)
    answer["tool_calls"][0]["id"] = "call_from_another_server"
    results = [{"role": "tool", "tool_call_id": "call_from_another_server"}, {"role": "tool"}]
    answer, *results = for_tokenizer([answer, *results], tokenizer_of("mistral_medium_3_5"))
    ids = [call["id"] for call in answer["tool_calls"]]
    assert ids == [result["tool_call_id"] for result in results]
    assert len(set(ids)) == 2 and all(len(each) == 9 and each.isalnum() for each in ids)


def test_no_other_familys_template_is_taken_for_a_known_one():
    for path in TEMPLATES.glob("*.jinja"):
        holder = type("Tokenizer", (), {"chat_template": path.read_text()})
        assert not formats.format_of(holder) or path.stem.startswith(("qwen", "llama3_", "mistral_", "nemotron"))


def test_a_tokenizers_own_response_template_is_followed():
    tokenizer = tokenizer_with(
        "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}<|bot|>", "<|end|>", ["<|do|>"]
    )
    with pytest.raises(noria.BadInput, match="has no response_template"):
        CallParser(tokenizer)
    call = {"open_pattern": r"<\|do\|>(?P<name>\w+)", "close": ";", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {"close": "<|end|>"}}
    tokenizer.response_template = {"start_anchor": "<|bot|>", "fields": fields}
    answer = '((Hm.)) Let me see. <|do|>weather{"city": "Paris"};<|do|>clock{};<|end|>'
    assert read(tokenizer, answer) == assistant(PARIS, ("clock", {}), content="Let me see.", reasoning_content="Hm.")
    assert read(tokenizer, "So <|do|>weather{oops};<|end|>") == assistant(content="So weather{oops};")
    assert CallParser(tokenizer).reader([], TOOLS).read("Let me ") == Piece(content="Let me")
    tokenizer.response_template = {"fields": 1}
    with pytest.raises(noria.BadInput, match="response_template cannot be used"):
        CallParser(tokenizer)


def test_other_families_are_read_by_trls_response_templates():
    tokenizer = tokenizer_of("gptoss")
    assert read(tokenizer, written(tokenizer, assistant(PARIS))) == assistant(PARIS)
