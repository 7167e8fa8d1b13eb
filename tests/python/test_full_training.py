"""Full fine-tuning: the native trainer and the replicas, joined by deltas."""

import contextlib
import json
import subprocess

import pytest
import torch
from backends import BACKENDS
from clients import NORIA, replica
from noria.store.buckets import open_bucket
from runs import ROWS, lower_half, read_metrics, settings
from safetensors.torch import load_file, save_file
from tiny import ARCHITECTURES, assert_same, load, logprobs, make_model
from trainers import BATCH, assert_gradients_agree, make_groups, make_trainer, publish_next, reference_loss
from waiting import wait_until

import noria

PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"), "qwen3", torch.bfloat16, max_position_embeddings=2048)


def follower_at(server, version):
    return wait_until(
        lambda: (status := server.get("/server_info")["follower"])["version"] == version and status["name"] and status
    )


def assert_equal_weights(first, second):
    torch.testing.assert_close(
        load_file(first / "model.safetensors"), load_file(second / "model.safetensors"), rtol=0, atol=0
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_equal_transformers(tmp_path, architecture, backend):
    folder = make_model(tmp_path, architecture, torch.bfloat16)
    model, trainer = load(folder), make_trainer(folder, backend=backend, use_peft=False, token_budget=100)
    groups = make_groups(model)
    reference_loss(model, groups).backward()
    trainer.compute_gradients(groups)
    assert_gradients_agree(trainer, model)


@pytest.mark.parametrize("backend", BACKENDS)
def test_masters_gather_small_updates_and_the_forward_pass_reads_them_rounded(base, tmp_path, backend):
    trainer = make_trainer(
        base, backend=backend, use_peft=False, learning_rate=1e-4, weight_decay=0.5, max_grad_norm=0.0
    )
    model = load(base)
    groups = make_groups(model)
    # The devices' fused kernels round differently.
    device = "cuda" if backend == "cuda" else "cpu"
    masters = {name: weight.detach().to(device, copy=True) for name, weight in model.named_parameters()}
    decaying, others = ([w for w in masters.values() if (w.dim() > 1) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW(
        [{"params": decaying, "weight_decay": 0.5}, {"params": others}], lr=1e-4, weight_decay=0, fused=True
    )
    for _ in range(8):
        trainer.compute_gradients(groups)
        for name, gradient in trainer.gradients().items():
            masters[name].grad = torch.from_numpy(gradient).to(device)
        trainer.update()
        optimizer.step()

    trainer.save(tmp_path)
    saved = load_file(tmp_path / "model.safetensors", device)
    torch.testing.assert_close(saved, {name: master.bfloat16() for name, master in masters.items()}, rtol=0, atol=0)
    loss = trainer.compute_gradients(groups)["loss"]
    assert loss == pytest.approx(reference_loss(load(tmp_path), groups).item(), abs=2e-6)
    assert loss < reference_loss(model, groups).item() - 1e-3


def test_a_stored_copy_of_a_tied_head_follows_the_embedding(tmp_path):
    folder = make_model(tmp_path / "model", "qwen3", torch.bfloat16)
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    trainer = make_trainer(folder, use_peft=False, learning_rate=0.01)
    trainer.compute_gradients(BATCH)
    trainer.update()
    trainer.save(tmp_path / "trained")
    saved = load_file(tmp_path / "trained/model.safetensors")
    assert saved["lm_head.weight"].equal(saved["model.embed_tokens.weight"])
    assert not saved["lm_head.weight"].equal(weights["model.embed_tokens.weight"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_update_while_64_requests_wait_for_8_slots(base, tmp_path, backend):
    trainer, bucket = make_trainer(base, use_peft=False, learning_rate=1e-3), str(tmp_path / "bucket")
    trainer.connect(open_bucket(bucket), str(base), 8)
    publish_next(trainer)
    manifest = max(tmp_path.glob("bucket/manifests/*.json"))
    held_back = manifest.rename(tmp_path / "held-back")
    with replica(base, backend, bucket=bucket, max_num_seqs=8) as server:
        follower_at(server, 0)
        server.post("/pause")
        long = 1500 if backend == "vector" else 300
        requests = [server.begin(PROMPT, n=8, max_tokens=long)]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 8)
        requests += [server.begin(PROMPT, max_tokens=5) for _ in range(64)]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 72)
        server.post("/resume")
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 0)
        held_back.rename(manifest)
        running, *waiting = (server.finish(request)["choices"][0] for request in requests)
        assert server.metric("noria:weight_pause_seconds_total") > 0

    versions = running["token_versions"]
    before = versions.count(0)
    assert 0 < before < long and versions == [0] * before + [1] * (long - before)
    assert_same(
        running["logprobs"]["token_logprobs"][:before], logprobs(load(base), PROMPT, running["token_ids"][:before])
    )
    trainer.save(tmp_path / "fresh")
    fresh = load(tmp_path / "fresh")
    for choice in waiting:
        assert choice["token_versions"] == [1] * 5
        assert_same(choice["logprobs"]["token_logprobs"], logprobs(fresh, PROMPT, choice["token_ids"]))


def test_on_policy_ratios_are_one_across_sparse_syncs(base, tmp_path):
    config = settings(
        base, tmp_path, use_peft=False, learning_rate=1e-3, max_steps=8, weight_sync_steps=2, max_staleness=0
    )
    noria.train(config, dataset=ROWS, reward_funcs=lower_half)
    steps = read_metrics(tmp_path)
    # Every other step trains on samples of the weights as they were one update earlier.
    assert [record["kl"] < 1e-9 for record in steps] == [True, False] * 4
    assert [record.get("sync/changed_weights", 0) > 0 for record in steps] == [False, True] * 4


def test_after_200_versions_every_replica_has_the_trainers_weights(base, tmp_path):
    output, bucket = tmp_path / "run", tmp_path / "bucket"
    config = settings(
        base, output, bucket=str(bucket), use_peft=False, learning_rate=3e-4, max_steps=200, max_staleness=1, replicas=2
    )
    with contextlib.ExitStack() as stack:
        early = stack.enter_context(replica(base, bucket=str(bucket)))
        trained = noria.train(config, dataset=ROWS[:60], eval_dataset=ROWS[60:], reward_funcs=lower_half)
        late = stack.enter_context(replica(base, bucket=str(bucket)))
        manifest = json.loads(max(bucket.glob("manifests/*.json")).read_text())
        for server in (early, late):
            assert follower_at(server, 200)["weights_hash"] == manifest["weights_hash"]
            choice = server.choice(PROMPT)
            assert_same(choice["logprobs"]["token_logprobs"], logprobs(load(trained), PROMPT, choice["token_ids"]))

    first, last = (record["eval/reward"] for record in read_metrics(output, "eval/reward"))
    assert last > first + 0.25
    assert len(list(bucket.glob("manifests/*.json"))) < 200
    subprocess.run([*NORIA, "verify", bucket], check=True)
    subprocess.run([*NORIA, "pull", bucket, "-o", tmp_path / "pulled"], check=True)
    assert_equal_weights(tmp_path / "pulled", trained)
