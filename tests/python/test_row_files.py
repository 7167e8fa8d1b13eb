"""Files as people, Windows and spreadsheets save them give the clean file's rows, or a message with the cause."""

import csv
import datetime
import gzip
import io
import json
import lzma

import datasets
import openpyxl
import pytest
from noria.config.file import load_config
from noria.task.data import Dataset, PromptForm, open_dataset
from noria.task.rewards import Answers, name_rewards
from noria.task.user_code import fit_keywords

import noria

TABLE = [("Où est-il, Bond?", "007"), ('Say "a"\ntwice', "2024-01-02"), ("5 €", "2.50")]


def write_table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


CSV, TSV = (write_table([("prompt", "answer"), *TABLE], delimiter=each) for each in ",\t")
JSONL = "".join(json.dumps({"prompt": p, "answer": a}, ensure_ascii=False) + "\n" for p, a in TABLE)


def read(path, split="train"):
    """As a reward gets them."""
    rows = open_dataset(str(path), split)

    def reward(prompts, answer):
        return prompts[0], answer[0]

    name_rewards([reward])[0].check_signature(rows.columns)
    return [reward(**fit_keywords(reward, Answers(rows[i], [[1]], [""]).keywords())) for i in range(len(rows))]


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.tsv", TSV), ("a.txt", TSV), ("a.jsonl", JSONL)])
def test_every_encoding_that_windows_saves(tmp_path, name, text, encoding):
    assert read(saved(tmp_path, name, text.replace("\n", "\r\n").encode(encoding))) == TABLE


@pytest.mark.parametrize("text", ["19 ℃, 89 µm, 26 ㎡, № 57", "\x1b[31mé\x1b[0m", "Ã©¶§×÷ÿ", "👩\u200d🔧"])  # noqa: RUF001
def test_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    assert read(saved(tmp_path, "a.tsv", f"prompt\tanswer\n{text}\t1\n")) == [(text, "1")]


@pytest.mark.parametrize(
    ("encoding", "filler"), [("cp1252", "plain"), ("utf-8", "上😊é"), ("utf-16-le", "上😊é"), ("utf-16-be", "上😊é")]
)
def test_the_encoding_of_a_long_file(tmp_path, encoding, filler):
    for shift in range(4):
        rows = [("x" * shift + filler * 1000, "1")] * 40 + [("café", "2")]
        text = "\ufeff" * ("16" in encoding) + write_table([("prompt", "answer"), *rows])
        assert read(saved(tmp_path, "a.csv", text.encode(encoding))) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.replace("prompt,answer", "Prompt,ANSWER")),
        ("a.jsonl", JSONL.replace("prompt", "Prompt").replace("answer", "Answer")),
        ("a.csv", "Quiz of 2024,\n,\n" + CSV),
        ("a.csv", "# Exported: today\n# By: me, you and them\n" + TSV),
        ("a.csv", "sep=,\n" + CSV),
        ("a.csv", "sep=;\n" + write_table([("prompt", "answer"), *TABLE], delimiter=";")),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.csv", CSV.replace("5 €,2.50", '\ufeff"Answer","Prompt"\n2.50,5 €')),
        ("a.csv", "Quiz,\n" + CSV.replace("5 €", "Quiz,\nprompt,answer\n5 €")),
        ("a.tsv", CSV),
        ("a.tsv", write_table([("prompt", "answer"), *TABLE], delimiter="\t", quoting=csv.QUOTE_ALL)),
        ("a.txt", JSONL),
        ("a.jsonl", json.dumps(list(map(json.loads, JSONL.splitlines())), indent=1)),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())),
        ("a.CSV.xz", lzma.compress(CSV.encode("utf-16"))),
    ],
    ids=lambda value: ascii(value)[:20] if isinstance(value, str) else "",
)
def test_as_the_clean_file(tmp_path, name, content):
    assert read(saved(tmp_path, name, content)) == TABLE


@pytest.mark.parametrize(
    "rows",
    [
        [('"To be or not to be" is from?', "Hamlet"), ("A foot?", '12"')],
        [('"To be or not to be', "Hamlet"), ("Two and two?", "4"), ('12"', "A foot")],
        [("Quote it", '"To be'), ("Two and two?", "4"), ("A foot?", '12"')],
    ],
)
def test_quotes_typed_into_a_tsv_file_are_text(tmp_path, rows):
    assert read(saved(tmp_path, "a.tsv", "".join(f"{p}\t{a}\n" for p, a in [("prompt", "answer"), *rows]))) == rows


