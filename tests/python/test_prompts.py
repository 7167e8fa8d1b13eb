"""The model reads a prompt as transformers renders it, whatever shape the dataset keeps it in."""

import json
from pathlib import Path

import datasets
import pytest
import tokenizers
import transformers
import trl
from noria.config.file import make_config
from noria.replica.text import text_codec
from noria.task.data import Dataset, open_dataset
from noria.task.text import Text
from runs import ROWS, read_metrics, settings
from tiny import make_tokenizer

import noria

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
QUESTION = [{"role": "user", "content": "What is 2+2?"}]
TOOL_USE = [
    *QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}],
    },
    {"role": "tool", "name": "add", "content": "2"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "neg", "arguments": {"b": "x"}}}],
    },
    {"role": "tool", "content": "4"},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each real template, a folder with a tokenizer that adds a BOS token, as Llama 3's does."""
    folders = {}
    for name in ("qwen3", "qwen2_5", "llama3_1", "deepseek_r1_distill"):
        tokenizer = make_tokenizer()
        tokenizer.add_special_tokens({"bos_token": "<bos>", "additional_special_tokens": ["<think>", "</think>"]})
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
        )
        tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
        tokenizer.save_pretrained(folder := tmp_path_factory.mktemp(name))
        folders[name] = folder
    return folders


def text_of(folder):
    return Text(folder, make_config(settings(folder, "out")), 4096)


def example_of(prompt, **columns):
    return Dataset([{"prompt": prompt, **columns}], "rows")[0]


def rendered(folder, messages, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, **options or {"add_generation_prompt": True})["input_ids"]


@pytest.mark.parametrize(
    "prompt",
    [
        [{"role": "user", "content": [{"type": "text", "text": "What is 2+2?", "image": None}]}],
        [{"from": "human", "value": "What is 2+2?"}],
        [{"role": "User", "content": "What is 2+2?", "tool_calls": None}],
        {"role": ["user"], "content": ["What is 2+2?"]},
        tuple(QUESTION),
        datasets.Dataset.from_dict({"chat": [QUESTION]}).to_pandas()["chat"][0],
        json.dumps(QUESTION),
        [*QUESTION, {"role": "assistant", "content": ""}],
    ],
    ids=["parts", "sharegpt", "nulls", "lists", "tuple", "pandas", "json", "empty answer"],
)
@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_every_shape_gives_the_plain_chats_tokens(models, name, prompt):
    assert text_of(models[name]).encode(example_of(prompt)) == rendered(models[name], QUESTION)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_tool_calls_read_alike_from_parquet_from_openais_form_and_on_the_chat_route(models, tmp_path, name):
    import pyarrow.parquet

    text, expected = text_of(models[name]), rendered(models[name], TOOL_USE)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": TOOL_USE}]), tmp_path / "rows.parquet")
    assert text.encode(open_dataset(str(tmp_path / "rows.parquet"), "train")[0]) == expected

    openai = json.loads(json.dumps(TOOL_USE))
    for message in openai[1::2]:
        function = message["tool_calls"][0]["function"]
        function["arguments"] = json.dumps(function["arguments"])
        del message["content"]
    assert text.encode(example_of(openai)) == expected
    assert text_codec(models[name]).encode_chat(json.dumps({"messages": openai})) == expected


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_an_answer_that_has_begun_is_continued(models, name):
    chat = [*QUESTION, {"role": "assistant", "content": "First, I"}]
    text = text_of(models[name])
    tokens = text.encode(example_of(chat))
    assert tokens == rendered(models[name], chat, continue_final_message=True)
    assert text.decode(tokens).endswith("First, I")


def test_rendered_text_has_one_bos_token_and_plain_text_gets_one(models):
    text = text_of(models["llama3_1"])
    prompt = text.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert text.encode(example_of(prompt)) == rendered(models["llama3_1"], QUESTION)
    assert text.encode(example_of("a")).count(text.tokenizer.bos_token_id) == 1


def test_a_row_may_set_the_templates_variables(models):
    tokens = text_of(models["qwen3"]).encode(example_of(QUESTION, chat_template_kwargs={"enable_thinking": False}))
    assert tokens == rendered(models["qwen3"], QUESTION, add_generation_prompt=True, enable_thinking=False)
    assert tokens != rendered(models["qwen3"], QUESTION)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "user", "content": [{"type": "image", "url": "a.png"}]}], "not a part of type 'image'"),
        ([{"role": "user", "content": 4}], "content must be text, not 4"),
        ([{"role": "user", "content": None}], "a 'role' and a 'content'"),
        ([{"role": "customer", "content": "?"}], "leaves out message 1, whose role is 'customer'"),
        (TOOL_USE[:2], "last message is a call to a tool"),
    ],
)
def test_a_prompt_that_the_model_would_not_see_is_refused(models, prompt, message):
    with pytest.raises(noria.BadInput, match=f"rows, row 0: .*{message}"):
        text_of(models["qwen3"]).encode(example_of(prompt))


def test_reasoning_is_known_to_be_open_and_keeps_its_tags(models):
    text = text_of(models["qwen2_5"])
    assert text_of(models["deepseek_r1_distill"]).opens_reasoning(example_of(QUESTION))
    assert text.opens_reasoning(example_of([*QUESTION, {"role": "assistant", "content": "<think>Well,"}]))
    assert text.opens_reasoning(example_of("2+2? <think>\n"))
    assert not text.opens_reasoning(example_of([{"role": "user", "content": "Reason after a <think> tag."}]))
    assert text.decode(text.tokenizer("<think>a</think>b<eos>").input_ids) == "<think>a</think>b"


def test_stop_strings_end_a_completion_and_truncated_ones_are_masked(tiny, tmp_path):
    stops, stop_token, seen = [*"abcdefghijklm"], 200, []

    def reward(completions, completion_ids):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [hash(tuple(ids)) % 1009 for ids in completion_ids]

    ends = {"generation_kwargs": {"stop": stops, "stop_token_ids": [stop_token]}, "mask_truncated_completions": True}
    config = settings(tiny, tmp_path, max_steps=2, max_staleness=0, max_completion_length=12, **ends)
    noria.train(config, dataset=ROWS, reward_funcs=reward)

    tokenizer, ended = make_tokenizer(), []
    for text, ids in seen:
        assert not set(tokenizer.decode(ids[:-1], skip_special_tokens=True)) & set(stops) and stop_token not in ids[:-1]
        if text.endswith(tuple(stops)) or ids[-1] in (stop_token, tokenizer.eos_token_id):
            ended.append(ids)
        else:
            assert len(ids) == 12
    assert 10 < len(ended) < len(seen) - 10
    steps = read_metrics(tmp_path)
    assert sum(record["batch/trained_tokens_per_step"] for record in steps) == sum(map(len, ended))
    assert steps[-1]["tokens/no_signal_total"] == 12 * (len(seen) - len(ended))
    assert [record["ratio"] for record in steps] == pytest.approx([1, 1], abs=1e-5)


def test_generation_kwargs_takes_both_spellings_and_nothing_that_biases_the_ratio():
    def stops(**given):
        return make_config(settings("model", "out", generation_kwargs=given)).generation_kwargs.stop

    assert stops(stop="</a>") == stops(stop_strings=["</a>"]) == ["</a>"]
    with pytest.raises(noria.BadInput, match="takes only stop and stop_token_ids, not 'top_p'"):
        stops(top_p=0.9)
