"""The fused kernels in whole passes, against transformers and PEFT: under the emulator, and on any GPU."""

import pytest
import torch
from backends import CUDA, choose_backend
from clients import replica
from flash_stand_in import flash_stand_in
from noria.store.buckets import open_bucket
from safetensors.torch import load_file, save_file
from tiny import ARCHITECTURES, VOCABULARY, assert_same, load, logprobs, make_adapter, make_model
from trainers import BATCH, assert_bf16_gradients_are_near, make_trainer, publish_next
from waiting import wait_until

from noria import _core, engine

PROMPT = list(range(10, 50))
pytestmark = pytest.mark.parametrize("backend", ["emulated", CUDA])


@pytest.fixture(scope="module", autouse=True)
def flash_on_cpu():
    with flash_stand_in():
        yield


def fusable(folder, architecture="qwen3", dtype=torch.bfloat16, head_dim=32, **changes):
    return make_model(folder / "model", architecture, dtype, head_dim=head_dim, intermediate_size=104, **changes)


def kernels_of(folder, backend):
    options = _core.ModelOptions()
    choose_backend(options, backend, bf16=None)
    return engine.Model(folder, options).kernels


@pytest.mark.parametrize(("head_dim", "heads", "kv_heads"), [(32, 4, 4), (64, 3, 1), (96, 2, 1), (128, 12, 1)])
def test_every_kernel_agrees_with_its_twin(tmp_path, backend, head_dim, heads, kv_heads):
    folder = fusable(tmp_path, head_dim=head_dim, num_attention_heads=heads, num_key_value_heads=kv_heads)
    assert list(kernels_of(folder, backend).values()) == [""] * 9


def test_odd_widths_leave_only_the_kernels_on_logits(tiny, backend):
    assert [name for name, objection in kernels_of(tiny, backend).items() if not objection] == ["draw", "softmax"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("use_peft", [True, False])
def test_gradients_are_as_near_to_fp32_as_transformers_own(tmp_path, backend, architecture, use_peft):
    folder = fusable(tmp_path, architecture)
    adapter = make_adapter(folder, tmp_path / "adapter") if use_peft else None
    assert_bf16_gradients_are_near(folder, adapter, backend, token_budget=150)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "lora", [{"r": 19, "target_modules": ["k_proj", "down_proj"]}, {"r": 1, "target_modules": ["lm_head", "up_proj"]}]
)
def test_any_rank_on_any_layers_with_checkpointing(tmp_path, backend, lora):
    folder = fusable(tmp_path)
    adapter = make_adapter(folder, tmp_path / "adapter", **lora)
    assert_bf16_gradients_are_near(folder, adapter, backend, gradient_checkpointing=True)


def test_candidates_that_are_the_whole_vocabulary_change_no_gradient(tmp_path, backend):
    trainer = make_trainer(fusable(tmp_path), backend=backend, bf16=True, use_peft=False, epsilon=1.0, epsilon_high=100)

    def gradient(groups):
        trainer.compute_gradients(groups)
        return torch.cat([torch.as_tensor(values).flatten() for values in trainer.gradients().values()])

    prompt, samples = BATCH[0]
    with_sets = [(*sample, [], [list(range(VOCABULARY))] * len(sample[0])) for sample in samples]
    assert_same(gradient([(prompt, with_sets)]), gradient(BATCH), 0.01)


def test_the_forward_pass_reads_each_update_of_an_adapter(tmp_path, backend):
    folder = fusable(tmp_path)
    trainer = make_trainer(folder, backend=backend, bf16=True, learning_rate=0.02)
    before = trainer.compute_gradients(BATCH)["ratio"]
    trainer.update()
    trainer.save(tmp_path / "adapter")
    fresh = make_trainer(folder, tmp_path / "adapter", backend, bf16=True)
    assert trainer.compute_gradients(BATCH)["ratio"] == fresh.compute_gradients(BATCH)["ratio"] != before


