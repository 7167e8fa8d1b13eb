"""Changes written straight into a worker's parameters, against what its own loaders make of the new checkpoint."""

import pytest
import torch
from noria.sync.held_shares import Changes
from noria.vllm.engine_weights import layout_of
from noria.vllm.placements import NotPlain, bounds, storage_of, trace
from noria.vllm.scatter import Scatter
from sharded_engine import ROWS, WIDTH, Engine, checkpoint, nudge, packed
from weights import assert_same_bits


def scatter_for(engine, weights, packs):
    order = packed(torch.arange(ROWS * WIDTH).view(ROWS, WIDTH)).flatten().argsort().int()
    orders = {storage_of(each): order for each in (engine.sliced_experts, engine.whole_experts) if packs}
    return Scatter(trace(engine, layout_of(weights.items())), orders)


def sparse(name, old, new):
    positions = (old != new).flatten().nonzero().flatten()
    return [Changes(name, tuple(new.shape), positions, new.flatten()[positions], (0,) * new.ndim)]


def in_boxes(name, _, new):
    """Cut where no worker's part ends."""
    if new.ndim == 0:
        return [Changes(name, (), None, new, ())]
    before = (0,) * (new.ndim - 1)
    return [Changes(name, tuple(new.shape), None, new[..., a:b], (*before, a)) for a, b in [(0, 5), (5, None)]]


@pytest.mark.parametrize("describe", [sparse, in_boxes])
@pytest.mark.parametrize(("packs", "dtype"), [(False, torch.bfloat16), (True, torch.bfloat16), (True, torch.float32)])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_write_equals_a_fresh_load_and_nothing_before_it_changes_a_weight(rank, packs, dtype, describe):
    old, new = checkpoint(dtype), checkpoint(dtype)
    nudge(new, 1)
    new["query"][::3, 2] = torch.nan
    engine = Engine(rank, old, packs)
    scatter = scatter_for(engine, old, packs)
    for name, weight in old.items():
        scatter.check(name, weight)
    update = scatter.prepare(change for name in new for change in describe(name, old[name], new[name]))
    assert_same_bits(engine.state_dict(), Engine(rank, old, packs).state_dict())
    scatter.write(update)
    assert_same_bits(engine.state_dict(), Engine(rank, new, packs).state_dict())
    if describe is sparse:
        assert len(update.scatters) == len(engine.state_dict())
        assert update.size < 0.3 * sum(map(torch.numel, engine.parameters()))


def test_a_worker_wants_only_what_its_loaders_read():
    weights = checkpoint()
    wanted = {name: bounds(boxes) for name, boxes in trace(Engine(1, weights), layout_of(weights.items())).items()}
    assert weights.keys() - wanted.keys() == {"expert.0", "expert.1"}
    assert wanted["embedding"] == ((8, 0), (3, 8))
    assert wanted["output"] == wanted["transposed"] == ((0, 6), (8, 6))


def test_a_packing_that_is_not_known_fails_the_check():
    weights = checkpoint()
    with pytest.raises(NotPlain, match="holds stacked otherwise than the model's files do"):
        scatter_for(Engine(0, weights, packs=True), weights, packs=False).check("stacked", weights["stacked"])


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda place, weight: place.copy_(weight[0] + 1), "compute with key"),
        (lambda place, weight: place.copy_(weight[0]).neg_(), "change a weight after copying"),
        (lambda place, weight: place.copy_(weight.flatten()[::4]), "more than copy slices of key"),
        (lambda place, weight: place.copy_(weight.flatten()[4:12]), "more than copy slices of key"),
        (lambda place, weight: place.copy_(weight[0, :1]), "more than copy slices of key"),
        (lambda place, weight: place.clone().copy_(weight[0]), "compute with key"),
        (lambda place, weight: weight.numpy(), "could not be followed"),
    ],
)
def test_a_loader_that_does_more_than_copy_slices_is_refused(load, reason):
    weights = checkpoint()
    engine = Engine(0, weights)
    engine.load_weights = lambda named: load(engine.norm, next(named)[1])
    with pytest.raises(NotPlain, match=reason):
        trace(engine, layout_of([("key", weights["key"])]))
    assert_same_bits(engine.state_dict(), Engine(0, weights).state_dict())
