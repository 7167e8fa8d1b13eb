"""`noria.Publisher(quantization="fp8")`, against transformers' own FP8 quantiser and loader."""

import functools
import json
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers
from commands import succeed
from noria.sync.fp8_model import as_single_experts, modules_left, tensor_names
from rank_processes import Ranks
from safetensors.torch import load_file
from tiny import make_model
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from weights import assert_same_bits, optimizer_step, raw

import noria

UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
EXPERTS = "model.layers.1.mlp.experts.gate_up_proj"
TILED = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
REFERENCE = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(scale_fmt="ue8m0"))


def some_weights(dtype=torch.bfloat16):
    """Each block has a size of its own, and its weights reach far down into the subnormal codes."""
    torch.manual_seed(0)
    weights = {"model.norm.weight": torch.randn(256), "model.embed_tokens.weight": torch.randn(128, 256)}
    for name, shape in {UP: (384, 256), DOWN: (256, 384), EXPERTS: (3, 256, 128)}.items():
        sizes = 10 ** -(3 * torch.rand(*shape[:-2], shape[-2] // 128, shape[-1] // 128))
        weights[name] = torch.randn(shape) ** 3 * sizes.repeat_interleave(128, -1).repeat_interleave(128, -2)
    return {name: tensor.to(dtype) for name, tensor in weights.items()}


def publish(bucket, versions, **options):
    with noria.Publisher(bucket, quantization="fp8", **options) as publisher:
        for weights in versions:
            publisher.publish(weights)
            publisher.flush()


def pull(bucket, version):
    folder = bucket.with_name(f"{bucket.name}-{version}")
    succeed("pull", bucket, "--version", version, "-o", folder)
    return folder


def stored(bucket, version):
    files = pull(bucket, version).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def dequantized(checkpoint):
    return {
        name: Fp8Dequantize(REFERENCE)._dequantize_one(tensor, checkpoint[f"{name}_scale_inv"], torch.float32)
        for name, tensor in checkpoint.items()
        if tensor.dtype == torch.float8_e4m3fn
    }


def with_peak(weights, peak):
    """The first block of one tensor has this maximum, and otherwise what it had, cut down to 1."""
    changed = weights[UP].clone()
    changed[:128, :128].clamp_(-1, 1)
    changed[100, 5] = peak
    return weights | {UP: changed}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_scales_and_codes_are_those_of_transformers_but_for_the_last_bit_of_the_smallest(tmp_path, dtype):
    weights = some_weights(dtype)
    weights[UP][0, 0], weights[UP][200, 0] = 448, 450  # The most that a scale of 1 fits, and a little more.
    publish(tmp_path / "bucket", [weights])
    ours = stored(tmp_path / "bucket", 0)
    for name in UP, DOWN, EXPERTS:
        theirs = Fp8Quantize(REFERENCE).convert({name: weights.pop(name)})
        assert torch.equal(ours.pop(f"{name}_scale_inv"), theirs[f"{name}_scale_inv"].float())
        codes, expected = ours.pop(name).float(), theirs[name].float()
        assert torch.equal(codes[expected.abs() >= 2**-5], expected[expected.abs() >= 2**-5])
        assert (codes - expected).abs().max() == 2**-9
    assert_same_bits(ours, weights)


def test_a_scale_is_held_until_its_block_overflows_or_has_shrunk_far(tmp_path):
    peaks = [3.0, 3.5, 3.6, 3.4, 1.8, 1.7]
    publish(tmp_path / "bucket", [with_peak(some_weights(), peak) for peak in peaks])
    versions = [stored(tmp_path / "bucket", version) for version in range(len(peaks))]
    assert [448 * version[f"{UP}_scale_inv"][0, 0].item() for version in versions] == [3.5, 3.5, 7, 7, 7, 1.75]
    assert [dequantized(version)[UP][100, 5].item() for version in versions] == [3, 3.5, 3.5, 3.5, 1.75, 1.75]
    assert [(raw(versions[i][UP]) != raw(versions[i + 1][UP])).sum() for i in (0, 3)] == [1, 1]


def test_a_block_of_zeros_can_grow(tmp_path):
    publish(tmp_path / "bucket", [{UP: torch.full((128, 128), value)} for value in (0.0, 2.0**-30)])
    assert [dequantized(stored(tmp_path / "bucket", version))[UP].unique().item() for version in (0, 1)] == [0, 2**-30]


def test_a_continued_run_serves_the_same_values_though_it_has_lost_the_held_scales(tmp_path):
    versions = [with_peak(some_weights(), peak) for peak in (3.6, 3.4, 3.3)]
    publish(tmp_path / "unbroken", versions)
    publish(tmp_path / "continued", versions[:2], run_id="one")
    publish(tmp_path / "continued", versions[2:], run_id="one")
    unbroken, continued = stored(tmp_path / "unbroken", 2), stored(tmp_path / "continued", 2)
    assert not torch.equal(unbroken[f"{UP}_scale_inv"], continued[f"{UP}_scale_inv"])
    assert_same_bits(dequantized(continued), dequantized(unbroken))


def test_a_delta_is_smaller_than_in_bf16(tmp_path):
    torch.manual_seed(0)
    before = (0.02 * torch.randn(1024, 1024)).bfloat16()
    sizes = {}
    for quantization in None, "fp8":
        bucket = tmp_path / str(quantization)
        with noria.Publisher(bucket, quantization=quantization) as publisher:
            publisher.publish({UP: before})
            publisher.publish({UP: optimizer_step(before, 1e-6)})
        sizes[quantization] = next(bucket.rglob("delta.safetensors")).stat().st_size
    assert sizes["fp8"] < sizes[None] / 4


def make_mixture(folder):
    """Its router has as many rows as a block, and must stay as it is."""
    sizes = TILED | {"vocab_size": 256, "num_hidden_layers": 1, "num_experts": 128, "moe_intermediate_size": 128}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3MoeConfig(**sizes), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def with_experts_stacked(stored, experts="model.layers.0.mlp.experts"):
    """As transformers holds those of `make_mixture`."""
    for suffix in ("", "_scale_inv") if f"{experts}.0.up_proj.weight" in stored else ():
        for stack in "gate_up", "down":
            names = [[f"{experts}.{i}.{kind}_proj.weight{suffix}" for kind in stack.split("_")] for i in range(128)]
            stored[f"{experts}.{stack}_proj{suffix}"] = torch.stack([torch.cat([*map(stored.pop, n)]) for n in names])
    return stored


@pytest.mark.parametrize("kind", ["dense", "stacked experts", "single experts"])
def test_transformers_loads_a_pulled_version(tmp_path, kind):
    base = tmp_path / "base"
    make_model(base, "llama3", torch.bfloat16, **TILED) if kind == "dense" else make_mixture(base)
    trained = transformers.AutoModelForCausalLM.from_pretrained(base).state_dict()
    given = load_file(base / "model.safetensors") if kind == "single experts" else trained
    publish(tmp_path / "bucket", [given, {name: -tensor for name, tensor in given.items()}], base=base)
    folder = pull(tmp_path / "bucket", 1)

    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    for name, tensor in loaded.state_dict().items():
        assert torch.equal(tensor, -trained[name]) != name.removesuffix(".weight").endswith("_proj"), name
        torch.testing.assert_close(tensor, -trained[name], rtol=2**-4, atol=1e-5)

    # As on a GPU, where the modules that the config does not list take codes and scales.
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    with torch.device("meta"):
        served = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base))
    options = transformers.FineGrainedFP8Config.from_dict(config)
    transformers.integrations.replace_with_fp8_linear(served, options.modules_to_not_convert, options, True)
    layouts = (served.state_dict(), with_experts_stacked(load_file(next(folder.glob("*.safetensors")))))
    theirs, ours = ({name: (t.shape, t.dtype.itemsize == 1) for name, t in each.items()} for each in layouts)
    assert ours == theirs


