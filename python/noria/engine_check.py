"""Whether the engine can run here, asked before a mismatch can show as a missing symbol or a crash."""

from importlib import metadata, util
from pathlib import Path

from noria._core import BadInput

_REBUILD = (
    "pip install scikit-build-core nanobind 'cuda-toolkit[nvcc,nvvm,crt,cccl]' && "
    "pip install --no-build-isolation --no-deps --force-reinstall ."
)


def check_engine() -> None:
    module = util.find_spec("noria._engine")
    if not module or not module.origin:
        raise BadInput("this Noria was built with NORIA_ENGINE=OFF, so it cannot train or run its own replica")
    built_for = Path(module.origin).with_name("_engine.torch").read_text(encoding="utf-8")
    try:
        installed = metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise BadInput(f"Noria's engine needs torch: pip install 'torch=={built_for}.*'") from None
    if installed.split(".")[:2] != built_for.split("."):
        raise BadInput(
            f"Noria's engine was built for torch {built_for}, and this is torch {installed}. Either "
            f"pip install 'torch=={built_for}.*', install a wheel of Noria for this torch, or rebuild it in Noria's "
            f"source folder: {_REBUILD}"
        )