def test_a_spreadsheets_tsv_file_may_have_lines_and_tabs_in_a_cell(tmp_path):
    rows = [("Write f", "def f():\n\treturn 1"), ("Write g", "g = 2")]
    assert read(saved(tmp_path, "a.tsv", write_table([("prompt", "answer"), *rows], delimiter="\t"))) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "Total,9.5\n", "line 6: the last row, .* looks like a row of totals"),
        ("a.csv", CSV + "(3 rows)\n", "line 6: 1 values for the 2 columns .* of line 1"),
        ("a.csv", CSV.encode() + "é,1\n".encode("cp1252"), "line 2: the file is not all in one of"),
        ("a.csv", "prompt,answer\na,1\nПривет,2\n".encode("cp1251"), "line 3: .*save it as UTF-8"),  # noqa: RUF001
        ("a.csv", "prompt,answer\n你好,2\n".encode("gbk"), "line 2: .*save it as UTF-8"),
        ("a.csv", "prompt,answer\nrésumé,2\n".encode("mac-roman"), "line 2: .*save it as UTF-8"),
        ("a.csv", "prompt,answer\na,1\n".encode("utf-16-le"), "line 1: .*without a byte-order mark"),
        ("a.csv", CSV.encode("utf-16")[:-1], "a.csv"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot read .* ended before"),
        ("a.jsonl", "// mine\n" + JSONL, "line 1: not JSON Lines.* before '// mine'"),
        ("a.csv", "prompt,answer\n\"[{'role': 'user', 'content': hi}]\",1\n", "line 2: 'prompt' looks like messages"),
        ("a.ods", b"PK", "save it as CSV"),
    ],
    ids=lambda value: ascii(value)[:20] if isinstance(value, str) else "",
)
def test_a_doubtful_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(noria.BadInput, match=message):
        read(saved(tmp_path, name, content))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(["How to use this file"])
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([cell[0] if isinstance(cell, tuple) else cell for cell in row])
            for column, cell in enumerate(row, start=1):
                if isinstance(cell, tuple):
                    sheet.cell(sheet.max_row, column).number_format = cell[1]
    book.save(path)
    return path


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    typed = [(7, "000"), datetime.date(2024, 1, 2), (2.5, "0.00")]
    rows = [
        ["Quiz"],
        [],
        ["Prompt", "Answer"],
        *([prompt, cell] for (prompt, _), cell in zip(TABLE, typed, strict=True)),
    ]
    others = [["prompt", "answer"], ["a"], [42, 0.1 + 0.2], ["c", (0.125, "0%")], ["d", "007"]]
    path = workbook(tmp_path / "a.xlsx", Train=rows, test=others)
    assert read(path) == TABLE
    assert read(path, "test") == [("a", ""), ("42", "0.3"), ("c", "13%"), ("d", "007")]
    with pytest.raises(noria.BadInput, match=r"sheets \['Train', 'test'\] all have a 'prompt'"):
        read(path, "other")
    for cell, message in [("=1+1", "cell B2: its formula has no result"), ("#N/A", "cell B2: it holds the error #N/A")]:
        with pytest.raises(noria.BadInput, match=message):
            read(workbook(path, only=[["prompt", "answer"], ["a", cell]]))


def test_a_chat_that_was_exported_to_csv_is_a_chat(tmp_path):
    chat = [{"role": "system", "content": 'Say "it\'s"'}, {"role": "user", "content": "a}\n {b"}]
    datasets.Dataset.from_list([{"prompt": chat, "answer": "1"}]).to_csv(tmp_path / "datasets.csv")
    rows = [("prompt", "answer"), (json.dumps(chat), "1"), (repr(chat), "1")]
    assert read(tmp_path / "datasets.csv") + read(saved(tmp_path, "a.csv", write_table(rows))) == [(chat, "1")] * 3


@pytest.mark.parametrize(("suffix", "text"), [("csv", CSV), ("tsv", TSV), ("jsonl", JSONL)])
def test_a_folders_files_keep_their_values_and_its_fingerprint(tmp_path, suffix, text):
    for name in ("train-0", "train-1", "test"):
        saved(tmp_path, f"{name}.{suffix}", text)
    assert (read(tmp_path), read(tmp_path, "test")) == (TABLE * 2, TABLE)
    rows = open_dataset(str(tmp_path), "train")
    assert f"train-1.{suffix}, line" in rows[3].origin
    theirs = datasets.load_dataset(str(tmp_path), split="train", cache_dir=str(tmp_path / ".cache"))
    assert rows.fingerprint() == Dataset(theirs, "theirs").fingerprint()


def test_the_fingerprint_is_that_of_stored_runs():
    rows = [{"q": "café "}, {"q": [{"role": "user", "content": [{"type": "text", "text": "a"}], "name": None}]}]
    assert Dataset(rows, "rows", PromptForm("q", as_chat=True)).fingerprint() == "2 rows with prompts d04ff96a1ed2"


CONFIG = 'model = "org/name"\noutput_dir = "out"\nmax_steps = 2\nsystem_prompt = "Répondez"\n'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_in_each_encoding(tmp_path, encoding):
    config = load_config(saved(tmp_path, "run.toml", CONFIG.replace("\n", "\r\n").encode(encoding)))
    assert config == load_config(saved(tmp_path, "run.toml", CONFIG)) and config.system_prompt == "Répondez"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("seed\u00a0= 1", "no-break"),
        ("dataset = \u201csecret.csv\u201d", "curly quotes"),
        (r'dataset = "C:\Users\secret.csv"', "backslash"),
        (r'dataset = "data\train.csv"', "backslash"),
        ("bf16 = True", "lower case"),
        ("dataset = secret.csv", "in quotes"),
        ("learning_rate = 0,001", "decimal point"),
        ("```", "code fence"),
    ],
)
def test_a_slip_in_a_config_is_named(tmp_path, line, cause):
    with pytest.raises(noria.BadInput, match=cause) as refusal:
        load_config(saved(tmp_path, "run.toml", CONFIG + line))
    assert "secret" not in str(refusal.value)