def test_a_ranks_box_of_stacked_experts_is_cut_into_the_bases_tensors(tmp_path):
    base, name = make_mixture(tmp_path), "model.layers.0.mlp.experts.gate_up_proj"
    stack = transformers.AutoModelForCausalLM.from_pretrained(base).state_dict()[name]
    box = noria.Shard(stack[5:7, 64:160, 32:], stack.shape, (5, 64, 32))
    parts, stored = dict(as_single_experts([(name, box)], tensor_names(base))), load_file(base / "model.safetensors")
    assert sum(part.local.numel() for part in parts.values()) == box.local.numel()
    for single, part in parts.items():
        place = tuple(slice(start, start + size) for start, size in zip(part.offset, part.local.shape, strict=True))
        assert stored[single].shape == part.shape and torch.equal(stored[single][place], part.local)
    with pytest.raises(noria.BadInput, match="a tensor of its own"):
        list(as_single_experts([(name.replace("mlp", "moe"), box)], tensor_names(base)))


def test_what_blocks_do_not_tile_is_listed():
    attention, experts = "model.layers.0.self_attn", "model.layers.0.mlp.experts"
    shapes = {
        f"{attention}.q_a_proj.weight": (1536, 7168),
        f"{attention}.kv_a_proj_with_mqa.weight": (576, 7168),
        f"{attention}.o_proj.weight": (7168, 16384),
        f"{attention}.sinks": (128, 128),
        f"{experts}.0.up_proj.weight": (192, 7168),
        "model.vision_tower.layers.0.self_attn.o_proj.weight": (128, 128),
    }
    assert modules_left(shapes) == [
        "lm_head",
        experts,
        f"{experts}.0.up_proj",
        f"{attention}.kv_a_proj_with_mqa",
        f"{attention}.q_a_proj",
        "model.vision_tower.layers.0.self_attn.o_proj",
    ]


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({UP: torch.ones(128, 192)}, "convert no tensor"),
        ({"layers.0.q_proj.weight": torch.ones(128, 128), "layers.0.k_proj.weight": torch.ones(64, 128)}, "k_proj"),
        ({UP: torch.ones(128, 128).to(torch.float8_e4m3fn)}, "already"),
        ({UP: torch.ones(128, 128, dtype=torch.int8)}, "floating-point"),
        ({UP: torch.eye(128).log()}, "up_proj.weight holds NaN or infinity"),
        ({UP: (-torch.eye(128)).sqrt()}, "up_proj.weight holds NaN or infinity"),
        ({UP: noria.Shard(torch.ones(64, 128), (128, 128), (0, 0))}, "up_proj"),
    ],
)
def test_weights_that_cannot_be_served_are_refused_before_the_bucket_is_claimed(tmp_path, weights, cause):
    with pytest.raises(noria.BadInput, match=cause):
        publish(tmp_path / "bucket", [weights])
    assert not (tmp_path / "bucket/run.json").exists()


