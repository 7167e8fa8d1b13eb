"""Which engine `noria serve` and a run's fleet take, and the kinds of folder that they serve."""

import contextlib
import json
import shutil
import signal
from unittest import mock

import pytest
import torch
from clients import Client, server_process
from commands import fail, succeed
from families import load_family, make_family
from noria.config.file import make_config
from noria.fleet.checks import complaints
from noria.fleet.fleet import Fleet
from noria.store.buckets import open_bucket
from noria.store.hub import open_model
from safetensors.torch import load_file
from tiny import assert_same, load, logprobs, make_adapter
from waiting import wait_until

from noria import _core

PROMPT = list(range(10, 30))


def serving(check, *arguments):
    """The command in this process, with `check` in place of its wait for a signal."""
    with mock.patch("noria.commands.serve.announce_and_wait", side_effect=lambda url: check(Client(url))) as wait:
        succeed("serve", *arguments, "--port=0", "--device=cpu", f"--threads={torch.get_num_threads()}")
    wait.assert_called_once()


def answers_as(model, engine, /, **fields):
    def check(server):
        assert server.get("/server_info")["engine"] == engine
        choice = server.choice(PROMPT, max_tokens=4, **fields)
        assert_same(choice["logprobs"]["token_logprobs"], logprobs(model, PROMPT, choice["token_ids"]))

    return check


def test_the_command_takes_transformers_for_a_family_that_needs_it(tmp_path, capfd):
    folder = make_family(tmp_path, "gemma2")
    assert "builtin engine cannot serve" in fail(2, "serve", folder, "--engine=builtin", "--port=0")
    with server_process("serve", folder) as server:
        answers_as(load_family(folder), "transformers")(server)
        assert server.choice("ab", max_tokens=2)["prompt_token_ids"] == [2]
        with contextlib.closing(server.begin("ab", n=8, max_tokens=500, stream=True)):
            wait_until(lambda: server.metric("vllm:num_requests_running") > 0)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(120) == 0
    assert "using the transformers engine (the builtin one cannot: " in capfd.readouterr().err


@pytest.mark.parametrize(("options", "engine"), [({}, "builtin"), ({"use_dora": True}, "transformers")])
def test_an_adapter_is_served_on_its_base(tiny, tmp_path, options, engine):
    adapter = make_adapter(tiny, tmp_path / "adapter", **options)
    serving(answers_as(load(tiny, adapter), engine, model=str(adapter)), adapter)

    def follows(server):
        assert server.post("/v1/completions", {"prompt": PROMPT, "model": str(adapter)})[0] == 404
        answers_as(load(tiny), engine)(server)
        answers_as(load(tiny, adapter), engine, model=wait_until(lambda: server.versions().get(1)))(server)

    _core.publish_adapter(open_bucket(str(tmp_path / "bucket")), 1, adapter)
    serving(follows, adapter, f"--bucket={tmp_path / 'bucket'}", "--max-lora-rank=1")


def test_what_the_builtin_engine_lacks_decides_too(tiny, tmp_path):
    dora = make_adapter(tiny, tmp_path / "dora", use_dora=True)
    for arguments, cause in [
        ([dora], "use_dora"),
        ([tiny, "--load-in-4bit"], "load_in_4bit"),
        ([tiny, "--lora-target-module=embed_tokens"], "embed_tokens"),
    ]:
        assert cause in fail(2, "serve", *arguments, "--engine=builtin", "--port=0")
    serving(answers_as(load(tiny), "transformers"), tiny, "--lora-target-module=embed_tokens")


@pytest.mark.parametrize("engine", ["builtin", "transformers"])
def test_a_folder_with_only_pickled_weights(tiny, tmp_path, engine, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(tiny / "model.safetensors"), folder / "pytorch_model.bin")
    serving(answers_as(load(tiny), engine), folder, f"--engine={engine}")


REPOSITORY = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    def encode(self, text, **options):
        return [*super().encode(text, **options), 77]
"""


def test_a_repositorys_code_runs_only_when_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, marker = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(REPOSITORY.format(marker=str(marker)))

    def change(name, **values):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))

    def chats(server):
        server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "ab"}], "max_tokens": 1})
        assert server.choice("ab")["prompt_token_ids"] == [2]

    change("tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.OwnTokenizer"]})
    serving(chats, folder)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    change("config.json", model_type="own", auto_map=classes, architectures=["OwnModel"])
    assert "trust_remote_code" in fail(2, "serve", folder, "--port=0")
    assert not marker.exists()
    with server_process("serve", folder, "--trust-remote-code") as server:
        answers_as(load(tiny), "transformers")(server)
        assert server.choice("ab")["prompt_token_ids"] == [2, 77]


def test_a_fleet_serves_the_plain_base_of_an_adapter_whose_options_are_its_own(tiny, tmp_path):
    adapter = make_adapter(tiny, tmp_path / "adapter", rank_pattern={"q_proj": 9})
    run = {"model": str(adapter), "output_dir": str(tmp_path / "out"), "max_steps": 1, "lora_r": 2, "device": "cpu"}
    config = make_config(run)
    _core.publish_adapter(open_bucket(config.bucket_url), 1, adapter)
    with Fleet(config, open_model(str(adapter))) as fleet:
        assert "replicas run the transformers engine" in fleet.notes[0] and "rank_pattern" in fleet.notes[0]
        router = Client(fleet.url, fleet.key)
        for name, model in [
            (str(adapter), load(tiny)),
            (wait_until(lambda: router.versions().get(1)), load(tiny, adapter)),
        ]:
            choice = router.choice(PROMPT, model=name)
            assert_same(choice["logprobs"]["token_logprobs"], logprobs(model, PROMPT, choice["token_ids"]))


def test_vllm_is_not_used_where_it_would_quantize_more_than_the_trainer(tmp_path):
    folder = make_family(tmp_path / "model", "mixtral")
    assert "experts too" in fail(2, "serve", folder, "--engine=vllm", "--load-in-4bit", "--port=0")
    run = {"model": str(folder), "output_dir": str(tmp_path / "out"), "max_steps": 1, "load_in_4bit": True}
    run["max_completion_length"] = 4
    config, files = make_config(run | {"replica_engine": "vllm", "device": "cpu"}), open_model(str(folder))
    with pytest.raises(_core.BadInput, match="experts too"), Fleet(config, files):
        pass

    def is_accepted_only_as_itself(server):
        models, info = server.get("/v1/models")["data"], server.get("/server_info?config_format=json")
        assert complaints(config, files, models, info) == []
        del info["engine"], info["vllm_config"]["model_config"]["return_sampling_mask"]
        assert "experts too" in complaints(config, files, models, info)[0]

    with mock.patch("noria.commands.serve._prefers_vllm", return_value=True):
        serving(is_accepted_only_as_itself, folder, "--engine=auto", "--load-in-4bit", f"--bucket={tmp_path / 'b'}")
