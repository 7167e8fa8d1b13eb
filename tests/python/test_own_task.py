"""A user's own files: data in each format, weighted and built-in rewards, epochs, evaluation and a merged model."""

import json
import math
import shutil
import subprocess
import sys

import datasets
import pytest
import torch
from commands import fail, succeed
from noria.models.merge import merge_adapter
from noria.task.builtin_rewards import BuiltinReward
from noria.task.data import PromptForm, open_dataset
from runs import ROWS, read_metrics, write_run
from tiny import assert_same, load, make_adapter

import noria
from noria.run import estimates

QUESTIONS = PromptForm("question")
TABLE = [("Où est-il, Bond?", "007"), ('Say "a;b"\ntwice', "2024-01-02"), ("1e3", "NA"), ("Blank", "")]
RECORDS = [{"question": question, "answer": answer} for question, answer in TABLE]
CSV = 'question,answer\n"Où est-il, Bond?",007\n"Say ""a;b""\ntwice",2024-01-02\n1e3,NA\nBlank,\n'
SEMICOLONS = (
    '\n;question ;answer;\n0;Où est-il, Bond?;007;\n;;;\n1;"Say ""a;b""\ntwice";2024-01-02;\n2;1e3;NA;\n3;Blank;;\n\n'
)


def read(path):
    rows = open_dataset(str(path), "train", QUESTIONS)
    return [(rows[i].prompt, rows[i].columns["answer"]) for i in range(len(rows))]


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.replace(",", ", ").replace(",  ", ", ")),
        ("a.CSV", SEMICOLONS),
        ("a.tsv", SEMICOLONS.replace("a;b", "a:b").replace(";", "\t").replace("a:b", "a;b")),
        ("a.json", json.dumps(RECORDS, indent=1, ensure_ascii=False)),
        ("a.json", "\n".join(map(json.dumps, RECORDS))),
    ],
    ids=["commas", "spaces", "semicolons", "tabs", "list", "lines"],
)
def test_every_text_format_gives_the_values_as_written(tmp_path, name, text, windows):
    (tmp_path / name).write_bytes((f"\ufeff{text}".replace("\n", "\r\n") if windows else text).encode())
    assert read(tmp_path / name) == TABLE