def test_an_unknown_quantization_is_refused(tmp_path):
    with pytest.raises(noria.BadInput, match="int4"):
        noria.Publisher(tmp_path, quantization="int4")


def rank_versions():
    return [with_peak(some_weights(), peak) for peak in (3.0, 3.6, 3.4)]


def publish_as_a_rank(bucket):
    """Of four ranks, each has 96 rows of one tensor, an unevenly cut box of another, and an expert or none."""
    from torch.distributed.tensor import Shard, distribute_tensor

    dist.init_process_group("gloo")
    mesh, rank = dist.device_mesh.init_device_mesh("cpu", (4,)), dist.get_rank()
    rows, columns = [(0, 50), (50, 256)][rank // 2], [(0, 200), (200, 384)][rank % 2]

    def held(weights):
        box = noria.Shard(weights[DOWN][slice(*rows), slice(*columns)], (256, 384), (rows[0], columns[0]))
        return {name: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for name, t in weights.items()} | {
            DOWN: box
        }

    with noria.Publisher(bucket, quantization="fp8") as publisher:
        for weights in rank_versions():
            publisher.publish(held(weights))
        publisher.flush()
        partly = {name: tensor for name, tensor in held(weights).items() if (name, rank) != (UP, 3)}
        with pytest.raises(noria.BadInput, match="all of them must give it"):
            publisher.publish(partly)
    dist.barrier()
    return rank


def test_ranks_that_share_blocks_publish_what_one_process_would(tmp_path):
    with Ranks([functools.partial(publish_as_a_rank, tmp_path / "ranks")] * 4) as ranks:
        publish(tmp_path / "one", rank_versions())
        assert [ranks.result(rank) for rank in range(4)] == [0, 1, 2, 3]
    for version in range(3):
        assert_same_bits(stored(tmp_path / "ranks", version), stored(tmp_path / "one", version))
