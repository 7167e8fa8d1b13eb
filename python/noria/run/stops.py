"""When a run stops training to evaluate."""

from noria.config.settings import Config
from noria.run.folder import RunFolder
from noria.task.inputs import Inputs


def stops(config: Config) -> list[int]:
    """The steps after which the held-out rows are evaluated."""
    return [*range(0, config.max_steps, config.eval_steps or config.max_steps), config.max_steps]


def evaluation_is_due(inputs: Inputs, folder: RunFolder, step: int) -> bool:
    return bool(inputs.held_out_rows) and step in stops(inputs.config) and not folder.has_evaluation(step)
