"""`objective = "distill"`: its gradient beside autograd's, whole runs, and teachers that cannot be used."""

import contextlib
import http.server
import json
import threading

import pytest
import torch
from call_models import tokenizer_of
from clients import replica, server_process
from commands import fail, succeed
from runs import LEARNERS, ROWS, lower_half, read_metrics, settings, write_run
from tiny import load, logprobs, make_adapter, make_model, make_tokenizer

import noria

KEY = "teachers-secret"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("teacher"), "qwen3")


@pytest.fixture
def distill(tiny, tmp_path):
    """The settings of a run whose replica is in this process."""
    with replica(tiny, served_model_name=str(tiny), max_loras=8) as student:
        small = {"per_device_train_batch_size": 8, "replicas": [student.url]}
        yield settings(tiny, tmp_path / "out", objective="distill", **small)


@pytest.mark.parametrize("trainer", LEARNERS)
def test_each_tokens_advantage_is_the_teachers_logprob_less_the_samplers(
    tiny, teacher, distill, tmp_path, monkeypatch, trainer
):
    seen, adapter = [], make_adapter(tiny, tmp_path / "adapter")

    def watch(prompts, completion_ids, **_):
        seen.extend(zip(make_tokenizer()(prompts).input_ids, completion_ids, strict=True))
        return list(range(len(prompts)))

    monkeypatch.setenv("NORIA_TEACHER_TOKEN", KEY)
    with replica(teacher, text=True, api_key=KEY) as server:
        changes = {"model": str(adapter), "teacher_model": server.url, "trainer": trainer, "temperature": 0.7}
        noria.train(distill | changes | {"max_steps": 1, "max_staleness": 0}, dataset=ROWS, reward_funcs=watch)
    student, taught = load(tiny, adapter), load(teacher)
    own = torch.cat([logprobs(student, *sample, temperature=0.7) for sample in seen])
    advantages = (torch.cat([logprobs(taught, *sample) for sample in seen]) - own).detach()
    (-advantages * own).mean().backward()
    norm = torch.cat([weight.grad.flatten() for weight in student.parameters() if weight.requires_grad]).norm()
    (record,) = read_metrics(tmp_path / "out")
    assert len(seen) == 8 and record["reward"] == 1.5
    assert record["loss"] == pytest.approx(-advantages.mean().item(), rel=1e-4)
    assert record["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert record["tokens/trained_total"] == len(own)


def test_a_student_that_is_its_own_teacher_has_no_kl_on_any_branch_of_an_episode(tiny, distill, tmp_path):
    import openai

    def agent(base_url, api_key, model, letter):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            said = [{"role": "user", "content": letter}]
            said += [client.chat.completions.create(model=model, messages=said).choices[0].message, *said]
            client.chat.completions.create(model=model, messages=said)
            client.chat.completions.create(model=model, messages=[{"role": "user", "content": "afresh"}])

    with replica(tiny, text=True) as server, server_process("route", "--upstream", server.url) as router:
        changes = {"teacher_model": router.url, "max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2}
        noria.train(distill | changes, dataset=ROWS, agent=agent)
    (record,) = read_metrics(tmp_path / "out")
    assert record["rollout/branches_mean"] >= 2 and record["tokens/trained_total"] > 0
    assert abs(record["teacher_kl"]) < 1e-5 and record["grad_norm"] < 1e-4


def test_a_run_serves_an_adapter_as_its_teacher_restarts_it_and_learns(tiny, distill, tmp_path, capsys, new_children):
    rows = [row | {"completion": {"x": "AAAA", "y": "    "}[row["letter"]]} for row in ROWS]
    taught = noria.train(settings(tiny, tmp_path / "teacher", objective="sft", max_steps=40), dataset=rows)
    killed = []

    def kill_the_teacher(completions, trainer_state, **_):
        if trainer_state.global_step >= 2 and not killed:
            killed.extend(child for child in new_children() if "--served-model-name=teacher" in child.cmdline())
            killed[0].kill()
        return [0] * len(completions)

    changes = {"teacher_model": str(taught), "max_steps": 100, "per_device_train_batch_size": 32, "max_staleness": 1}
    given = {"dataset": ROWS, "eval_dataset": ROWS[:16], "reward_funcs": [lower_half, kill_the_teacher]}
    adapter = noria.train(distill | changes, **given)
    steps, evaluations = read_metrics(tmp_path / "out"), read_metrics(tmp_path / "out", "eval/reward")
    assert killed and steps[-1]["tokens/failed_total"] == 0 and not new_children()
    assert steps[-1]["teacher_kl"] < steps[0]["teacher_kl"] / 2 and "  teacher KL " in capsys.readouterr().out
    assert evaluations[0]["eval/reward"] < 0.8 < evaluations[-1]["eval/reward"]

    with replica(tiny, served_model_name=str(tiny), max_loras=8) as student:
        noria.train(settings(adapter, tmp_path / "grpo", max_steps=1, replicas=[student.url]), **given)
    assert read_metrics(tmp_path / "grpo", "eval/reward")[0]["eval/reward"] == evaluations[-1]["eval/reward"]


def test_without_rewards_the_kl_is_held_out_and_a_run_resumes(tiny, teacher, distill, tmp_path):
    with replica(teacher, text=True) as server:
        changes = {"teacher_model": f"{server.url}/v1#base", "reward_funcs": [], "eval_dataset": "rows.jsonl"}
        run = write_run(tmp_path, tiny, **{k: v for k, v in (distill | changes).items() if k != "model"})
        succeed("train", run, "--set=max_steps=2", "--set=num_generations=1")
        succeed("train", run, "--set=max_steps=3", "--set=num_generations=1", "--resume")
    steps, evaluations = read_metrics(tmp_path / "out"), read_metrics(tmp_path / "out", "eval/teacher_kl")
    assert [record["step"] for record in steps] == [1, 2, 3] and [r["step"] for r in evaluations] == [0, 2, 3]
    assert all(record["reward"] == pytest.approx(-record["teacher_kl"]) for record in steps)
    assert all(record["eval/reward"] == pytest.approx(-record["eval/teacher_kl"]) for record in evaluations)
    assert evaluations[0]["eval/teacher_kl"] > 0
    succeed("report", tmp_path / "out")
    assert "KL from the teacher" in (tmp_path / "out/report.html").read_text()


def test_a_teacher_with_another_vocabulary_or_a_key_in_its_url_is_refused(tiny, tmp_path):
    other = tokenizer_of("qwen3")
    folder = make_model(tmp_path / "other", "llama", vocab_size=len(other))
    other.save_pretrained(folder)
    run = write_run(tmp_path, tiny, objective="distill")
    assert "needs a teacher_model" in fail(2, "train", run, "--dry-run")
    complaint = fail(2, "train", run, "--dry-run", f"--set=teacher_model={folder}")
    assert "another vocabulary" in complaint and "token 0, '<eos>', which is not one of its tokens" in complaint
    complaint = fail(2, "train", run, "--dry-run", f"--set=teacher_model=http://me:{KEY}@127.0.0.1:1")
    assert "NORIA_TEACHER_TOKEN" in complaint and KEY not in complaint
    with replica(folder, text=True) as server:
        assert "another vocabulary" in fail(2, "train", run, f"--set=teacher_model={server.url}")
        assert "serves ['base']" in fail(2, "train", run, f"--set=teacher_model={server.url}#absent")
    with replica(tiny, text=True, api_key=KEY) as server:
        assert "NORIA_TEACHER_TOKEN" in fail(2, "train", run, f"--set=teacher_model={server.url}")


@contextlib.contextmanager
def failing(server, fault):
    """Stands before a teacher, and fails after the check of its vocabulary and one step's groups."""
    calls, ended = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, server.get(self.path))

        def do_POST(self):
            calls.append(body := self.rfile.read(int(self.headers["Content-Length"])).decode())
            if len(calls) <= 5:
                self.answer(*server.post(self.path, body))
            elif fault == "stalls":
                ended.wait()
            else:
                self.answer(500, {"error": f"cannot serve {self.headers['Authorization']}"})

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            ended.set()
            proxy.shutdown()


@pytest.mark.parametrize(("fault", "cause"), [("breaks", "cannot serve Bearer ***"), ("stalls", "")])
def test_a_teacher_that_fails_for_good_ends_the_run_with_a_checkpoint(
    teacher, distill, tmp_path, monkeypatch, capfd, fault, cause
):
    monkeypatch.setenv("NORIA_TEACHER_TOKEN", KEY)
    with replica(teacher, text=True) as server, failing(server, fault) as url, pytest.raises(noria.Error) as failure:
        changes = {"teacher_model": url, "reward_timeout": 3.0, "max_steps": 50, "max_staleness": 0}
        noria.train(distill | changes | {"num_generations": 2}, dataset=ROWS)
    message, out = str(failure.value), tmp_path / "out"
    assert "have failed for the last" in message and "teacher_model" in message and cause in message
    assert (out / "checkpoint-1").exists()
    files = [file.read_bytes() for file in out.rglob("*") if file.is_file()]
    assert KEY not in message + str(capfd.readouterr()) and not any(KEY.encode() in file for file in files)
