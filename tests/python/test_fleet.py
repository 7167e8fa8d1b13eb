"""A run's fleet: replicas given by URL, their start-up checks, and local servers that die."""

import contextlib
import shutil
import socket
from unittest import mock

import psutil
import pytest
from clients import Client, replica
from noria.config.file import make_config
from noria.fleet.calls import Reply
from noria.fleet.checks import complaints
from noria.fleet.fleet import Fleet
from noria.fleet.process import RestartBudget
from noria.store.hub import ModelFiles, open_model
from runs import ROWS, lower_half, read_metrics, settings
from tiny import load
from trainers import make_trainer
from waiting import wait_until

import noria


@contextlib.contextmanager
def reserved_port():
    """Refuses connections, and a server that allows reuse can still take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def remote(tiny, **options):
    return replica(tiny, served_model_name=str(tiny), **options)


def train(tiny, folder, urls, **changes):
    return noria.train(settings(tiny, folder, replicas=urls, **changes), dataset=ROWS, reward_funcs=lower_half)


def test_a_run_starts_with_one_replica_and_only_a_sound_latecomer_joins(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NORIA_API_KEY", "meant-for-other-servers")
    monkeypatch.setenv("NORIA_UPSTREAM_TOKEN", "open-sesame")
    options = {"bucket": str(tmp_path / "bucket"), "api_key": "open-sesame"}
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(remote(tiny, **options))
        good, bad = stack.enter_context(reserved_port()), stack.enter_context(reserved_port())
        late = []

        def reward(**keywords):
            if not late:
                late.append(stack.enter_context(remote(tiny, port=good, **options)))
                late.append(stack.enter_context(remote(tiny, port=bad, max_loras=2, **options)))
            if late[0].metric("vllm:generation_tokens_total") > 0 and "use --max-loras 6" in caplog.text:
                raise EOFError("both have been seen")
            return lower_half(**keywords)

        urls = [first.url + "/v1/", f"http://127.0.0.1:{good}", f"http://127.0.0.1:{bad}"]
        with pytest.raises(noria.Error, match="both have been seen"):
            noria.train(settings(tiny, tmp_path, replicas=urls, max_steps=5000), dataset=ROWS, reward_funcs=reward)
        assert late[1].metric("vllm:generation_tokens_total") == 0


def test_a_replica_that_restarts_gets_no_request_until_it_has_passed_again(tiny, tmp_path, caplog):
    def routed():
        return [upstream["url"] for upstream in Client(fleet.url, fleet.key).get("/proxy/upstreams")["upstreams"]]

    with reserved_port() as port, contextlib.ExitStack() as stack:
        with remote(tiny, port=port) as first:
            fleet = stack.enter_context(
                Fleet(make_config(settings(tiny, tmp_path, replicas=[first.url])), open_model(str(tiny)))
            )
            assert routed() == [first.url]
        wait_until(lambda: "going on without a replica" in caplog.text)
        assert not routed() and fleet.failure() is None
        for options, advice in [({"max_loras": 2}, "--max-loras 6"), ({"max_model_len": 100}, "--max-model-len 512")]:
            with remote(tiny, port=port, **options):
                wait_until(lambda advice=advice: advice in (fleet.failure() or ""))
                assert Client(fleet.url, fleet.key).post("/v1/completions", {"prompt": [5]})[0] == 503
        with remote(tiny, port=port):
            wait_until(lambda: Client(fleet.url, fleet.key).post("/v1/completions", {"prompt": [5]})[0] == 200)


def test_a_replica_that_was_cut_off_loses_the_adapters_that_it_kept_meanwhile(tiny, tmp_path):
    name, config = "v1-0123456789ab", make_config(settings(tiny, tmp_path))
    adapter = tmp_path / "bucket/objects" / name / "adapter"
    make_trainer(tiny).save(adapter)

    def is_routed():
        return bool(Client(fleet.url, fleet.key).get("/proxy/upstreams")["upstreams"])

    with (
        remote(tiny) as server,
        Fleet(config.model_copy(update={"replicas": [server.url]}), open_model(str(tiny))) as fleet,
    ):
        with mock.patch("noria.fleet.remote._expect_health", side_effect=noria.Error("cut off")):
            wait_until(lambda: not is_routed())
            assert server.load(name, adapter)[0] == 200
        wait_until(is_routed)
        assert len(server.get("/v1/models")["data"]) == 1


@pytest.mark.parametrize("started_here", [False, True])
def test_prompts_that_fit_the_model_but_not_the_replicas_are_skipped(tiny, tmp_path, capsys, started_here):
    rows, long = ROWS[:7], {"prompt": "long " * 60, "letter": "x"}
    with contextlib.nullcontext() if started_here else remote(tiny, max_model_len=256) as server:
        fleet = {"kv_cache_gib": 9.2e-5} if started_here else {"replicas": [server.url]}
        config = settings(tiny, tmp_path / "run", **fleet)
        noria.train(config, dataset=[long, *rows], eval_dataset=[*rows, long], reward_funcs=lower_half)
        output = capsys.readouterr().out
        assert "1 of the first 8 training prompts" in output and "1 of the 8 held-out prompts" in output
        assert "the replicas' context of 256" in output
        assert len(read_metrics(tmp_path / "run")) == 4
        assert [record["eval/prompts"] for record in read_metrics(tmp_path / "run", "eval/prompts")] == [7, 7]
        if not started_here:
            with pytest.raises(noria.BadInput, match=r"none of the first 1 training prompts fits.*--max-model-len"):
                noria.train(settings(tiny, tmp_path / "none", **fleet), dataset=[long], reward_funcs=lower_half)


def test_a_run_with_top_p_needs_the_route_that_returns_candidates(tiny, tmp_path):
    with remote(tiny) as server:
        switched_off = mock.patch("noria.fleet.remote.Endpoint.post", return_value=Reply(server.url, 403, ""))
        with switched_off, pytest.raises(noria.BadInput, match="add --enable-scale-out"):
            train(tiny, tmp_path / "refused", [server.url], top_p=0.9)
        train(tiny, tmp_path / "run", [server.url], top_p=0.9, max_steps=2, max_staleness=0)
    assert [record["ratio"] for record in read_metrics(tmp_path / "run")] == pytest.approx([1, 1], abs=1e-5)


def test_replicas_that_follow_no_bucket_are_given_each_adapter_by_path(tiny, tmp_path):
    with remote(tiny) as one, remote(tiny) as two:
        held = []

        def reward(**keywords):
            held.append(len(one.get("/v1/models")["data"]) - 1)
            return lower_half(**keywords)

        config = settings(tiny, tmp_path, replicas=[one.url, two.url], max_steps=8, max_staleness=0, temperature=0.7)
        noria.train(config, dataset=ROWS, reward_funcs=reward)
        assert [record["ratio"] for record in read_metrics(tmp_path)] == pytest.approx([1] * 8, abs=1e-5)
        assert 1 <= max(held) <= 3
        for server in (one, two):
            assert server.metric("vllm:generation_tokens_total") > 0
            wait_until(lambda server=server: len(server.get("/v1/models")["data"]) == 1)


def test_a_replica_of_another_run_or_without_the_key_is_refused_before_any_rollout(tiny, tmp_path):
    with noria.Publisher(tmp_path / "other", base=tiny) as publisher:
        publisher.publish(load(tiny).named_parameters())
        publisher.publish({})
    with remote(tiny, bucket=str(tmp_path / "other")) as foreign, remote(tiny, api_key="key") as locked:
        wait_until(lambda: 1 in foreign.versions())
        with pytest.raises(noria.BadInput, match=f"another run: restart it with --bucket {tmp_path}/a/bucket"):
            train(tiny, tmp_path / "a", [foreign.url])
        with pytest.raises(noria.BadInput, match="401: set NORIA_UPSTREAM_TOKEN"):
            train(tiny, tmp_path / "b", [locked.url])
        assert foreign.metric("vllm:generation_tokens_total") == 0


def test_a_replica_at_version_0_passes_only_if_it_follows_this_runs_bucket(tiny, tmp_path):
    with noria.Publisher(tmp_path / "a/bucket", base=tiny) as publisher:
        publisher.publish(load(tiny).named_parameters())
    with remote(tiny, bucket=str(tmp_path / "a/bucket")) as server:
        wait_until(lambda: server.get("/server_info")["follower"]["name"])
        with pytest.raises(noria.Error, match=f"bucket lacks: .* restart it with --bucket {tmp_path}/b/bucket"):
            train(tiny, tmp_path / "b", [server.url], server_timeout=5)
        assert server.metric("vllm:generation_tokens_total") == 0
        # As when a run that took no step is discarded.
        shutil.rmtree(tmp_path / "a")
        train(tiny, tmp_path / "a", [server.url], max_steps=2)


def test_urls_that_are_wrong_or_never_answer(tiny, tmp_path):
    with reserved_port() as port, pytest.raises(noria.Error, match=f"no replica was ready.*127.0.0.1:{port}"):
        train(tiny, tmp_path / "a", [f"http://127.0.0.1:{port}"], server_timeout=1.0)
    for url in ["127.0.0.1:1", "http://127.0.0.1:port", "http://me:hunter2@127.0.0.1:1"]:
        with pytest.raises(noria.BadInput, match="replicas") as refusal:
            train(tiny, tmp_path / "b", [url])
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("server", "run", "advice"),
    [
        ({}, {}, None),
        ({"logprobs_mode": "raw_logprobs"}, {}, None),
        ({"logprobs_mode": "raw_logprobs"}, {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        ({"logprobs_mode": "processed_logits"}, {}, "--logprobs-mode processed_logprobs"),
        ({}, {"min_p": 0.1}, "add --return-sampling-mask --enable-scale-out"),
        ({"masks": True}, {"top_p": 0.9}, None),
        ({"masks": True}, {}, "without --return-sampling-mask"),
        ({}, {"lora_r": 24}, "--max-lora-rank 32"),
        ({}, {"max_staleness": 5}, "--max-loras 7"),
        ({"lora": None}, {"lora_r": 8}, "--enable-lora --max-lora-rank 8 --max-loras 6"),
        ({"engines": 2}, {}, "--data-parallel-size 1"),
        ({}, {"model": "org/other"}, "--served-model-name org/other"),
        ({}, {"max_completion_length": 512}, "--max-model-len"),
        ({"max_new_tokens": 3}, {}, "--override-generation-config"),
        ({"max_new_tokens": 4}, {}, None),
        ({"quantization": "fp8"}, {}, "without --quantization"),
        ({"quantization": "bitsandbytes"}, {}, "without --load-in-4bit"),
        ({"quantization": "bitsandbytes"}, {"load_in_4bit": True}, None),
        ({"quantization": "fp8"}, {"load_in_4bit": True}, "noria serve --load-in-4bit"),
        ({}, {"load_in_4bit": True, "allow_quantized_replicas": True}, "noria serve --load-in-4bit"),
        ({"base": "org/model"}, {"model": "org/adapter"}, None),
        ({"cache_dtype": "fp8_e4m3"}, {}, "--kv-cache-dtype auto"),
        ({"cache_dtype": "bfloat16"}, {}, None),
        ({"quantization": "fp8", "cache_dtype": "fp8"}, {"allow_quantized_replicas": True}, None),
        ({"runtime_lora": False}, {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({}, {"use_peft": False}, "noria serve --bucket /run/bucket"),
        ({}, {"bucket": "s3://bucket/run"}, "noria serve --bucket s3://bucket/run"),
        ({}, {"keep_versions": 3}, "keep_versions = 6"),
        ({"adapters": "/run/bucket"}, {}, None),
        ({"adapters": "/earlier/bucket"}, {}, "an adapter of another run"),
    ],
)
def test_each_wrong_setting_of_a_stock_server_names_its_cure(tiny, server, run, advice):
    models = [{"id": "org/model", "parent": None}]
    if bucket := server.get("adapters"):
        name = "v3-0123456789ab"
        models.append({"id": name, "parent": "org/model", "root": f"{bucket}/objects/{name}/adapter"})
    mode = server.get("logprobs_mode", "processed_logprobs")
    info = {
        "vllm_config": {
            "model_config": {
                "model": "/cache/model",
                "max_model_len": 512,
                "logprobs_mode": mode,
                "return_sampling_mask": server.get("masks", False),
                "quantization": server.get("quantization"),
                "override_generation_config": {"max_new_tokens": server.get("max_new_tokens")},
            },
            "cache_config": {"cache_dtype": server.get("cache_dtype", "auto")},
            "lora_config": server.get("lora", {"max_lora_rank": 16, "max_loras": 6}),
            "parallel_config": {"data_parallel_size": server.get("engines", 1)},
        },
        "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": server.get("runtime_lora", True)},
    }
    config = make_config(settings("org/model", "/run") | {"lora_r": 16} | run)
    found = complaints(config, ModelFiles(server.get("base", config.model), tiny), models, info)
    assert [advice in complaint for complaint in found] == ([True] if advice else []), found


def child(command):
    return next((process for process in psutil.Process().children() if command in process.cmdline()), None)


def test_dead_servers_return_on_their_ports_until_they_cannot_start(tiny, tmp_path, new_children, caplog):
    model = shutil.copytree(tiny, tmp_path / "model")

    def is_whole():
        assert fleet.failure() is None
        with contextlib.suppress(OSError):
            states = [replica["state"] for replica in Client(fleet.url, fleet.key).get("/proxy/upstreams")["upstreams"]]
            listening = not any(replica.absence for replica in fleet._replicas)
            return (
                listening
                and states == ["up", "up"]
                and Client(fleet.url, fleet.key).post("/v1/completions", {"prompt": [5]})[0] == 200
            )

    with Fleet(make_config(settings(model, tmp_path / "out", replicas=2)), open_model(str(model))) as fleet:
        replicas = [each["url"] for each in Client(fleet.url, fleet.key).get("/proxy/upstreams")["upstreams"]]
        for url in (fleet.url, *replicas):
            assert Client(url).post("/v1/completions", {"prompt": [5]})[0] == 401
        assert Client(fleet.url).post("/proxy/upstreams", {"url": replicas[0]})[0] == 401
        assert not any(fleet.key in " ".join(each.cmdline()) for each in new_children())
        assert not any(fleet.key in log.read_text() for log in tmp_path.glob("out/logs/*"))
        for command in ("serve", "route"):
            victim = child(command)
            victim.kill()
            wait_until(lambda victim=victim: fleet.failure() or not victim.is_running())
            wait_until(is_whole, 180)
        shutil.rmtree(model)
        child("serve").kill()
        wait_until(lambda: fleet.failure() or "started again it" in caplog.text, 300)
        assert fleet.failure() is None
        child("serve").kill()
        failure = wait_until(fleet.failure, 300)
        assert failure.startswith("every replica has died: replica-0 was killed by SIGKILL")
        assert f"the model folder {model} does not exist" in failure
    assert not new_children()


def test_restarts_end_for_a_server_that_keeps_dying_but_not_for_one_that_dies_now_and_then():
    rare, frequent, stillborn = RestartBudget(), RestartBudget(), RestartBudget()
    assert {rare.delay_after_death(60 * i, had_started=True) for i in range(1000)} == {0}
    assert [frequent.delay_after_death(i, had_started=True) for i in range(21)] == [0] * 20 + [None]
    assert [stillborn.delay_after_death(i, had_started=i == 0) for i in range(4)] == [0, 1, 2, None]
