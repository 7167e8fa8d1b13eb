"""Bad input gets one clear message before anything starts, and files as people save them read like clean ones."""

import importlib.metadata
import json
import runpy
import shutil
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import datasets
import pytest
import typer
from clients import NORIA
from commands import fail, succeed
from noria.config.file import load_config, make_config
from noria.config.settings import Config
from noria.engine_check import check_engine
from noria.task.data import open_dataset
from noria.task.inputs import open_inputs
from noria.task.prompts import PromptOrder
from noria.task.task import Given, import_code
from noria.task.text import Text
from runs import settings
from tiny import QUICKSTART_MODEL

import noria
from noria import cli

ROOT = Path(__file__).parents[2]
ROWS = [{"prompt": "café", "answer": "007"}, {"prompt": [{"role": "user", "content": "hi"}], "extra": 1}]


@pytest.fixture
def run_file(tiny, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS))
    (tmp_path / "rewards.py").write_text(
        "def one(completions, **_): return [1] * len(completions)\ndef picky(solution): ...\n"
    )
    settings = f'model = "{tiny}"\ndataset = "rows.jsonl"\nreward_funcs = ["rewards.py:one"]\noutput_dir = "out"\n'
    (tmp_path / "run.toml").write_text(settings + "max_steps = 2\nmax_completion_length = 4\n")
    return tmp_path / "run.toml"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learning_rat=1e-4", "unknown key 'learning_rat' .did you mean 'learning_rate'"),
        ("max_steps=many", "max_steps = 'many'"),
        ("max_steps=true", "max_steps = True"),
        ("max_steps", "KEY=VALUE"),
        ("learning_rate=nan", "learning_rate"),
        ("top_p=0", "top_p = 0"),
        ("top_k=1025", "top_k = 1025.* 1024"),
        ("repetition_penalty=1.1", "repetition_penalty = 1.1 .* biases every importance ratio"),
        ("per_device_train_batch_size=12", "multiple of num_generations"),
        ("queue_maxsize=4", "queue_maxsize"),
        ("model=./absent", "model folder .*absent does not exist"),
        ("model=not a name", "'not a name' is not a folder"),
        ("dataset=absent.jsonl", "absent.jsonl does not exist"),
        ("max_completion_length=510", r"rows.jsonl, line \d: the prompt's \d tokens .* context of 512"),
        ("reward_funcs=rewards.py", "FILE.py:FUNCTION"),
        ("reward_funcs=rewards.py:two", "does not define 'two'"),
        ("reward_funcs=rewards.py:picky", "picky cannot be called: .*solution.* answer, extra"),
        ("reward_funcs=[]", "reward_funcs is required"),
    ],
)
def test_bad_settings(run_file, monkeypatch, override, message):
    monkeypatch.chdir(run_file.parent)
    with pytest.raises(noria.BadInput, match=message):
        open_inputs(load_config(run_file, [override]))
    assert not (run_file.parent / "out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b'{"prompt": "a"}\n\n{"prompt": "b"', "line 3: not JSON Lines"),
        (b'{"question": "a"}', "line 1: there is no 'prompt' among the columns .'question'."),
        (b'{"prompt": "a"}\n{"prompt": 5}', "line 2: 'prompt' must be text"),
        (b'{"prompt": [{"text": "a"}]}', "'role' and a 'content'"),
        (b'["a"]', "must be an object"),
        (b'{"prompt": "\x81"}', "line 1: .*save it as UTF-8"),
        (b"[" * 10**6, "line 1: not JSON Lines"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_data(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(noria.BadInput, match=message):
        open_dataset(str(tmp_path / "rows.jsonl"), "train")


def test_files_saved_on_windows_read_the_same(run_file):
    def read():
        config = load_config(run_file)
        rows = open_dataset(config.dataset, "train")
        return config, [(rows[i].prompt, rows[i].columns) for i in range(len(rows))]

    clean = read()
    assert clean[1][0] == ("café", {"answer": "007", "extra": None})
    for path in (run_file, run_file.parent / "rows.jsonl"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read() == clean


def test_a_datasets_folder_and_epochs(tmp_path):
    datasets.Dataset.from_dict({"prompt": list("abcdefgh")}).to_parquet(tmp_path / "train.parquet")
    order = PromptOrder(open_dataset(str(tmp_path), "train"), seed=1)
    first, second = ([order[8 * epoch + place].prompt for place in range(8)] for epoch in range(2))
    assert sorted(first) == sorted(second) == list("abcdefgh") != first != second


def test_the_command_reports_in_one_line(run_file, tiny, tmp_path):
    message = fail(2, "train", run_file, "--set", "sede=1")
    assert message == f"noria: error: {run_file}: unknown key 'sede' (did you mean 'seed'?)\n"
    fail(2, "train", tmp_path / "absent.toml")

    weights = shutil.copytree(tiny, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    # In a real process, where whatever the libraries print would show too.
    done = subprocess.run(
        [*NORIA, "train", run_file, "--set", f"model={weights.parent}"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert done.stderr.startswith("noria: error: ") and str(weights) in done.stderr
    assert not (tmp_path / "out").exists()

    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        for command in (["serve", tiny], ["route", "--upstream", f"http://127.0.0.1:{port}"]):
            assert f"127.0.0.1:{port}" in fail(2, *command, "--port", port)


def test_an_earlier_run_is_never_overwritten(run_file):
    (run_file.parent / "out").mkdir()
    (run_file.parent / "out/metrics.jsonl").write_text("{}\n")
    with pytest.raises(noria.BadInput, match="already holds a run"):
        noria.train(run_file)


@pytest.mark.parametrize(
    "path",
    sorted(path for path in ROOT.glob("examples/*/*.toml") if path.name != "pyproject.toml"),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_shipped_configs_open_and_hold_their_test_prompts_out(path, tmp_path):
    if path.parent.name == "banking77":
        # Its data is for the user to fetch.
        path = shutil.copytree(path.parent, tmp_path / "example") / path.name
        for split in ("train", "test"):
            (tmp_path / f"{split}.csv").write_text(
                f'text,category\n"My {split} card, please?",card_arrival\nHi,other\n'
            )
        subprocess.run([sys.executable, path.with_name("make_data.py"), tmp_path], check=True)
    if path.name == "warm_start.toml":
        path = shutil.copytree(path.parent, tmp_path / "example") / path.name
        subprocess.run([sys.executable, path.with_name("make_games.py")], check=True)
    config = load_config(path, [f"output_dir={tmp_path}"])
    if config.environment_python:
        pytest.skip("`make verifiers-test` trains it")
    if config.model != QUICKSTART_MODEL:
        # Its model and data are too large to fetch.
        assert import_code(config, Given())[0]
        return
    inputs = open_inputs(config)
    held_out = {str(example.prompt or example.columns) for example, _ in inputs.held_out}
    training = inputs.prompts.dataset
    if config.objective == "sft":
        # Its held-out words are those of the run that follows.
        known, unseen = (path.with_name(f"{split}.csv").read_text().split()[1:] for split in ("train", "test"))
        assert len(training) == 3200 and set(known).isdisjoint(unseen)
        return
    assert held_out and held_out.isdisjoint(
        str(training[i].prompt or training[i].columns) for i in range(len(training))
    )


def test_the_config_reference_is_up_to_date():
    page = runpy.run_path(ROOT / "scripts/config_reference.py")["render"]()
    assert (ROOT / "docs/config.md").read_text() == page, "run `make format`"
    assert [key for key in Config.model_fields if f"| `{key}` |" not in page] == []


def test_a_stored_run_of_format_1_still_resolves():
    stored = json.loads((ROOT / "tests/fixtures/run-v1/run.json").read_text())
    resolved = make_config(stored["config"]).model_dump(mode="json")
    assert {key: resolved[key] for key in stored["config"]} == stored["config"]


def test_another_torch_is_named_with_the_way_out(monkeypatch):
    check_engine()
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.4.1+cpu")
    with pytest.raises(noria.BadInput, match=r"built for torch 2\.\d+, and this is torch 2.4.1\+cpu.*no-build-isol"):
        check_engine()


def test_every_command_has_an_example_and_there_is_a_version():
    assert succeed("--version") == f"noria {importlib.metadata.version('noria')}\n"
    for name in typer.main.get_command(cli.app).commands:
        assert "noria " + name in succeed(name, "--help").partition("Example")[2], name


def test_a_large_dataset_is_neither_held_in_memory_nor_tokenized_up_front(tiny, tmp_path, monkeypatch):
    encoded, encode = [], Text.encode
    monkeypatch.setattr(Text, "encode", lambda text, example: encoded.append(None) or encode(text, example))

    def peak_bytes(rows):
        (tmp_path / "rows.csv").write_text("prompt,answer\n" + f"{'a long question ' * 10},007\n" * rows)
        config = settings(tiny, tmp_path / "out", dataset=str(tmp_path / "rows.csv"), reward_funcs=["exact_match"])
        encoded.clear()
        tracemalloc.start()
        try:
            open_inputs(make_config(config))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(1)
    assert peak_bytes(51_000) - peak_bytes(1000) < 50 * 50_000
    peak_bytes(5000)
    assert len(encoded) == 256
