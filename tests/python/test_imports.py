"""A command needs only the packages that it uses, so it runs on a machine that has no others."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from clients import Client
from trl_logs import LIMITS, RUNS, records, write

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOR_TRAINING = ["pydantic", "datasets", "plotly", "jinja2", "trl"]
FOR_REFERENCE = ["transformers", "peft"]
HEAVY = [*FOR_TRAINING, *FOR_REFERENCE, "torch", "huggingface_hub", "botocore"]
# Newer releases of typer need pydantic themselves, and older ones do not. So typer alone may import what is absent.
PROGRAM = """
import builtins, importlib.util, sys

absent, real_import, real_find = sys.argv.pop(1).split(), builtins.__import__, importlib.util.find_spec

def refusing_import(name, globals=None, locals=None, fromlist=(), level=0):
    package, importer = (module.partition(".")[0] for module in (name, (globals or {}).get("__name__", "")))
    if level == 0 and package in absent and importer not in ("typer", "pydantic", "pydantic_core"):
        raise ModuleNotFoundError(name=package)
    return real_import(name, globals, locals, fromlist, level)

builtins.__import__ = refusing_import
importlib.util.find_spec = lambda name, *rest: None if name in absent else real_find(name, *rest)
from noria.cli import main
main()
"""


def command(absent, *arguments):
    return [sys.executable, "-c", PROGRAM, " ".join(absent), *map(str, arguments)]


def output(absent, *arguments):
    return subprocess.check_output(command(absent, *arguments), text=True)


@contextmanager
def server(absent, *arguments):
    with (
        subprocess.Popen(command(absent, *arguments, "--port=0"), stdout=subprocess.PIPE, text=True) as process,
        ExitStack() as afterwards,
    ):
        afterwards.callback(process.kill)
        yield Client(process.stdout.readline().split()[-1])


def test_the_tools_for_buckets_deltas_and_logs_need_none_of_the_heavy_packages(tmp_path):
    assert "check" in output(HEAVY, "--help")
    assert "are sound" in output(HEAVY, "verify", FIXTURES / "buckets/adapters-1")
    assert "wrote version 1" in output(HEAVY, "pull", FIXTURES / "buckets/adapters-1", "-o", tmp_path / "pulled")
    old, new = (FIXTURES / f"delta/{name}.safetensors" for name in ("old", "new"))
    assert "changed" in output(HEAVY, "delta", "diff", old, new, "-o", tmp_path / "delta")
    log = write(tmp_path / "log.jsonl", records(RUNS[1]))
    assert json.loads(output(HEAVY, "doctor", log, "--json", *LIMITS[1]))["bottleneck"] == "trainer"


def test_a_replica_needs_only_torch_and_the_router_not_even_that(tiny):
    with (
        server([name for name in HEAVY if name != "torch"], "serve", tiny) as replica,
        server(HEAVY, "route", "--upstream", replica.url) as router,
    ):
        assert len(router.choice("ab", max_tokens=3)["token_ids"]) == 3


def test_check_needs_nothing_that_only_training_does():
    assert "Every check passed" in output(FOR_TRAINING, "check", "--no-speed")


@pytest.mark.parametrize(("package", "arguments"), [("pydantic", ["train", "run.toml"]), ("peft", ["check"])])
def test_a_command_names_the_package_that_it_lacks(package, arguments):
    ended = subprocess.run(command([package], *arguments), capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (
        1,
        f"noria: error: this command needs the Python package {package}, which is not installed\n",
    )
