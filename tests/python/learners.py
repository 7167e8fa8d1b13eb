"""The transformers learner on its own."""

import torch
from noria.config.file import make_config
from noria.learners.transformers.learner import TransformersLearner
from noria.store.hub import ModelFiles
from noria.sync.tensors import torch_dtype
from tiny import assert_same

from noria import _core


def make_learner(folder, adapter=None, group=None, **settings):
    config = make_config({"model": str(folder), "output_dir": "unused", "max_steps": 10, "device": "cpu"} | settings)
    return TransformersLearner(ModelFiles(str(folder), folder, adapter), config, "cpu", group)


def train(learner, groups, steps=1):
    for _ in range(steps):
        record = learner.compute_gradients(_core.Batch(groups)) | learner.update()
    return record


def save_adapter(learner, folder):
    folder.mkdir()
    for name, content in learner.adapter_files().items():
        (folder / name).write_bytes(content)
    return folder


def tensors_of(raw):
    return {name: torch.tensor(array).view(torch_dtype(dtype)).view(shape) for name, dtype, shape, array in raw}


def assert_all_same(actual, expected, tolerance=2e-5):
    """A tensor that is zero but for rounding, as the gradient of a key's bias is, counts at the others' scale."""
    assert actual.keys() == expected.keys()
    expected = {name: torch.as_tensor(values) for name, values in expected.items()}
    floor = 1e-2 * max(values.abs().max() for values in expected.values())
    for name, values in expected.items():
        found, wanted = (torch.cat([torch.as_tensor(x).flatten(), floor[None]]) for x in (actual[name], values))
        assert_same(found, wanted, tolerance)
