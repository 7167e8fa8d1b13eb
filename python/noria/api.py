"""Training from Python."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    dataset: Iterable[Mapping[str, Any]] | None = None,
    eval_dataset: Iterable[Mapping[str, Any]] | None = None,
    reward_funcs: Callable[..., Any] | str | Sequence[Callable[..., Any] | str] | None = None,
    environment_factory: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    agent: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    resume: bool = False,
    resume_from: int | None = None,
) -> Path:
    """Does what `noria train` does, and returns the folder of the trained adapter or model.

    Under torchrun every rank calls it. Only rank 0 reads the data, runs the rewards and writes. Called from the
    main thread of a program that has no handler for SIGTERM, it answers that with a checkpoint and SystemExit.

    Args:
        config: A TOML file, or its keys and values.
        dataset: Rows with a `prompt`: a list, a `datasets.Dataset` or an iterable, even an endless one.
            Replaces the config's.
        eval_dataset: Held-out rows, likewise.
        reward_funcs: Functions with TRL's signature, sync or async. From the main thread, they run on it.
            Or reward models, as objects, Hub ids or folders.
        environment_factory: Makes an environment as in TRL, or maps the `environment` column to such factories.
        tools: Functions that the model may call, with type hints and a docstring.
        agent: Plays an episode through the OpenAI API at `base_url`, with `api_key` and `model`; returns its reward.
        resume: Continue the bucket's run from its newest checkpoint, or start it if the bucket is empty.
        resume_from: Continue it from the checkpoint of this step.

    Raises:
        BadInput: A setting, file or row is wrong. Nothing has been written.
        Error: The run failed. Its last step, if any, is saved as a checkpoint.
    """
    from noria.config.file import load_config, make_config
    from noria.machine import torchrun
    from noria.run.start import prepare
    from noria.task.task import Given

    settings = make_config(config) if isinstance(config, Mapping) else load_config(Path(config))
    if torchrun.rank() > 0:
        from noria.run.ranks import assist

        assist(settings)
        return settings.weights_folder

    start = prepare(
        settings, Given(dataset, eval_dataset, reward_funcs, environment_factory, tools, agent), resume, resume_from
    )

    from noria.run.run import run

    return run(start)
