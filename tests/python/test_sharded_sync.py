"""`noria.Publisher` and `noria.Follower` on parts of a model."""

import functools
import shutil
from pathlib import Path

import pytest
import reference_shards
import torch
import torch.distributed as dist
from commands import succeed
from noria.sync.held_shares import HeldShares
from rank_processes import Ranks
from safetensors.torch import load_file, save_file
from weights import assert_same_bits, every_dtype, perturbed, raw

import noria
from noria import Cut, Shard
from noria.sync import tensors

FIXTURE = Path(__file__).parents[1] / "fixtures/buckets/sharded-2"
CUTS = {"rows": Cut(2, dim=0), "columns": Cut(2, dim=-1), "expert": Cut(2, index=1), "stack": Cut(2, dim=1)}


def small_model(version):
    torch.manual_seed(0)
    shapes = {"rows": (8, 6), "columns": (7, 8), "stack": (3, 4, 5), "bias": (3,)}
    model = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    model |= {"expert": torch.randn(5, 3).to(torch.float8_e4m3fn), "scalar": torch.tensor(7)}
    for step in range(version):
        model = perturbed(model, 0.05, seed=step)
    return model


def serving_split(name, _shape):
    return CUTS.get(name)


def spread(model, mesh, placements):
    """PyTorch cuts them, so it is the reference for where each part lies."""
    from torch.distributed.tensor import distribute_tensor

    return {
        name: distribute_tensor(tensor, mesh, placements(name), src_data_rank=None)
        for name, tensor in model.items()
        if placements(name)
    } | {name: tensor for name, tensor in model.items() if not placements(name)}


