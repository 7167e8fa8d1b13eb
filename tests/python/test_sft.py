"""`objective = "sft"`: the tokens that it trains, its loss beside transformers' and TRL's, and whole runs."""

import functools
import json
import re
import shutil

import datasets
import pytest
import torch
from call_models import TOOLS, tokenizer_of, tokenizer_with
from clients import replica
from commands import fail, succeed
from noria.config.file import make_config
from noria.run.ranks import leading_trainer
from noria.run.start import prepare
from noria.task.task import Given
from rank_processes import Ranks
from runs import LEARNERS, ROWS, lower_half, read_metrics, settings, write_run
from safetensors.torch import load_file
from tiny import assert_same, load, make_adapter, make_model, make_tokenizer
from trainers import assert_gradients_agree

import noria

# With the marks that transformers and TRL need to find the answers.
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<eos>{% endgeneration %}{% else %}{{ m.content }}<eos>{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


CHATS = [{"messages": chat(f"{i}?", "yes" * (1 + i % 3), *(["sure?", "quite"] if i % 2 else []))} for i in range(6)]


def with_tokenizer(folder, tokenizer, **changes):
    make_model(folder, "llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **changes)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return with_tokenizer(tmp_path_factory.mktemp("chat"), tokenizer)


def sft(model, output_dir, **changes):
    return settings(model, output_dir, objective="sft", per_device_train_batch_size=4) | changes


def start_of(model, rows, **changes):
    config = make_config(sft(model, model / "unused", shuffle_dataset=False, **changes))
    return prepare(config, Given(rows), False, None)


def marked(model, rows, **changes):
    """Each sequence of the first row as text, with what is trained in «»."""
    start = start_of(model, rows, **changes)
    decode, texts = start.inputs.text.tokenizer.decode, []
    for tokens, _, _, insertions in start.lessons[0][1]:
        ends = [before for before, _ in insertions[1:]] + [None]
        parts = zip(insertions, ends, strict=True)
        texts.append("".join(f"{decode(read)}«{decode(tokens[before:end])}»" for (before, read), end in parts))
    return texts


def transformers_loss(network, rows):
    tokenizer = make_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, "<turn>"
    chats = [row["messages"] for row in rows]
    batch = tokenizer.apply_chat_template(chats, return_assistant_tokens_mask=True, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["assistant_masks"] == 0, -100)
    return network(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss


@pytest.mark.parametrize(
    ("row", "changes", "expected"),
    [
        ({"messages": chat("q", "r", "s", "t", "u")}, {},
         "<turn>u:q<eos> <turn>a:«r<eos>» <turn>u:s<eos> <turn>a:«t<eos>»"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]}, {"system_prompt": "p"},
         "<turn>s:p<eos> <turn>u:q<eos> <turn>a:«r<eos>»"),
        ({"prompt": chat("q", "r", "s"), "completion": chat("", "t")[1:]}, {},
         "<turn>u:q<eos> <turn>a:r<eos> <turn>u:s<eos> <turn>a:«t<eos>»"),
        ({"messages": [*chat("q"), {"role": "assistant", "content": "r", "weight": 0}, *chat("s", "t")]}, {},
         "<turn>u:q<eos> <turn>a:r<eos> <turn>u:s<eos> <turn>a:«t<eos>»"),
        ({"prompt": "q", "label": 7}, {"prompt_as_chat": True, "completion_column": "label"},
         "<turn>u:q<eos> <turn>a:«7<eos>»"),
        ({"prompt": "q ", "completion": "r<eos>"}, {}, "q «r<eos>»"),
        # "ab" is one token, which the model could not generate after this prompt.
        ({"prompt": "qa", "completion": "br"}, {}, "qa«br<eos>»"),
        ({"text": "xyz"}, {}, "x«yz<eos>»"),
    ],
)  # fmt: skip
def test_the_answers_and_their_end_tokens_are_trained_in_each_form(model, row, changes, expected):
    assert marked(model, [row], **changes) == [expected]


def test_a_template_that_drops_earlier_reasoning_trains_each_turn_as_it_would_be_generated(tmp_path):
    folder = with_tokenizer(tmp_path, tokenizer_of("qwen3"))
    first, second = marked(folder, [{"messages": chat("q", "<think>\nwhy\n</think>\n\nr", "s", "t")}])
    opening = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    assert first == f"{opening}«<think>\nwhy\n</think>\n\nr<|im_end|>»"
    assert second == f"{opening}r<|im_end|>\n{opening.replace('q', 's')}«<think>\n\n</think>\n\nt<|im_end|>»"


def test_tools_are_read_and_calls_are_trained_without_the_keys_that_a_table_adds(tmp_path):
    def row(name, **arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        middle = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "sunny"}]
        return {"messages": [*chat("q"), *middle, *chat("", "fine")[1:]], "tools": json.dumps(TOOLS)}

    names = [tool["function"]["name"] for tool in TOOLS]
    rows = datasets.Dataset.from_list([row(names[0], city="Oslo"), row(names[1], zone="UTC")])
    (text,) = marked(with_tokenizer(tmp_path, tokenizer_of("qwen2_5"), max_position_embeddings=2048), rows)
    read, call, result, answer, _ = text.replace("»", "«").split("«")
    assert all(name in read for name in names) and "sunny" in result
    assert call == f'<tool_call>\n{{"name": "{names[0]}", "arguments": {{"city": "Oslo"}}}}\n</tool_call><|im_end|>'
    assert answer == "fine<|im_end|>"


TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ CONTENT }}END{% endfor %}{% if add_generation_prompt %}ASK{% endif %}"
)


def template_model(folder, content="m.content", end="<|end|>", ask="<|assistant|>", eos="<|end|>"):
    template = TURNS.replace("CONTENT", content).replace("END", end).replace("ASK", ask)
    return with_tokenizer(folder, tokenizer_with(template, eos, ["<|user|>", "<|assistant|>"]))


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        # As Mistral's moves the system prompt to the open question.
        (
            {"content": "'S' * (loop.last and loop.index == 2 and m.role == 'user') + m.content"},
            "<|user|>Sq<|end|><|assistant|>«r<|end|>»",
        ),
        # As DeepSeek's opens reasoning.
        ({"ask": "<|assistant|>think"}, "<|user|>q<|end|><|assistant|>«r<|end|>»"),
        # As GLM's closes no turn.
        ({"end": "", "eos": "<|user|>"}, "<|user|>q<|assistant|>«r<|user|>»"),
    ],
)
def test_templates_that_ask_otherwise_than_they_write(tmp_path, parts, expected):
    (text,) = marked(template_model(tmp_path, **parts), [{"messages": chat("q", "r")}], system_prompt="p")
    assert text[text.index("<|user|>") :] == expected


def test_what_a_template_would_lose_is_refused_and_an_end_that_stops_nothing_is_named(tmp_path):
    folder = template_model(tmp_path, content="m.content.split('</think>')[-1]", eos="<|eos|>")
    with pytest.raises(noria.BadInput, match=r"row 0: .*leaves out some of the answer"):
        start_of(folder, [{"messages": chat("q", "why</think>r")}])
    with pytest.raises(noria.BadInput, match="leaves out the row's tool"):
        start_of(folder, [{"messages": chat("q", "r"), "tools": TOOLS}])
    assert "end with <|end|>, at which" in start_of(folder, CHATS).inputs.notes[0]


def test_rows_that_are_too_long_or_have_no_answer_are_skipped_aloud(model, tmp_path, capsys):
    bad = [{"messages": chat("q" * 600, "r")}, {"messages": chat("q")}]
    with pytest.raises(noria.BadInput, match=r"none of .* 610 tokens do not fit the model's context of 512"):
        start_of(model, bad)
    with pytest.raises(noria.BadInput, match="completion_column"):
        start_of(model, ROWS)
    noria.train(sft(model, tmp_path, max_steps=1, shuffle_dataset=False), dataset=bad + CHATS)
    assert "skipping 2 of the first 8 training rows" in capsys.readouterr().out
    (record,) = read_metrics(tmp_path, "loss")
    assert record["sample/skipped_prompts_total"] == 2
    assert record["loss"] == pytest.approx(transformers_loss(load(model), CHATS[:4]).item(), rel=1e-5)


def test_each_task_of_a_mix_has_its_own_columns(model):
    rows = {"chats": CHATS, "labels": [{"prompt": "q", "label": "z"}]}
    start = start_of(model, rows, mix={"chats": {}, "labels": {"completion_column": "label"}})
    assert [start.inputs.text.tokenizer.decode(start.lessons[n][1][0][0]) for n in range(2)] == ["yes<eos>", "z<eos>"]


@pytest.mark.parametrize("trainer", LEARNERS)
@pytest.mark.parametrize("use_peft", [True, False])
def test_the_loss_and_gradient_are_those_of_transformers(model, tmp_path, trainer, use_peft):
    adapter = make_adapter(model, tmp_path) if use_peft else None
    start = start_of(adapter or model, CHATS, trainer=trainer, use_peft=use_peft, token_budget=40, temperature=0.5)
    assert start.inputs.notes == ['objective = "sft" does not use temperature']
    network, batch = load(model, adapter), [start.lessons[number] for number in range(len(CHATS))]
    expected = transformers_loss(network, CHATS)
    expected.backward()
    with leading_trainer(start.inputs.config, start.inputs.model) as own:
        record = own.compute_gradients(batch)
        assert record["batch/microbatches_per_step"] > 1
        assert record["loss"] == pytest.approx(expected.item(), rel=1e-5)
        assert -own.sum_logprobs(batch) / record["batch/trained_tokens_per_step"] == pytest.approx(record["loss"])
        assert_gradients_agree(own, network)