def test_a_crowded_batch_of_several_adapters_equals_peft(tmp_path, backend, capfd):
    folder = fusable(tmp_path)
    adapters = {
        "a": make_adapter(folder, tmp_path / "a"),
        "b": make_adapter(folder, tmp_path / "b", 2, r=9, target_modules=["k_proj"]),
    }
    models = {name: load(folder, path) for name, path in adapters.items()} | {"base": load(folder)}
    # Room for 20 blocks, and steps shorter than a prompt.
    with replica(folder, backend, bf16=True, kv_cache_gib=20 * 4096 / 2**30, max_num_batched_tokens=24) as server:
        for name, path in adapters.items():
            server.load(name, path)
        server.post("/pause")
        requests = [
            (name, server.begin(PROMPT[:n], model=name, n=2, max_tokens=18, temperature=0.8, seed=n))
            for n in (1, 40)
            for name in models
        ]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 12)
        server.post("/resume")
        for name, connection in requests:
            for choice in server.finish(connection)["choices"]:
                expected = logprobs(models[name], choice["prompt_token_ids"], choice["token_ids"], 0.8)
                assert_same(choice["logprobs"]["token_logprobs"], expected, 0.03)
        assert server.metric("vllm:num_preemptions_total") > 0
    assert "without a graph" not in "".join(capfd.readouterr())


def test_an_adapter_that_has_diverged_leaves_the_others_in_its_batch_alone(tmp_path, backend):
    folder = fusable(tmp_path)
    sound, diverged = (make_adapter(folder, tmp_path / name) for name in ("sound", "diverged"))
    file = diverged / "adapter_model.safetensors"
    save_file({k: v * 1e38 if "layers.1.mlp" in k else v for k, v in load_file(file).items()}, file)
    with replica(folder, backend, bf16=True) as server:
        server.load("sound", sound), server.load("diverged", diverged)
        server.post("/pause")
        kept, lost = (server.begin(PROMPT[:3], model=name, max_tokens=2) for name in ("sound", "diverged"))
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 2)
        server.post("/resume")
        (choice,) = server.finish(kept)["choices"]
        assert b"not finite" in lost.getresponse().read()
    expected = logprobs(load(folder, sound), PROMPT[:3], choice["token_ids"])
    assert_same(choice["logprobs"]["token_logprobs"], expected, 0.03)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.7}, {"top_k": 20, "top_p": 0.9}], ids=str)
def test_the_device_draws_the_tokens_that_the_host_would(tmp_path, backend, sampling):
    with replica(fusable(tmp_path, vocab_size=4200), backend, bf16=True) as server:
        # Only the host reports the likeliest tokens.
        on_device, on_host = (
            server.choice(PROMPT, max_tokens=12, seed=3, logprobs=top, cache_salt=str(top), **sampling)
            for top in (0, 1)
        )
    assert on_device["token_ids"] == on_host["token_ids"]
    assert_same(on_device["logprobs"]["token_logprobs"], on_host["logprobs"]["token_logprobs"])


def test_a_certain_token_has_a_logprob_of_zero_in_one_replica_after_another(tmp_path, backend, capfd):
    folder = fusable(tmp_path)
    for _ in range(3):
        with replica(folder, backend, bf16=True) as server:
            assert server.choice(PROMPT[:3], max_tokens=4, temperature=3e-5)["logprobs"]["token_logprobs"] == [0] * 4
    assert "without a graph" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_any_checkpoint_is_fused_and_its_deltas_stay_exact(tmp_path, backend, dtype):
    base, bucket = fusable(tmp_path, dtype=dtype), str(tmp_path / "bucket")
    assert set(kernels_of(base, backend).values()) == {""}
    trainer = make_trainer(base, backend=backend, bf16=None, use_peft=False, learning_rate=0.01)
    trainer.connect(open_bucket(bucket), str(base), 0)
    trainer.save(tmp_path / "before")
    original, before = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "before"))
    assert all(before[name].dtype == dtype and before[name].equal(original[name]) for name in original)

    def answer(server):
        return server.choice(PROMPT, max_tokens=4, temperature=0)["logprobs"]["token_logprobs"]

    with replica(base, backend, bf16=None, bucket=bucket) as follower:
        first = answer(follower)
        version = publish_next(trainer)
        wait_until(lambda: version in follower.versions())
        followed = answer(follower)
    trainer.save(tmp_path / "after")
    with replica(tmp_path / "after", backend, bf16=None) as fresh:
        assert first != followed == answer(fresh)
    again = make_trainer(tmp_path / "after", backend=backend, bf16=None, use_peft=False)
    assert trainer.compute_gradients(BATCH)["ratio"] == again.compute_gradients(BATCH)["ratio"]
