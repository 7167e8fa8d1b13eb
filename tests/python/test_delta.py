"""`noria delta`, against the safetensors package, transformers and a second decoder."""

import json
import os
from pathlib import Path

import pytest
import reference_decoder
import torch
import transformers
from commands import fail, succeed
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import make_model
from weights import assert_same_bits, every_dtype, optimizer_step, perturbed, raw

FIXTURES = Path(__file__).parents[1] / "fixtures" / "delta"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def diff(old, new, *flags):
    save_file(old, "old")
    save_file(new, "new")
    succeed("delta", "diff", "old", "new", "-o", "delta", *flags)


def small_pair():
    torch.manual_seed(0)
    old = {"a": torch.randn(40, 50).bfloat16(), "b": torch.randn(70_000).bfloat16()}
    return old, old | perturbed({"a": old["a"]}, 0.02) | perturbed({"b": old["b"]}, 0)


def assert_refused(status, text, *arguments):
    before = sorted(Path().rglob("*"))
    assert text in fail(status, "delta", *arguments, "-o", "out")
    assert sorted(Path().rglob("*")) == before


def assert_both_decoders_give_new():
    succeed("delta", "apply", "old", "delta", "-o", "out")
    assert Path("out").read_bytes() == Path("new").read_bytes()
    assert reference_decoder.apply(Path("old"), Path("delta")) == reference_decoder.read_tensors(Path("new"))


@pytest.mark.parametrize("density", [0, 0.01, 1])
def test_every_dtype_round_trips(density):
    old = every_dtype()
    diff(old, perturbed(old, density))
    assert_both_decoders_give_new()


def test_optimizer_steps_round_trip_across_chunks():
    torch.manual_seed(0)
    old = {"large": (0.02 * torch.randn(2**20 + 5000)).bfloat16(), "half": (0.02 * torch.randn(30_000)).half()}
    old["large"][100_000:900_000] = 1.0
    new = {name: optimizer_step(tensor, 1e-6) for name, tensor in old.items()}
    diff(old, new)
    assert_both_decoders_give_new()

    facts = json.loads(succeed("delta", "inspect", "delta", "--json"))
    changed = sum(int((old[name].view(torch.int16) != new[name].view(torch.int16)).sum()) for name in old)
    assert (facts["changed"], facts["elements"]) == (changed, 2**20 + 35_000)
    assert facts["bits_per_change"] == 8 * Path("delta").stat().st_size / changed
    assert facts["result_hash"] == reference_decoder.weights_hash(reference_decoder.read_tensors(Path("new")))


def test_sharded_folders_give_a_folder_that_transformers_loads():
    model = transformers.AutoModelForCausalLM.from_pretrained(make_model("old", "qwen2", torch.bfloat16, "20KB"))
    model.load_state_dict(perturbed(model.state_dict(), 0.01))
    model.save_pretrained("new", max_shard_size="50KB")
    succeed("delta", "diff", "old", "new", "-o", "delta")
    succeed("delta", "apply", "old", "delta", "-o", "out/")
    assert len(list(Path("out").glob("*.safetensors"))) > 2
    assert sorted(path.name for path in Path("out").iterdir()) == sorted(path.name for path in Path("old").iterdir())
    assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained("out").state_dict(), model.state_dict())
    assert_refused(2, "not an empty folder", "apply", "old", "delta")


@pytest.mark.parametrize("name", ["noria-1", "noria-2", "trl", "trl-idx"])
def test_files_of_released_formats_still_apply(name):
    succeed("delta", "apply", FIXTURES / "old.safetensors", FIXTURES / f"{name}.safetensors", "-o", "out")
    assert_same_bits(load_file("out"), load_file(FIXTURES / "new.safetensors"))


@pytest.mark.parametrize("version", [1, 2])
def test_the_specification_decodes_each_version(version):
    delta = FIXTURES / f"noria-{version}.safetensors"
    assert json.loads(succeed("delta", "inspect", delta, "--json"))["format_version"] == version
    result = reference_decoder.apply(FIXTURES / "old.safetensors", delta)
    assert result == reference_decoder.read_tensors(FIXTURES / "new.safetensors")


