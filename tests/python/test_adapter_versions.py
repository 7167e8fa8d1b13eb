"""A name means one set of weights, on every replica and through the router."""

import contextlib
import shutil

import psutil
from clients import replica, server_process
from noria.store.buckets import open_bucket
from tiny import assert_same, load, logprobs, make_adapter, make_model
from trainers import make_trainer, publish_next
from waiting import wait_until

PROMPT = list(range(10, 50))


def assert_sampled_by(choice, model):
    assert_same(choice["logprobs"]["token_logprobs"], logprobs(model, choice["prompt_token_ids"], choice["token_ids"]))


def test_an_adapter_flips_the_answer_on_every_route(tiny, tmp_path):
    adapter = make_adapter(tiny, tmp_path / "adapter")
    model, bucket = load(tiny, adapter), str(tmp_path / "bucket")
    trainer = make_trainer(tiny, adapter)
    trainer.connect(open_bucket(bucket), str(tiny), 8)
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(replica(tiny, bucket=bucket)) for _ in range(2)]
        router = stack.enter_context(server_process("route", *(f"--upstream={each.url}" for each in replicas)))
        trainer.publish(1)
        names = {wait_until(lambda each=each: each.versions().get(1)) for each in replicas}
        assert len(names) == 1
        assert router.load("by-path", adapter)[0] == 200
        for server in [*replicas, router]:
            base = server.choice(PROMPT, temperature=0)
            assert_sampled_by(base, load(tiny))
            for name in (*names, "by-path", "latest"):
                flipped = server.choice(PROMPT, temperature=0, model=name)
                assert flipped["token_ids"] != base["token_ids"]
                assert_sampled_by(flipped, model)
            assert server.post("/v1/completions", {"prompt": PROMPT, "model": "unknown"})[0] == 404

        assert replicas[1].load("on-one", adapter)[0] == 200
        for length in range(1, 9):
            assert_sampled_by(router.choice([length] * length, model="on-one"), model)


def test_latest_is_the_newest_version_and_never_a_model_outside_the_run(tiny, tmp_path):
    trainer, bucket = make_trainer(tiny), str(tmp_path / "bucket")
    with replica(tiny, bucket=bucket) as server, server_process("route", f"--upstream={server.url}") as router:
        for each in (server, router):
            status, reply = each.post("/v1/completions", {"prompt": PROMPT, "model": "latest"})
            assert (status, "no version of its run yet" in reply["error"]["message"]) == (503, True)
        trainer.connect(open_bucket(bucket), str(tiny), 8)
        for _ in range(3):
            version = publish_next(trainer)
            name = wait_until(lambda version=version: router.versions().get(version))
            for each in (server, router):
                reply = each.finish(each.begin(PROMPT, model="latest", max_tokens=1))
                assert (reply["model"], reply["choices"][0]["token_versions"]) == (name, [version])


def test_a_reused_name_never_meets_the_old_cache(tiny, tmp_path):
    a, b = make_adapter(tiny, tmp_path / "a", 1), make_adapter(tiny, tmp_path / "b", 2)
    with replica(tiny) as server:
        server.load("name", a)
        server.choice(PROMPT, model="name")
        assert server.load("name", b)[0] == 400
        assert server.load("name", b, load_inplace=True)[0] == 200
        assert_sampled_by(server.choice(PROMPT, model="name"), load(tiny, b))
        server.post("/v1/unload_lora_adapter", {"lora_name": "name"})
        server.load("name", a)
        assert_sampled_by(server.choice(PROMPT, model="name"), load(tiny, a))


def test_an_evicted_adapter_is_read_again_unless_its_files_changed(tiny, tmp_path):
    a, b = make_adapter(tiny, tmp_path / "a", 1), make_adapter(tiny, tmp_path / "b", 2)
    with replica(tiny, max_loras=1) as server:
        server.load("a", a)
        server.load("b", b)
        assert_sampled_by(server.choice(PROMPT, model="a"), load(tiny, a))
        shutil.copytree(a, b, dirs_exist_ok=True)
        status, reply = server.post("/v1/completions", {"prompt": PROMPT, "model": "b"})
        assert (status, "have changed" in reply["error"]["message"]) == (500, True)


def test_a_request_that_outlives_its_version_ends_on_it(tmp_path):
    folder = make_model(tmp_path / "model", "llama", max_position_embeddings=2048)
    trainer, bucket = make_trainer(folder, learning_rate=0.05), str(tmp_path / "bucket")
    trainer.connect(open_bucket(bucket), str(folder), 2)
    with replica(folder, bucket=bucket, max_loras=3) as server:
        publish_next(trainer)
        trainer.save(tmp_path / "first")
        name = wait_until(lambda: server.versions().get(1))
        request = server.begin(PROMPT, model=name, n=8, max_tokens=1500)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 0)
        server.post("/pause?mode=keep")
        assert server.metric("vllm:generation_tokens_total") < 8 * 1500
        for _ in range(7):
            version = publish_next(trainer)
            wait_until(lambda version=version: version in server.versions())
        server.post("/resume")

        assert server.versions().keys() == {0, 6, 7, 8}
        assert server.post("/v1/completions", {"prompt": PROMPT, "model": name})[0] == 404
        choice = server.finish(request)["choices"][0]
        assert choice["token_versions"] == [1] * 1500
        assert_sampled_by(choice, load(folder, tmp_path / "first"))


def test_memory_and_disk_stay_flat_over_500_versions(tiny, tmp_path):
    trainer, bucket = make_trainer(tiny, lora_r=64), tmp_path / "bucket"
    trainer.connect(open_bucket(str(bucket)), str(tiny), 4)
    usage = {}
    with server_process("serve", tiny, "--bucket", bucket, "--max-loras=3") as server:
        while (version := publish_next(trainer)) <= 500:
            name = wait_until(lambda version=version: server.versions().get(version))
            assert server.choice(PROMPT * 5, model=name, max_tokens=1)["token_versions"] == [version]
            if version in (50, 500):
                disk = sum(path.stat().st_size for path in bucket.rglob("*.safetensors"))
                usage[version] = (len(server.versions()), disk, psutil.Process(server.process.pid).memory_info().rss)
    assert usage[500][:2] == usage[50][:2]
    # Keeping the adapters would add 180 MB, and their cached prompts 36 MB.
    assert usage[500][2] - usage[50][2] < 12e6
