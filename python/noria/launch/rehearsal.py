"""`python -m noria.launch.rehearsal SHIPPED` opens a launch's inputs as its trainer would, but for the Hub's.

The last line on stderr says what failed, or what could not be tried, or is empty.
"""

import os
import sys
from pathlib import Path

from noria._core import BadInput
from noria.config.settings import Config
from noria.launch.plan import Plan
from noria.task.data import open_dataset
from noria.task.parts import blaming
from noria.task.task import Given, fit_rewards, import_code, prompt_form


def _rehearse(shipped: Path) -> str:
    plan = Plan.read(shipped)
    os.environ.update(plan.env)
    os.chdir((shipped / plan.run_file).parent)
    remarks = []
    for name, config in plan.config().parts().items():
        with blaming(name):
            remarks.append(_open_task(config, plan, shipped))
    return max(remarks)


def _open_task(config: Config, plan: Plan, shipped: Path) -> str:
    sources = [(config.dataset, config.dataset_train_split), (config.eval_dataset, config.dataset_test_split)]
    form = prompt_form(config, Given())
    datasets = [open_dataset(source, split, form) for source, split in sources if source and Path(source).is_file()]
    try:
        functions, factory, *_ = import_code(config, Given())
    except BadInput as error:
        cause = error.__cause__
        if cause is None or isinstance(cause, SyntaxError | NameError):
            raise
        no_module = isinstance(cause, ModuleNotFoundError) and not (plan.packages or config.launch.trainer_image)
        no_file = isinstance(cause, FileNotFoundError) and Path(cause.filename or "/").absolute().is_relative_to(
            shipped
        )
        if no_module or no_file:
            raise BadInput(f"{error}; launch.include ships more files, and launch.packages installs more") from None
        # The job has other packages than this machine, and perhaps a GPU.
        return f"the rewards were not tried, because here {error}"
    fit_rewards(config, functions, datasets, bool(factory))
    return ""


if __name__ == "__main__":
    try:
        print("\n" + " ".join(_rehearse(Path(sys.argv[1]).resolve()).splitlines()), file=sys.stderr)
    except BadInput as error:
        sys.exit("\n" + " ".join(str(error).splitlines()))