def publish_and_follow(bucket, anchor_interval=0):
    """Four ranks publish, split as FSDP2 is over tensor parallelism. Two of them also follow, split another way."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, placement_types

    dist.init_process_group("gloo")
    along, mesh = placement_types.Shard, init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    trained = {
        "rows": [placement_types._StridedShard(0, split_factor=2), along(0)],
        "columns": [along(0), along(0)],
        "stack": [along(0), along(2)],
        "bias": [Replicate(), along(0)],
    }
    served = {"rows": [along(0)], "columns": [along(1)], "stack": [along(1)]}

    def own_part(version):
        part = spread(small_model(version), mesh["tp"], served.get)
        return part if mesh["tp"].get_local_rank() == 1 else {k: v for k, v in part.items() if k != "expert"}

    live = own_part(9)
    options = {"serving_split": serving_split, "anchor_interval": anchor_interval}
    with (
        noria.Publisher(bucket, **options) as publisher,
        noria.Follower(bucket, group=mesh["tp"].get_group()) as follower,
    ):
        for version in range(3):
            assert publisher.publish(spread(small_model(version), mesh, trained.get), step=version) == version
            assert follower.update(live, wait_for=version) == version
            assert_same_bits(
                *({name: shard.local for name, shard in tensors.Held(part)} for part in (live, own_part(version)))
            )
        with pytest.raises(noria.Retryable, match="not been published"):
            follower.update(live, wait_for=3, timeout=dist.get_rank() % 2 * 600)

    with pytest.raises(noria.BadInput, match="already holds run"):
        noria.Publisher(bucket).publish(spread(small_model(0), mesh, trained.get))
    return publisher.published


def test_dtensors_go_from_four_ranks_to_workers_that_are_split_differently(tmp_path):
    with Ranks([functools.partial(publish_and_follow, tmp_path / "bucket")] * 4) as ranks:
        assert [ranks.result(rank) for rank in range(4)] == [2, None, None, None]
    assert "all 3 versions" in succeed("verify", tmp_path / "bucket")
    succeed("pull", tmp_path / "bucket", "--step", 2, "-o", tmp_path / "pulled")
    assert_same_bits(load_file(tmp_path / "pulled/model.safetensors"), small_model(2))


def test_the_released_format_is_what_the_manual_specifies_and_still_replays(tmp_path):
    assert "all 3 versions" in succeed("verify", FIXTURE)
    for version, replayed in enumerate(reference_shards.replay(FIXTURE, tmp_path)):
        succeed("pull", FIXTURE, "--version", version, "-o", tmp_path / str(version))
        pulled = load_file(tmp_path / f"{version}/model.safetensors")
        assert {name: raw(tensor).numpy().tobytes() for name, tensor in pulled.items()} == {
            name: array.tobytes() for name, (_, array) in replayed.items()
        }
    assert version == 2


@pytest.mark.parametrize("on_device", [False, True])
def test_every_dtype_is_cut_by_columns_and_reaches_a_whole_follower(tmp_path, monkeypatch, on_device):
    if on_device:
        monkeypatch.setattr(tensors, "is_on_host", lambda _: False)
    trained, served = every_dtype(), perturbed(every_dtype(), 0.5)
    publisher = noria.Publisher(tmp_path, serving_split=lambda _, shape: Cut(5, dim=1) if shape[1:] == (10,) else None)
    with publisher, noria.Follower(tmp_path) as follower:
        for version in range(3):
            trained = perturbed(trained, 0.01, seed=version)
            publisher.publish(trained)
            follower.update(served, wait_for=version)
            assert_same_bits(served, trained)


@pytest.mark.parametrize("has_base", [False, True])
def test_held_shares_give_the_changes_of_a_box_that_no_share_fits(tmp_path, has_base):
    bucket, base = tmp_path / "bucket", tmp_path / "base" if has_base else None
    served = small_model(0 if has_base else 9)
    if base:
        base.mkdir()
        save_file(served, base / "model.safetensors")
    shares = HeldShares(bucket, base, {"columns": ((2, 5), (3, 2)), "stack": ((0, 2, 0), (3, 1, 5))})
    # The second publisher continues the run with another split.
    for versions, split in (
        ((0, 1, 2), serving_split),
        ((3, 4), lambda name, _: Cut(2, dim=0) if name == "rows" else None),
    ):
        publisher = noria.Publisher(bucket, base=base, run_id="run", serving_split=split)
        for version in versions:
            publisher.publish(small_model(version))
            publisher.flush()
            shares.stage(version)
            changes = shares.commit()
            for change in changes:
                if change.positions is None:
                    box = tuple(
                        map(slice, change.offset, map(sum, zip(change.offset, change.values.shape, strict=True)))
                    )
                    served[change.name][box] = change.values
                else:
                    tensors.bits(served[change.name])[change.positions] = tensors.bits(change.values)
            assert_same_bits({"w": served["columns"][2:5, 5:7]}, {"w": small_model(version)["columns"][2:5, 5:7]})
            assert_same_bits({"w": served["stack"][:, 2]}, {"w": small_model(version)["stack"][:, 2]})
            if version == 2:
                assert any(change.positions is not None for change in changes)
                assert not torch.equal(raw(served["columns"][:, :4]), raw(small_model(2)["columns"][:, :4]))


def test_mistakes_in_a_split_name_the_tensor(tmp_path):
    weight = torch.zeros(4, 6)
    for tensor, cut, cause in [
        (weight, Cut(4, dim=1), "cannot be cut evenly"),
        (weight, Cut(0), "cannot have"),
        (weight, Cut(2, dim=-3), "cannot have"),
        (Shard(weight, (8, 6), (4, 0)), None, "24 of the 48 elements"),
        (Shard(weight, (8, 6), (5, 0)), None, r"\[5:9, 0:6\]"),
        (Shard(weight, (8, 6), (0,)), None, "dimensions"),
    ]:
        with pytest.raises(noria.BadInput, match=cause) as error:
            noria.Publisher(tmp_path, serving_split=lambda *_, cut=cut: cut).publish({"wq": tensor})
        assert "wq" in str(error.value) and not list(tmp_path.iterdir())

    with noria.Publisher(tmp_path, serving_split=lambda *_: Cut(2, dim=0)) as publisher:
        publisher.publish({"wq": weight})
    with noria.Follower(tmp_path) as follower, pytest.raises(noria.BadInput, match=r"serving_split.*wq"):
        follower.update({"wq": Shard(torch.zeros(4, 3), (4, 6), (0, 3))}, wait_for=0)


def follow_with_one_part_damaged(bucket):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    live = {"w": Shard(torch.zeros(2, 4), (4, 4), (2 * rank, 0))}
    with noria.Follower(bucket) as follower:
        with pytest.raises(noria.Retryable, match=r"worker 1: .*cut short"):
            follower.update(live, wait_for=0, timeout=3)
        untouched = not live["w"].local.any()
        dist.barrier()
        if rank == 0:
            shutil.copytree(bucket.with_name("sound"), bucket, dirs_exist_ok=True)
        follower.update(live, wait_for=0)
    return untouched, bool(live["w"].local.all())


def test_no_worker_commits_while_another_cannot_verify_its_part(tmp_path):
    with noria.Publisher(tmp_path / "sound", serving_split=lambda *_: Cut(2, dim=0)) as publisher:
        publisher.publish({"w": torch.ones(4, 4)})
    bucket = shutil.copytree(tmp_path / "sound", tmp_path / "bucket")
    (part,) = bucket.rglob("part-00000.bin")
    part.write_bytes(part.read_bytes()[:-1])
    with Ranks([functools.partial(follow_with_one_part_damaged, bucket)] * 2) as ranks:
        assert ranks.result(0) == ranks.result(1) == (True, True)
