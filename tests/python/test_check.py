"""`noria check` passes on a sound engine, and each of its figures fails on a broken one."""

import json
import math
import shutil

import pytest
import torch
from commands import attempt, fail
from noria.check import delta, loop, parity, reference, roles, speed, suite
from noria.check.device import Device
from noria.check.figure import Figure, worst
from noria.check.random_model import random_model
from noria.check.shapes import TINY_QWEN2, TINY_QWEN3, Shape, Work
from noria.check.training_speed import Batch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

import noria
from noria import _core

CPU = Device("cpu", bf16=False)
# A GPU's kernels and its rounding.
BF16 = Device("cpu", bf16=True, cpu_kernels=_core.CpuKernels.portable)
FIGURES = {
    "replica": ["logprob_error", "sampling_bias"],
    "lora_gradients": ["logprob_error", "gradient_error", "worst_tensor_error"],
    "full_gradients": ["logprob_error", "gradient_error", "worst_tensor_error"],
    "loop": ["ratio_error", "kl_over_one_update", "tokens_of_other_versions"],
    "delta": ["replica_gap", "trainer_gap", "wrong_hashes"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = Shape("test", "qwen2", 512, 48, 64, layers=2, heads=2, kv_heads=1, head_dim=24)
    return random_model(tmp_path_factory.mktemp("random"), shape, "cpu")


@pytest.fixture
def failing(model, tmp_path):
    """Runs a check, and names the figures that are past their limits."""

    def run(name, device=CPU):
        found = suite.run_check(suite.CHECKS[name], [model], device, tmp_path)
        names = [key for key, figure in found["figures"].items() if not figure["passed"]]
        assert (found["error"], found["passed"]) == (None, not names)
        return names

    return run


@pytest.fixture
def break_trainers(monkeypatch):
    """Gives a module's trainers other methods, each of which gets the real trainer first."""

    def patch(module, **methods):
        class Broken:
            def __init__(self, *arguments, **options):
                self.real = roles.make_trainer(*arguments, **options)

            def __getattr__(self, name):
                return (lambda *rest: methods[name](self.real, *rest)) if name in methods else getattr(self.real, name)

        monkeypatch.setattr(module, "make_trainer", Broken)

    return patch


def test_the_report_of_a_sound_machine(monkeypatch):
    monkeypatch.setattr(speed, "_SMALLEST", speed.Size(TINY_QWEN2, Batch(2, 80, 16), 4, 48, 16))
    outcome = attempt("check", "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["passed"], report["speed_error"]) == (0, True, None), outcome.err
    assert report["device"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert report.keys() == {
        *("passed", "device", "hardware", "dtype", "versions"),
        *("kernels", "checks", "speed", "speed_error"),
    }
    assert {name: list(found["figures"]) for name, found in report["checks"].items()} == FIGURES
    training, decoding = report["speed"]["training"], report["speed"]["decoding"]
    assert list(training) == ["micro_batch_tokens", "tokens_per_s", "mfu", "peak_flops_per_s", "peak_source"]
    assert list(decoding) == [
        *("sequences", "context_tokens", "tokens_per_s"),
        *("bandwidth_frac", "peak_bytes_per_s", "peak_source"),
    ]
    assert min(training["mfu"], decoding["bandwidth_frac"]) > 0
    assert torch.cuda.is_available() or "of a measured" in outcome.err


def test_the_kernels_that_are_not_used_are_named_with_their_cause(model):
    kernels = suite.kernels_in_use([model], Device("cpu", bf16=True, cpu_kernels=_core.CpuKernels.emulated))
    assert kernels["softmax"] is None and "multiples of 8" in kernels["rope"]
    assert suite.kernels_in_use([model], CPU) == {}


def test_a_failure_is_named_and_the_other_checks_still_run(monkeypatch):
    def crash(*_):
        raise RuntimeError("the device is lost\nand more")

    checks = {"first": crash, "second": lambda *_: {"x": Figure(math.nan, 1)}, "third": lambda *_: {"x": Figure(0, 1)}}
    monkeypatch.setattr(suite, "CHECKS", checks)
    outcome = attempt("check", "--device=cpu", "--no-speed", "--json")
    assert outcome.status == 1 and "FAIL  first           the device is lost\n" in outcome.err
    assert json.loads(outcome.out)["checks"] == {
        "first": {"passed": False, "error": "the device is lost", "figures": {}},
        "second": {"passed": False, "error": None, "figures": {"x": {"passed": False, "value": None, "limit": 1}}},
        "third": {"passed": True, "error": None, "figures": {"x": {"passed": True, "value": 0, "limit": 1}}},
    }

    monkeypatch.setattr(suite, "CHECKS", {})
    monkeypatch.setattr(suite, "measure_speed", crash)
    outcome = attempt("check", "--device=cpu")
    assert outcome.status == 1 and "FAIL  speed: the device is lost" in outcome.out


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "meta"])
def test_a_device_that_is_not_there_is_bad_usage(device):
    assert f'device "{device}"' in fail(2, "check", "--device", device)


def test_the_worst_figure_is_never_one_that_passes_while_another_fails():
    for bad in (Figure(math.nan, 1), Figure(1, 0), Figure(2, 1)):
        assert worst([Figure(0, 0), bad, Figure(1, 1)]) is bad


@pytest.mark.parametrize("name", FIGURES)
def test_rounding_to_bf16_passes(failing, name):
    assert failing(name, BF16) == []


@pytest.mark.parametrize("device", [CPU, BF16], ids=["fp32", "bf16"])
def test_a_wrong_rotation_fails(failing, model, tmp_path, monkeypatch, device):
    wrong = shutil.copytree(model.folder, tmp_path / "wrong")
    config = model.shape.config() | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    (wrong / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(parity, "serving", lambda _, *rest: roles.serving(wrong, *rest))
    monkeypatch.setattr(parity, "make_trainer", lambda _, *rest, **more: roles.make_trainer(wrong, *rest, **more))
    assert failing("replica", device) == ["logprob_error"]
    assert failing("lora_gradients", device) == FIGURES["lora_gradients"]


def test_right_logprobs_of_wrongly_drawn_tokens_fail(model):
    judge, prompt, tokens = reference.Reference(model.folder, None, CPU), [1, 2, 3], list(range(200))
    figures = judge.judge_samples([roles.Completion(prompt, tokens, judge.logprobs(prompt, tokens))])
    assert [figure.passed for figure in figures.values()] == [True, False]


def test_a_mistake_in_one_small_gradient_fails_in_bf16(failing, break_trainers):
    def gradients(trainer):
        found, name = trainer.gradients(), "model.layers.1.self_attn.k_proj.bias"
        return found | {name: found[name] / 2}

    break_trainers(parity, gradients=gradients)
    assert failing("full_gradients", BF16) == ["worst_tensor_error"]


def test_a_replica_with_older_weights_under_the_new_name_fails(failing, break_trainers, model):
    stuck = roles.make_trainer(model.folder, model.adapter, CPU)
    break_trainers(
        loop,
        connect=lambda _, *how: stuck.connect(*how),
        publish=lambda _, version: stuck.publish(version),
        flush=lambda _: stuck.flush(),
    )
    assert failing("loop") == ["ratio_error", "kl_over_one_update"]


def test_samples_of_an_older_version_fail(failing, monkeypatch):
    start = noria._core.Rollout

    def lax(options):
        options.max_staleness = 4
        rollout = start(options)
        # The second step's prompts are taken now, and so are sampled by the first version.
        for number in range(rollout.prompts_wanted()):
            rollout.add_prompt(1000 + number, [number % 100])
        return rollout

    monkeypatch.setattr(noria._core, "Rollout", lax)
    assert "tokens_of_other_versions" in failing("loop")


def test_a_delta_that_leaves_out_a_tensor_fails(failing, break_trainers, model):
    def save(trainer, folder):
        trainer.save(folder)
        name, file = "model.layers.0.self_attn.v_proj.weight", folder / "model.safetensors"
        weights = {key: value.clone() for key, value in load_file(file).items()}
        save_file(weights | {name: -weights[name]}, file)

    break_trainers(delta, save=save)
    assert failing("delta") == FIGURES["delta"]


def test_an_update_that_changes_nothing_proves_nothing(failing, break_trainers):
    break_trainers(delta, update=lambda _: None)
    assert failing("delta") == ["replica_gap", "trainer_gap"]


@pytest.mark.parametrize("shape", [TINY_QWEN2, TINY_QWEN3], ids=lambda shape: shape.model_type)
def test_the_flops_are_those_that_pytorch_counts(tmp_path, shape):
    frozen = reference.load(random_model(tmp_path, shape, "cpu").folder, None, CPU, torch.float32).requires_grad_(False)
    inputs = torch.randn(1, 20, shape.hidden, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        frozen(inputs_embeds=inputs, logits_to_keep=7).logits.sum().backward()
    # Eager attention computes the whole square. The rest is the product that gives RoPE its angles, if it is one.
    counted = shape.training_flops(Work(tokens=20, last_layer_tokens=20, head_tokens=7, attended=20 * 20))
    assert counter.get_total_flops() - counted in (0, 20 * shape.head_dim)


def test_the_work_of_a_batch_is_that_of_its_distinct_prefixes(model):
    batch = Batch(micro_batches=3, micro_batch_tokens=60, prompt_tokens=17)
    samples = [(*prompt, *tokens[:-1]) for prompt, group in batch.groups(model) for tokens, _, _ in group]
    every = [sample[: end + 1] for sample in samples for end in range(len(sample))]
    predicting = [prefix for prefix in every if len(prefix) >= 17]
    assert batch.work_as_sequences() == Work(len(every), len(every), len(predicting), sum(map(len, every)))
    every, predicting = set(every), set(predicting)
    assert batch.work_as_trees() == Work(len(every), len(predicting), len(predicting), sum(map(len, every)))


def test_a_random_model_is_reused_and_nothing_else_is_overwritten(model):
    written = (model.folder / "model.safetensors").stat().st_mtime_ns
    assert random_model(model.folder, model.shape, "cpu") == model
    with pytest.raises(noria.BadInput, match="something other than a random tiny Qwen2"):
        random_model(model.folder, TINY_QWEN2, "cpu")
    assert (model.folder / "model.safetensors").stat().st_mtime_ns == written