def test_a_run_follows_trls_sft_trainer(model, tmp_path):
    import trl

    shared = {"max_steps": 3, "per_device_train_batch_size": len(CHATS), "learning_rate": 1e-3}
    noria.train(sft(model, tmp_path / "noria", use_peft=False, **shared), dataset=CHATS, eval_dataset=CHATS[:3])
    plain = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "lr_scheduler_type": "constant"}
    args = trl.SFTConfig(str(tmp_path / "trl"), assistant_only_loss=True, logging_steps=1, **shared, **plain)
    peer = trl.SFTTrainer(str(model), args, train_dataset=datasets.Dataset.from_list(CHATS))
    peer.train()
    for key in ("loss", "grad_norm"):
        expected = [record[key] for record in peer.state.log_history if key in record]
        assert [record[key] for record in read_metrics(tmp_path / "noria", key)] == pytest.approx(expected, rel=1e-3)
    last = read_metrics(tmp_path / "noria", "eval/loss")[-1]["eval/loss"]
    assert last == pytest.approx(transformers_loss(load(tmp_path / "noria/model"), CHATS[:3]).item(), rel=1e-5)


@pytest.mark.parametrize(("trainer", "use_peft"), [("native", True), ("native", False), ("transformers", True)])
def test_a_resumed_run_ends_with_the_same_weights(model, tmp_path, trainer, use_peft):
    rows = [*CHATS, {"messages": chat("unanswered")}]

    def train(name, steps, **more):
        config = sft(model, tmp_path / name, max_steps=steps, trainer=trainer, use_peft=use_peft, **more)
        return noria.train(config, dataset=rows, resume=True)

    whole = train("whole", 5)
    train("cut", 2)
    # As on another machine.
    for path in (tmp_path / "cut").iterdir():
        if path.name != "bucket":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    resumed = train("cut", 5)
    one, other = (load_file(next(folder.glob("*.safetensors"))) for folder in (whole, resumed))
    assert all(torch.equal(one[name], other[name]) for name in one)
    assert [record["step"] for record in read_metrics(tmp_path / "cut", "loss")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("trainer", LEARNERS)
def test_two_ranks_train_and_evaluate_as_one_does(model, tmp_path, trainer):
    def train(name):
        # The last held-out batch leaves one rank with no row.
        config = sft(model, tmp_path / name, max_steps=2, trainer=trainer, use_peft=False, learning_rate=1e-3)
        return functools.partial(noria.train, config, dataset=CHATS, eval_dataset=CHATS[:5])

    with Ranks([train("two")] * 2) as ranks:
        train("one")()
        assert [ranks.result(rank) for rank in range(2)] == [tmp_path / "two/model"] * 2
    for key in ("loss", "eval/loss"):
        assert_same(*([record[key] for record in read_metrics(tmp_path / name, key)] for name in ("two", "one")))


def test_the_commands_need_no_reward_and_no_replica_and_name_overfitting(model, tmp_path):
    held_out = tmp_path / "held_out.jsonl"
    held_out.write_text(json.dumps({"messages": chat("0?", "yes, or no")}))
    changes = {"reward_funcs": [], "eval_dataset": str(held_out), "max_steps": 30, "eval_steps": 3, "use_peft": False}
    run = write_run(tmp_path, model, CHATS, objective="sft", per_device_train_batch_size=4, **changes)
    out = tmp_path / "out"
    assert json.loads(succeed("train", run, "--dry-run"))["num_generations"] == 1
    shown = succeed("train", run)
    assert "step 30/30  loss " in shown and "held-out loss at step 0: " in shown and not (out / "logs").exists()
    best = min(read_metrics(out, "eval/loss"), key=lambda record: record["eval/loss"])
    assert json.loads((out / "best/result.json").read_text())["step"] == best["step"] > 0
    verdict = json.loads(succeed("doctor", out, "--json"))
    assert f"Set max_steps = {best['step']}." in verdict["learning"]
    assert not re.search("replica|staleness|reward", json.dumps(verdict), re.IGNORECASE)
    succeed("report", out)
    assert "Loss by step" in (out / "report.html").read_text()
    assert "no reward_funcs" in fail(2, "eval", run)
    changed = ["--set=objective=grpo", "--set=prompt_column=messages", f"--set=reward_funcs={__file__}:nothing"]
    assert "for sft" in fail(2, "train", run, "--resume", "--set=num_generations=2", *changed)


def nothing(completions, **_):
    return [0] * len(completions)


def test_a_warm_start_is_evaluated_by_rewards_and_starts_a_grpo_run(tiny, tmp_path):
    rows = [row | {"completion": {"x": "AAAA", "y": "    "}[row["letter"]]} for row in ROWS]
    given = {"eval_dataset": ROWS[:8], "reward_funcs": lower_half}
    config = sft(tiny, tmp_path / "sft", max_steps=40, per_device_train_batch_size=8)
    adapter = noria.train(config, dataset=rows, **given)
    before, after = (record["eval/reward"] for record in read_metrics(tmp_path / "sft", "eval/reward"))
    assert before < 0.8 < 0.95 < after
    with replica(tiny, served_model_name=str(tiny), max_loras=8) as server:
        noria.train(settings(adapter, tmp_path / "grpo", max_steps=1, replicas=[server.url]), dataset=ROWS, **given)
    assert read_metrics(tmp_path / "grpo", "eval/reward")[0]["eval/reward"] == after
