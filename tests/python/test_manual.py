"""The manual, used as a reader would."""

import re
import shlex
from pathlib import Path

import pytest
from commands import succeed
from runs import read_metrics
from tiny import QUICKSTART_MODEL, load

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_page_on_your_own_task_works_as_written(tiny, tmp_path, monkeypatch):
    """But for the model, which is tiny here."""
    monkeypatch.chdir(tmp_path)
    rewards, program = blocks("your-task.md", "python")
    Path("questions.csv").write_text(*blocks("your-task.md", "csv"))
    Path("rewards.py").write_text(rewards)
    Path("run.toml").write_text(blocks("your-task.md", "toml")[0].replace(QUICKSTART_MODEL, str(tiny)))
    for line in blocks("your-task.md", "sh")[0].splitlines():
        succeed(*shlex.split(line, comments=True)[1:])
    assert len(read_metrics(Path("runs/capitals"))) == 12
    load(tiny, "runs/capitals/adapter")
    load("merged")

    names = {}
    exec(program.replace(QUICKSTART_MODEL, str(tiny)), names)
    load(tiny, names["adapter"])


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in headings], anchor
