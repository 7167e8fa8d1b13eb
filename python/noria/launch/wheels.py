"""Wheels of the Noria that is running, which save a job from building it."""

import csv
import io
import zipfile
from importlib import metadata
from pathlib import Path

from noria._core import BadInput
from noria.launch import source

# What an installer adds to a wheel's .dist-info, or writes anew.
_INSTALLERS_OWN = {"INSTALLER", "REQUESTED", "RECORD", "direct_url.json", "uv_cache.json"}


def find_wheels(scratch: Path) -> list[Path]:
    """The wheel that this Noria was installed from, put together again in `scratch`, or those in its checkout's dist/.

    Only wheels that carry their libraries count, since a job's system has none of them.
    """
    if (source.PACKAGE.parent / "noria.libs").is_dir():
        return [_repack(metadata.distribution("noria"), scratch)]
    return current_wheels(source.PACKAGE.parents[1] / "dist") if source.PACKAGE.parent.name == "python" else []


def current_wheels(folder: Path) -> list[Path]:
    """Those that `make wheel` built from this very source."""
    wanted = source.fingerprint()
    return [wheel for wheel in sorted(folder.glob("noria-*+torch*-manylinux*.whl")) if _fingerprint(wheel) == wanted]


def _fingerprint(wheel: Path) -> str:
    try:
        with zipfile.ZipFile(wheel) as files:
            package = zipfile.Path(files, "noria/")
            return source.fingerprint_of(source.files_of(package, package / "_source"))
    except (zipfile.BadZipFile, ValueError) as error:
        raise BadInput(f"{wheel} is damaged, so delete it or run `make wheel` again: {error}") from None


def _repack(installed: metadata.Distribution, folder: Path) -> Path:
    about = (installed.read_text("WHEEL") or "").splitlines()
    tag = next(line.removeprefix("Tag: ") for line in about if line.startswith("Tag: "))
    info = f"noria-{installed.version}.dist-info"
    wheel = folder / f"noria-{installed.version}-{tag}.whl"
    record = io.StringIO()
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as files:
        for file in installed.files or []:
            added = file.suffix == ".pyc" or (file.parts[0] == info and file.name in _INSTALLERS_OWN)
            if file.parts[0] in ("noria", "noria.libs", info) and file.hash and not added:
                files.write(file.locate(), file.as_posix())
                csv.writer(record).writerow([file.as_posix(), f"{file.hash.mode}={file.hash.value}", file.size])
        files.writestr(f"{info}/RECORD", f"{record.getvalue()}{info}/RECORD,,\r\n")
    return wheel