def test_parquet_and_saved_datasets(tmp_path):
    rows = datasets.Dataset.from_list(RECORDS)
    rows.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == TABLE


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"question,answer\na,1\n\nb, c,2\n", "line 4: 3 values for the 2 columns .* double quotes"),
        ("a.csv", b"question,answer\na\n", "line 2: 1 values for the 2 columns"),
        ("a.csv", b'question,answer\n"a\nb",1\n"c,2\nd,3\n', "line 4: not CSV .* stray double quote"),
        ("a.csv", b"question,answer,answer\na,1,2\n", "line 1: the column 'answer' appears twice"),
        ("a.csv", b"Query;answer\na;1\n", r"line 2: there is no 'question' .*\['Query', 'answer'\]; prompt_col"),
        ("a.csv", b"question,answer\na,1\n,2\n", "line 3: 'question' must be text"),
        ("a.csv", b"question,answer\na,1\n\x81,2\n", "line 3: .*save it as UTF-8"),
        ("a.csv", b"question,answer\n", "has no rows"),
        ("a.json", b'[{"question": "a"},\n {"question": "b"},\n]', "line [23]: not JSON"),
        ("a.json", b'[{"question": "a"}, 5]', "item 2: a row must be an object"),
        ("a.parquet", b"PAR1", "cannot load the dataset"),
        ("a.xlsx", b"PK", "save it as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(noria.BadInput, match=message):
        read(tmp_path / name)


def test_memory_does_not_follow_a_datasets_size(tmp_path):
    with (tmp_path / "big.csv").open("w") as file:
        file.writelines(["prompt,answer\n", *(f"{'word ' * 200}{i},{i}\n" for i in range(100_000))])
    probe = """
import psutil, sys
from noria.task.data import open_dataset
from noria.task.prompts import PromptOrder
before = psutil.Process().memory_info().rss
order = PromptOrder(open_dataset(sys.argv[1], "train"), 1)
assert order[0].prompt.endswith(order[0].columns["answer"])
print(psutil.Process().memory_info().rss - before)
"""
    grown = int(subprocess.check_output([sys.executable, "-c", probe, tmp_path / "big.csv"]))
    assert grown < (tmp_path / "big.csv").stat().st_size / 10


def test_the_built_in_rewards():
    def scores(name, texts, answers):
        return BuiltinReward(name, "gold")(texts, gold=answers)

    chat = [{"role": "assistant", "content": " cafe\u0301\n"}, {"role": "tool", "content": "no"}]
    assert scores("exact_match", ["7", chat, "7", "x"], ["007", "café", 7, None]) == [False, True, True, None]
    texts = [r"So it is $\boxed{0.5}$.", "The answer is 3", r"$\sqrt{8}$"]
    assert scores("math_verify", texts, [r"\frac{1}{2}", "4", r"2\sqrt{2}"]) == [True, False, True]


def test_a_csv_and_a_reward_file_train_for_epochs_with_weights_and_skip_long_prompts(tiny, tmp_path):
    lines = [f"{row['prompt']};{row['letter']};007\n" for row in ROWS[:15]]
    (tmp_path / "q.csv").write_text("".join(["question;letter;answer\n", *lines, f"{'long ' * 200};x;007\n"]))
    (tmp_path / "mine.py").write_text(
        "def as_written(prompts, answer, **_):\n"
        "    return [a == '007' and p[0]['content'] == 'Be brief.' for p, a in zip(prompts, answer)]\n"
    )
    task = {"dataset": "q.csv", "prompt_column": "question", "system_prompt": "Be brief.", "shuffle_dataset": False}
    task |= {"reward_funcs": ["mine.py:as_written", "exact_match"], "reward_weights": [0.25, 5]}
    output = succeed("train", write_run(tmp_path, tiny, max_steps=-1, num_train_epochs=1.5, **task))

    assert "skipping 1 of the first 16 training prompts as too long" in output and "q.csv, line 17" in output
    steps = read_metrics(tmp_path / "out")
    assert len(steps) == 6
    assert {(r["reward"], r["rewards/as_written"], r["rewards/exact_match"]) for r in steps} == {(0.25, 1, 0)}
    assert sum(record["sample/skipped_prompts_total"] for record in steps) >= 1
    load(tiny, tmp_path / "out/adapter")
    other = ["--dry-run", "--set", f"output_dir={tmp_path / 'other'}", "--set"]
    assert "answer_column chooses one" in fail(2, "train", tmp_path / "run.toml", *other, "answer_column=gold")
    assert "1 weights for 2" in fail(2, "train", tmp_path / "run.toml", *other, "reward_weights=[1]")


@pytest.mark.parametrize("use_peft", [True, False])
def test_eval_gives_the_runs_own_score_for_an_earlier_version(tiny, tmp_path, use_peft):
    run_file = write_run(tmp_path, tiny, eval_dataset="rows.jsonl", eval_steps=2, use_peft=use_peft, learning_rate=0.03)
    succeed("train", run_file)
    during = {record["step"]: record["eval/reward"] for record in read_metrics(tmp_path / "out", "eval/reward")}
    assert len(set(during.values())) == 3
    report = json.loads(succeed("eval", run_file, "--version=2", "--json"))
    assert (report["version"], report["prompts"], report["reward"]["mean"]) == (2, 80, pytest.approx(during[2]))
    if use_peft:
        report = json.loads(succeed("eval", run_file, "--samples=6", "--threshold=0.75", "--json"))
        rates = [report[f"pass@{k}"]["mean"] for k in (1, 2, 4, 6)]
        assert report["version"] == 4 and rates == sorted(set(rates))
        assert "99" in fail(1, "eval", run_file, "--version=99")
        fail(2, "pull", tmp_path / "out/bucket", "--merge", "--base=./absent", "-o", tmp_path / "merged")
        succeed("pull", tmp_path / "out/bucket", "--merge", "-o", tmp_path / "merged")
        tokens = torch.tensor([[5, 6, 7]])
        assert_same(load(tmp_path / "merged")(tokens).logits, load(tiny, tmp_path / "out/adapter")(tokens).logits)


def test_merging_an_adapter_on_a_tied_head_leaves_the_embedding_alone(tiny, tmp_path):
    adapter = make_adapter(tiny, tmp_path / "adapter", target_modules=["lm_head", "q_proj"])
    merge_adapter(tiny, shutil.copytree(adapter, tmp_path / "merged"), "float32")
    tokens = torch.tensor([[5, 6, 7]])
    assert_same(load(tmp_path / "merged")(tokens).logits, load(tiny, adapter)(tokens).logits)


def test_estimates_agree_with_counting_and_with_published_intervals():
    # Of the six pairs among four answers, three hold the one that passes.
    assert estimates.pass_at(2, [[True, False, False, False], [False] * 4]).mean == pytest.approx(0.25)
    eight_of_ten = estimates.mean_of([1] * 8 + [0] * 2)
    assert (eight_of_ten.low, eight_of_ten.high) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert estimates.mean_of([0] * 20).high == pytest.approx(0.1611, abs=1e-4)
    spread = estimates.mean_of([-2, 2] * 50)
    assert spread.high == -spread.low == pytest.approx(1.96 * math.sqrt(400 / 99) / 10, rel=1e-3)