def test_the_trl_format_applies_as_trl_applies_it():
    old, new = small_pair()
    old["same"] = new["same"] = torch.ones(3)
    old["wide"], new["wide"] = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 0.1])
    diff(old, new, "--format", "trl")
    with safe_open("delta", "pt") as file:
        assert (file.metadata()["format"], file.metadata()["sparse"]) == ("sparse_weight_patch", "True")
        assert json.loads(file.metadata()["changed_params"]) == ["a", "b", "wide"]
        for name in ["a", "b", "wide"]:
            assert file.get_tensor(f"{name}.indices").dtype == torch.int32
            old[name].view(-1)[file.get_tensor(f"{name}.indices")] = file.get_tensor(f"{name}.values")
    assert_same_bits(old, new)
    succeed("delta", "apply", "old", "delta", "-o", "out")
    assert_same_bits(load_file("out"), new)


@pytest.mark.parametrize("encoding", ["raw", "gap_delta"])
def test_reads_trls_second_format(encoding):
    old, new = small_pair()
    parts = {}
    for name in old:
        positions = (raw(old[name]).view(torch.int16) != raw(new[name]).view(torch.int16)).nonzero().flatten()
        gaps = positions.diff(prepend=torch.tensor([-1])) - 1
        packed = gaps.to(torch.uint32 if gaps.max() > 65535 else torch.uint16)
        parts[f"{name}.idx"] = positions.int() if encoding == "raw" else packed
        parts[f"{name}.val"] = new[name].flatten()[positions]
    save_file(old, "old")
    save_file(parts, "delta", {"format": "sparse_weight_patch", "version": "1", "encoding": encoding})
    succeed("delta", "apply", "old", "delta", "-o", "out")
    assert_same_bits(load_file("out"), new)
    assert "trl-idx" in succeed("delta", "inspect", "delta")


@pytest.mark.parametrize(
    ("name", "indices", "dtype", "metadata", "status", "text"),
    [
        ("a", [0, 2000], torch.bfloat16, {}, 2, "element 2000 of tensor a"),
        ("c", [0, 1], torch.bfloat16, {}, 2, "tensor c"),
        ("a", [0, 1], torch.float16, {}, 2, "F16 values"),
        ("a", [-1, 1], torch.bfloat16, {}, 1, "do not rise"),
        ("a", [0, 1, 2], torch.bfloat16, {}, 1, "one position for each value"),
        ("a", [0, 1], torch.bfloat16, {"encoding": "nvcomp_cascaded"}, 2, "nvcomp_cascaded"),
        ("a", [0, 1], torch.bfloat16, {"sparse": "False"}, 2, "anchors"),
        ("a", [0, 1], torch.bfloat16, {"version": "2"}, 2, "version 2"),
    ],
)
def test_bad_trl_files_are_refused(name, indices, dtype, metadata, status, text):
    save_file(small_pair()[0], "old")
    parts = {f"{name}.indices": torch.tensor(indices).int(), f"{name}.values": torch.ones(2, dtype=dtype)}
    save_file(parts, "delta", {"format": "sparse_weight_patch"} | metadata)
    assert_refused(status, text, "apply", "old", "delta")


@pytest.mark.parametrize("flags", [(), ("--format", "trl")])
def test_bad_input_leaves_no_output(flags):
    old, new = small_pair()
    diff(old, new, *flags)
    save_file(perturbed(old, 0.1), "other")
    save_file(old | {"a": old["a"].T.contiguous()}, "reshaped")
    whole = Path("delta").read_bytes()
    Path("cut").write_bytes(whole[:-1])
    Path("altered").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    Path("absurd").write_bytes((2**62).to_bytes(8, "little") + whole[8:])

    assert_refused(2, "other is not the base", "apply", "other", "delta")
    assert_refused(2, "but its result", "apply", "new", "delta")
    assert_refused(2, "is not the base" if flags else "shapes", "apply", "reshaped", "delta")
    assert_refused(2, "tensor a is BF16 [40, 50] in old but BF16 [50, 40]", "diff", "old", "reshaped", *flags)
    assert_refused(2, "new is not a delta", "apply", "old", "new")
    assert_refused(1, "cut is not a valid safetensors file", "apply", "old", "cut")
    assert_refused(1, "altered is damaged", "apply", "old", "altered")
    assert_refused(1, "claims a header", "apply", "old", "absurd")
    assert_refused(1, "no file or folder absent", "diff", "absent", "new")
    assert "overwrite" in fail(2, "delta", "diff", "old", "new", "-o", "new")
    os.mkfifo("pipe")
    assert "not a plain file" in fail(2, "delta", "diff", "old", "new", "-o", "pipe")
