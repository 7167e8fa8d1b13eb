"""`noria.Publisher`, `noria.Follower`, `noria pull` and `noria verify`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from commands import attempt, fail, succeed
from safetensors.torch import load_file
from tiny import load, make_adapter, make_model
from weights import assert_same_bits, every_dtype, perturbed
from xxhash import xxh3_128

import noria
from noria.sync import tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "bucket"


@pytest.fixture(params=["host", "device"])
def placement(request, monkeypatch):
    """With "device", CPU tensors take the path of those on a GPU."""
    if request.param == "device":
        monkeypatch.setattr(tensors, "is_on_host", lambda _: False)


def publish(publisher, weights):
    version = publisher.publish(weights)
    publisher.flush()
    return version


def test_a_fine_tuned_model_reaches_a_follower_and_a_pulled_folder(tmp_path, bucket):
    base = make_model(tmp_path / "base", "llama", torch.bfloat16, "20KB")
    trained = load(base)
    served = transformers.AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.AdamW(trained.parameters(), lr=2e-5)
    tokens = torch.arange(20)[None]
    with noria.Publisher(bucket, base=base, dtype=torch.bfloat16) as publisher, noria.Follower(bucket) as follower:
        assert follower.update(served.named_parameters()) is None
        assert publisher.publish(trained.state_dict()) == 0
        for step in range(1, 4):
            trained(tokens, labels=tokens).loss.backward()
            optimizer.step()
            assert publisher.publish(trained.state_dict()) == step
            assert follower.update(served.named_parameters(), wait_for=step) == step
            assert_same_bits(served.state_dict(), {name: t.bfloat16() for name, t in trained.state_dict().items()})
    assert not list(bucket.rglob("model.safetensors"))

    moved = base.rename(tmp_path / "moved")
    assert "--base" in fail(2, "pull", bucket, "-o", tmp_path / "pulled")
    succeed("pull", bucket, "-o", tmp_path / "pulled", "--base", moved)
    pulled = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pulled")
    assert torch.equal(pulled(tokens).logits, served(tokens).logits)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "pulled").encode("ab") == [2]
    assert "all 4 versions are sound" in succeed("verify", bucket, "--base", moved)


def test_every_dtype_follows_through_sparse_and_dense_versions(bucket, placement):
    weights = every_dtype()
    served = perturbed(weights, 0.5)
    publisher, follower = noria.Publisher(bucket), noria.Follower(bucket)
    for seed, density in enumerate([0, 0.01, 1, 0.01]):
        weights = perturbed(weights, density, seed)
        follower.update(served, wait_for=publisher.publish(weights))
        assert_same_bits(served, weights)


def test_only_changes_leave_a_device(bucket, monkeypatch):
    monkeypatch.setattr(tensors, "is_on_host", lambda _: False)
    weights = {"w": torch.full((10_000,), float("nan"), dtype=torch.bfloat16), "zeros": torch.zeros(100)}
    publisher = noria.Publisher(bucket)
    publisher.publish(weights)
    moved = []
    to_host = torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: moved.append(tensor.numel()) or to_host(tensor))
    weights["w"][[3, 9_999]] = 1
    weights["zeros"][5] = -0.0
    publish(publisher, weights)
    publish(publisher, weights)
    assert moved == [2, 2, 1, 1, 0, 0, 0, 0]


def test_a_generator_may_reuse_its_buffer_and_leave_tensors_out(tmp_path, bucket, placement):
    def gather(**values):
        buffer = torch.empty(4, 6)
        for name, value in values.items():
            yield name, buffer.fill_(value).T

    with noria.Publisher(bucket) as publisher:
        publisher.publish(gather(a=1, b=2))
        publisher.publish(gather(b=3))
    succeed("pull", bucket, "-o", tmp_path / "pulled")
    expected = {"a": torch.full((6, 4), 1.0), "b": torch.full((6, 4), 3.0)}
    assert_same_bits(load_file(tmp_path / "pulled/model.safetensors"), expected)


def test_a_run_is_continued_only_by_its_id(bucket):
    weights = every_dtype(100)
    publish(noria.Publisher(bucket, run_id="first"), weights)
    with pytest.raises(noria.BadInput, match="already holds run first"):
        noria.Publisher(bucket).publish(weights)
    later = perturbed(weights, 0.1)
    assert publish(noria.Publisher(bucket, run_id="first"), later) == 1
    assert noria.Follower(bucket).update(weights, wait_for=1) == 1
    assert_same_bits(weights, later)


def test_bad_input_changes_no_weight(tmp_path, bucket):
    with pytest.raises(noria.NotFound, match=r"no \.safetensors file"):
        noria.Publisher(bucket, base=tmp_path).publish({"w": torch.ones(1)})
    with pytest.raises(noria.BadInput, match="gs://"):
        noria.Publisher("gs://bucket/run")
    publisher = noria.Publisher(bucket)
    publish(publisher, {"w": torch.ones(2, 3)})
    with pytest.raises(noria.BadInput, match=r"w is F32 \[3, 2\], but was F32 \[2, 3\]"):
        publisher.publish({"w": torch.ones(3, 2)})
    with pytest.raises(noria.BadInput, match="absent"):
        publisher.publish({"v": torch.ones(2, 3)})

    follower = noria.Follower(bucket)
    wrong = {"w": torch.zeros(3, 2)}
    with pytest.raises(noria.BadInput, match=r"w is F32 \[2, 3\] in the published weights"):
        follower.update(wrong, wait_for=0)
    assert not wrong["w"].any()
    with pytest.raises(noria.BadInput, match="not contiguous"):
        follower.update({"w": wrong["w"].T})
    with pytest.raises(noria.Retryable, match="version 5 did not arrive"):
        follower.update({"w": torch.zeros(2, 3)}, wait_for=5, timeout=0.01)
    assert publish(publisher, {"w": torch.zeros(2, 3)}) == 1


def test_pull_and_verify_name_a_damaged_version(tmp_path, bucket):
    assert "no published version" in fail(1, "verify", bucket)
    history = [perturbed(every_dtype(), 0.01, seed) for seed in range(4)]
    publisher = noria.Publisher(bucket, anchor_interval=3)
    for weights in history:
        publish(publisher, weights)
    (delta,) = bucket.glob("objects/v2-*/delta/delta.safetensors")
    delta.write_bytes(delta.read_bytes()[:-1])

    outcome = attempt("verify", bucket)
    assert outcome.status == 1
    assert [line.split()[1] for line in outcome.out.splitlines() if "FAILED" in line] == ["2", "3"]
    assert "cut short" in fail(1, "pull", bucket, "--version", 2, "-o", tmp_path / "2")
    assert "no version 9" in fail(1, "pull", bucket, "--version", 9, "-o", tmp_path / "9")
    assert list(tmp_path.iterdir()) == [bucket]
    for version in (1, 3):
        succeed("pull", bucket, "--version", version, "-o", tmp_path / str(version))
        assert_same_bits(load_file(tmp_path / f"{version}/model.safetensors"), history[version])


def test_an_adapter_stored_as_the_docs_say_is_pulled_for_peft(tiny, tmp_path, bucket):
    folder = bucket / "objects/v1-abc/adapter"
    make_adapter(tiny, folder)
    files = {path.name: path.read_bytes() for path in folder.glob("adapter_*")}
    objects = [{"file": name, "size": len(data), "hash": xxh3_128(data).hexdigest()} for name, data in files.items()]
    manifest = {"format_version": 1, "run_id": "r", "version": 1, "name": "v1-abc", "kind": "adapter"}
    manifest |= {"parent": None, "base_model": str(tiny), "objects": objects}
    path = bucket / "manifests/0000000001.json"
    path.parent.mkdir()
    path.write_text(json.dumps(manifest))

    succeed("verify", bucket)
    succeed("pull", bucket, "-o", tmp_path / "pulled")
    tokens = torch.arange(20)[None]
    assert torch.equal(load(tiny, tmp_path / "pulled")(tokens).logits, load(tiny, folder)(tokens).logits)

    path.write_bytes(b'{"run_id": "\xff"}')
    assert "malformed" in attempt("verify", bucket).out
    path.write_text(json.dumps(manifest | {"format_version": 3}))
    assert "format version 3" in fail(2, "pull", bucket, "-o", tmp_path / "newer")
    path.write_text(json.dumps(manifest | {"objects": [objects[0] | {"file": "../outside"}]}))
    assert "not a plain name" in fail(1, "pull", bucket, "-o", tmp_path / "outside")


def test_buckets_of_released_formats_still_replay(tmp_path):
    (tmp_path / "base").mkdir()
    shutil.copy(FIXTURES / "delta/old.safetensors", tmp_path / "base/model.safetensors")
    assert "all 2 versions" in succeed("verify", FIXTURES / "buckets/adapters-1")
    assert "all 3 versions" in succeed("verify", FIXTURES / "buckets/weights-1", "--base", tmp_path / "base")
    succeed("pull", FIXTURES / "buckets/weights-1", "--version", 1, "-o", tmp_path / "1", "--base", tmp_path / "base")
    assert_same_bits(load_file(tmp_path / "1/model.safetensors"), load_file(FIXTURES / "delta/new.safetensors"))


def test_torch_is_imported_only_for_tensors_and_exit_publishes_the_last_version(tmp_path, bucket):
    script = f"""
import sys, noria, noria.cli
publisher, follower = noria.Publisher({str(bucket)!r}), noria.Follower({str(bucket)!r})
assert "torch" not in sys.modules
import torch
follower.update({{"w": torch.zeros(3)}})
publisher.publish({{"w": torch.zeros(3)}})
publisher.publish({{"w": torch.ones(3)}})
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    succeed("pull", bucket, "-o", tmp_path / "pulled")
    assert_same_bits(load_file(tmp_path / "pulled/model.safetensors"), {"w": torch.ones(3)})
