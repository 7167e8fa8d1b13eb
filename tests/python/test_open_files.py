"""Under a low limit on open files, sockets leave room for the bucket and the logs, and no sample is lost."""

import contextlib
import subprocess

from clients import NORIA, Client, replica
from runs import ROWS, read_metrics, write_run

from noria import _core


def limited(soft, hard, *arguments):
    return ["prlimit", f"--nofile={soft}:{hard}", *NORIA, *map(str, arguments)]


@contextlib.contextmanager
def server(limit, log, *arguments):
    command = limited(limit, limit, *arguments, "--port=0")
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            yield Client(process.stdout.readline().split()[-1])
        finally:
            process.kill()
    assert "Too many open files" not in log.read_text()


def test_a_run_caps_its_requests_and_waits_for_a_replica_with_a_lower_limit_still(tiny, tmp_path):
    serve = ["serve", tiny, "--bucket", tmp_path / "out/bucket", "--threads=1"]
    with server(96, tmp_path / "replica.log", *serve) as crowded:
        sizes = {"max_inflight_tasks": 4096, "queue_maxsize": 4096, "per_device_train_batch_size": 512}
        config = write_run(
            tmp_path,
            tiny,
            ROWS * 4,
            replicas=[crowded.url],
            eval_dataset="rows.jsonl",
            max_steps=3,
            save_steps=1,
            **sizes,
        )
        done = subprocess.run(limited(128, 384, "train", config), capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        follower = crowded.get("/server_info?config_format=json")["follower"]
    assert (follower["version"], follower["failures"]) == (3, 0)
    assert "limit on open files" in done.stderr
    assert "Too many open files" not in done.stdout + done.stderr + (tmp_path / "out/logs/router.log").read_text()

    steps = read_metrics(tmp_path / "out")
    assert [(r["batch/samples_per_step"], r["sample/dropped_failed_total"]) for r in steps] == [(512, 0)] * 3
    # More than the soft limit allows.
    assert all(128 < record["rollout/inflight_cap"] < 384 / 2 for record in steps)
    assert steps[-1]["requests/failed_total"] > 0, "the replica was never full"
    assert [record["eval/prompts"] for record in read_metrics(tmp_path / "out", "eval/reward")] == [320, 320]


def test_a_router_with_a_lower_limit_than_the_trainers_loses_nothing(tiny, tmp_path):
    with (
        replica(tiny) as upstream,
        server(128, tmp_path / "router.log", "route", "--upstream", upstream.url) as router,
    ):
        options = _core.RolloutOptions()
        options.url, options.max_completion_length, options.max_retries = router.url, 4, 0
        options.groups_per_step, options.max_inflight_tasks = 32, 256
        rollout = _core.Rollout(options)
        for number in range(32):
            rollout.add_prompt(number, [1, 2])
        for _ in range(32):
            group = rollout.take_unscored(120.0)
            assert len(group.completions) == 8
            rollout.score(group.id, [0] * 8, {})
        metrics = rollout.next_batch(120.0).metrics
    assert metrics["requests/completed_total"] == 256 and metrics["requests/failed_total"] > 0
