"""`noria report`, as Chromium shows it."""

import json
import os
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from commands import fail, succeed
from playwright.sync_api import expect, sync_playwright
from trl_logs import LIMITS, RUNS, STALENESS, records, write

HOSTILE = "</pre></script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> &amp; {{ 7 * 7 }}"
FIGURES = {
    "reward": 0.5,
    "ratio": 1,
    STALENESS: 1,
    "sync/bytes": 1e6,
    "replicas/0/inflight": 9,
    "replicas/1/inflight": 7,
}
PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs the system's chromium")
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline)


@pytest.fixture
def page(browser):
    """Fails the test if the page reports an error or asks for anything but itself."""
    page, problems = browser.new_page(), []
    page.set_default_timeout(PATIENCE_MS)
    expect.set_options(timeout=PATIENCE_MS)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda r: r.is_navigation_request() or r.url.endswith("/content") or problems.append(r.url))
    yield page
    page.close()
    assert problems == []


@pytest.fixture
def run(tmp_path):
    config = {"model": HOSTILE, "max_inflight_tasks": 128, "queue_maxsize": 512, "replicas": 2}
    (tmp_path / "run.json").write_text(json.dumps({"config": config}))
    write(tmp_path / "metrics.jsonl", records(RUNS[3] | FIGURES | {"perf/step_s": 7.1}))
    fixture = (Path(__file__).parents[1] / "fixtures/samples-v1/samples.jsonl").read_text()
    group = {
        "format_version": 1,
        "step": 9,
        "prompt": HOSTILE,
        "completions": [{"text": HOSTILE + "\ud800", "reward": 0}],
    }
    (tmp_path / "samples.jsonl").write_text(fixture + json.dumps(group) + '\n{"format_version": 1, "st')
    return tmp_path


def plotted(page, title):
    return page.locator(f'[data-title="{title}"]').evaluate("chart => chart.data.map(trace => trace.y)")


def test_the_page_leads_with_the_verdict_and_shows_text_as_text(run, page):
    succeed("report", run)
    page.goto((run / "report.html").as_uri())
    expect(page.locator("main > section").first).to_contain_text("Bottleneck: inflight_cap")
    expect(page.locator("#pipeline .bottleneck h3")).to_have_text("Admission")
    expect(page.locator("#pipeline .waiting h3")).to_have_text("Trainer")
    for title in ("Reward by step", "Reward by time", "Importance ratio", "Staleness", "Queue", "Sync time", "Load"):
        expect(page.locator(f'[data-title="{title}"] path.js-line').first).to_be_visible()
    rewards = [json.loads(line)["reward"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert plotted(page, "Reward by step")[0] == rewards

    assert page.locator("#samples pre").all_text_contents() == [HOSTILE, HOSTILE + "?", "user: 2 + 2 =", "four", "five"]
    assert page.evaluate("window.ran") is None
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


def test_a_long_trl_log_and_an_empty_one(tmp_path, page):
    log = write(tmp_path / "log.jsonl", records(RUNS[2] | {"reward": 0.5}, steps=5000))
    succeed("report", log, "-o", tmp_path / "new/page.html", *LIMITS[2])
    page.goto((tmp_path / "new/page.html").as_uri())
    expect(page.locator("#pipeline .bottleneck h3")).to_have_text("Trainer")
    assert 300 <= len(plotted(page, "Reward by step")[0]) <= 600

    assert "could replace a log" in fail(2, "report", log, "-o", log)
    succeed("report", write(log, []))
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#verdict")).to_contain_text("more steps")


def test_live_follows_the_run_on_loopback(run, page):
    command = [sys.executable, "-m", "noria", "report", run, "--live"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            page.goto(url)
            expect(page.locator("#verdict .label b")).to_have_text("inflight_cap")
            write(run / "metrics.jsonl", records(RUNS[3] | FIGURES, RUNS[5] | FIGURES))
            expect(page.locator("#verdict .label b")).to_have_text("trainer")
            assert len(plotted(page, "Reward by step")[0]) == 80
            assert page.evaluate("window.ran") is None
            for path, host, status in [("/run.json", "localhost", 404), ("/", "other.test", 403)]:
                with pytest.raises(urllib.error.HTTPError, match=str(status)):
                    urllib.request.urlopen(urllib.request.Request(url + path, headers={"Host": host}))
            page.goto("about:blank")
        finally:
            server.kill()
