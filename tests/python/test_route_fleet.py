"""`noria route` before many replicas, replicas that are killed, and replicas behind TLS."""

import asyncio
import collections
import contextlib
import functools
import itertools
import random
import re
import ssl
import subprocess
import sys
import urllib.parse

import aiohttp
import prometheus_client
import pytest
import stand_in_replica
import tiny as tiny_models
import trustme
from clients import replica, server_process
from prometheus_client.parser import text_string_to_metric_families
from stand_in_replica import StandIn


def asynchronous(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(test(*arguments, **keywords))

    return run


@pytest.fixture(autouse=True)
def no_secrets(monkeypatch):
    for name in ("NORIA_API_KEY", "NORIA_UPSTREAM_TOKEN", "HF_TOKEN", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)


@contextlib.asynccontextmanager
async def routing(urls, *flags):
    with server_process("route", *(f"--upstream={url}" for url in urls), *flags) as router:
        async with aiohttp.ClientSession(router.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            yield session


async def call(session, path, body=None, status=200, method=None, **options):
    async with session.request(method or ("GET" if body is None else "POST"), path, json=body, **options) as reply:
        assert reply.status == status, await reply.text()
        return await (reply.json() if reply.content_type == "application/json" else reply.text())


async def eventually(condition):
    async with asyncio.timeout(120):
        while not await condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(("replicas", "inflight"), [(2, 128), (2, 384), (3, 128), (3, 384), (16, 128), (16, 384)])
@asynchronous
async def test_groups_land_where_their_prompt_is_and_load_is_even(replicas, inflight):
    rng = random.Random(replicas)
    template = rng.choices(range(1000), k=40)
    prompts = [template + rng.choices(range(1000), k=rng.randrange(3, 60)) for _ in range(max(200, 60 * replicas))]
    requests = iter([{"prompt": prompt, "seconds": rng.uniform(0.02, 0.1)} for prompt in prompts for _ in range(8)])
    async with contextlib.AsyncExitStack() as stack:
        fleet = [await stack.enter_async_context(StandIn().serving()) for _ in range(replicas)]
        session = await stack.enter_async_context(routing(member.url for member in fleet))
        await call(session, "/health")

        async def worker():
            return [(await call(session, "/v1/completions", body))["cached"] for body in requests]

        cached = list(itertools.chain(*await asyncio.gather(*(worker() for _ in range(inflight)))))
    hit_rate, busiest = sum(cached) / len(cached), max(len(member.posts) for member in fleet) * replicas / len(cached)
    print(f"{replicas} replicas, {inflight} in flight: {hit_rate:.1%} found their prompt, busiest {busiest:.3f}")
    assert hit_rate >= 0.87
    assert busiest <= 1.1


class Trainer:
    """Keeps requests open on its newest adapter, and publishes versions with the calls that TRL makes."""

    def __init__(self, session, request):
        self.session, self.request = session, request
        self.version = 0
        self.answers = []
        self.stopping = False

    async def publish(self, path):
        await call(self.session, "/pause?mode=keep&clear_cache=false", {})
        await call(self.session, "/v1/load_lora_adapter", {"lora_name": f"v{self.version + 1}", "lora_path": str(path)})
        await call(self.session, "/resume", {})
        self.version += 1
        if self.version > 3:
            await call(self.session, "/v1/unload_lora_adapter", {"lora_name": f"v{self.version - 3}"})

    async def generate(self):
        while not self.stopping:
            version = self.version
            async with self.session.post("/v1/completions", json={"model": f"v{version}", **self.request()}) as reply:
                assert reply.status == 200, await reply.text()
                self.answers.append((version, int(reply.headers["x-proxy-upstream"]), await reply.json()))

    @contextlib.asynccontextmanager
    async def generating(self, inflight):
        async with asyncio.TaskGroup() as tasks:
            for _ in range(inflight):
                tasks.create_task(self.generate())
            yield tasks
            self.stopping = True

    async def wait_until_busy(self, index):
        """Until that replica has answered again and has requests open."""
        known = len(self.answers)

        async def busy():
            inflight = (await call(self.session, "/proxy/stats"))["upstreams"][index]["inflight"]
            return inflight and any(upstream == index for _, upstream, _ in self.answers[known:])

        await eventually(busy)

    async def retries(self):
        return int(re.search(r"^noria:router_retries_total (\d+)", await call(self.session, "/metrics"), re.M)[1])


@asynchronous
async def test_replicas_killed_amid_requests_and_syncs_lose_nothing(tmp_path):
    rng = random.Random(0)
    with contextlib.ExitStack() as stack:

        async def start(port=0):
            command = [sys.executable, stand_in_replica.__file__, str(port)]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process, (await asyncio.to_thread(process.stdout.readline)).strip()

        fleet = [await start() for _ in range(3)]
        async with routing(url for _, url in fleet) as session:
            trainer = Trainer(session, lambda: {"prompt": [rng.random()], "seconds": rng.uniform(0.05, 0.15)})

            async def publish():
                path = tmp_path / str(trainer.version + 1)
                path.write_text(f"weights {trainer.version + 1}")
                await trainer.publish(path)

            async def keep_publishing():
                while not trainer.stopping:
                    await publish()
                    await asyncio.sleep(rng.uniform(0.05, 0.2))

            await publish()
            async with trainer.generating(48) as tasks:
                tasks.create_task(keep_publishing())
                for index in (0, 1, 2, 0, 1):
                    await trainer.wait_until_busy(index)
                    process, url = fleet[index]
                    process.kill()
                    process.wait()
                    fleet[index] = await start(urllib.parse.urlsplit(url).port)
                    await trainer.wait_until_busy(index)
                    async with aiohttp.ClientSession(url) as direct:
                        posts = await call(direct, "/posts")
                    assert "v1/load_lora_adapter" in posts[: posts.index("v1/completions")]
            retries = await trainer.retries()
    print(f"{len(trainer.answers)} requests over {trainer.version} versions and 5 kills, {retries} sent again")
    assert retries > 0
    assert all(answer["weights"] == f"weights {version}" for version, _, answer in trainer.answers)


@asynchronous
async def test_a_killed_and_restarted_real_replica_answers_with_the_right_weights(tiny, tmp_path):
    adapters = [tiny_models.make_adapter(tiny, tmp_path / str(seed), seed) for seed in (1, 2)]
    prompts = itertools.cycle([5, 6, token] for token in range(10, 22))
    fields = {"max_tokens": 24, "temperature": 0, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    serve = ["serve", tiny, "--served-model-name=base", "--threads=1"]
    with (
        replica(tiny) as second,
        replica(tiny) as third,
        server_process(*serve) as first,
        contextlib.ExitStack() as later,
    ):
        async with routing([first.url, second.url, third.url]) as session:
            trainer = Trainer(session, lambda: {"prompt": next(prompts), **fields})
            await trainer.publish(adapters[0])
            async with trainer.generating(12):
                await trainer.wait_until_busy(0)
                first.process.kill()
                first.process.wait()
                await trainer.publish(adapters[1])
                # Requests are held meanwhile, which leaves the processor to the replica that is starting.
                await call(session, "/pause?mode=keep", {})
                again = later.enter_context(server_process(*serve, port=urllib.parse.urlsplit(first.url).port))
                await call(session, "/health")
                await eventually(lambda: asyncio.to_thread(lambda: len(again.get("/v1/models")["data"]) == 3))
                assert again.get("/is_paused") == {"is_paused": True}
                await call(session, "/resume", {})
                await trainer.wait_until_busy(0)

    models = [tiny_models.load(tiny, adapter) for adapter in adapters]
    expected = functools.cache(lambda model, prompt, ids: tiny_models.logprobs(model, list(prompt), list(ids)))
    for version, _, answer in trainer.answers:
        choice = answer["choices"][0]
        reference = expected(models[version - 1], tuple(choice["prompt_token_ids"]), tuple(choice["token_ids"]))
        tiny_models.assert_same(choice["logprobs"]["token_logprobs"], reference, tolerance=1e-4)
    served = collections.Counter((version, upstream) for version, upstream, _ in trainer.answers)
    assert served[1, 0] and served[2, 0]


def tls_for(authority, name, server_names=None):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    if server_names is not None:
        context.sni_callback = lambda _socket, server_name, _context: server_names.add(server_name)
    return context


@pytest.fixture
def authority(monkeypatch, tmp_path):
    trusted = trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return trusted


@pytest.mark.parametrize(("host", "server_name"), [("localhost", "localhost"), ("127.0.0.1", None)])
@asynchronous
async def test_reaches_an_https_replica_with_its_token_and_demands_its_own_key(
    monkeypatch, authority, host, server_name
):
    monkeypatch.setenv("NORIA_UPSTREAM_TOKEN", "for-replicas\n")
    monkeypatch.setenv("NORIA_API_KEY", "for-clients")
    names = set()
    tls = tls_for(authority, host, names)
    async with (
        StandIn("for-replicas").serving(prefix="/job/7", tls=tls, keepalive_timeout=0.02) as member,
        routing([member.url.replace("127.0.0.1", host)]) as session,
    ):
        await call(session, "/health")
        for path in ("/v1/models", "/metrics", "/proxy/stats", "/proxy/upstreams"):
            assert await call(session, path, status=401) == {"error": "Unauthorized"}
        session.headers["authorization"] = "Bearer for-clients"
        prompt = list(range(50_000))
        answers = await asyncio.gather(*(call(session, "/v1/completions", {"prompt": prompt}) for _ in range(8)))
        assert sum(answer["cached"] for answer in answers) == 7
        await asyncio.sleep(0.1)  # The replica closes its idle connections.
        events = await call(session, "/v1/completions", {"prompt": prompt[:5000], "stream": True})
        assert events == "".join(f"data: {token}\n\n" for token in prompt[:5000])
    assert names == {server_name}


@asynchronous
async def test_sends_nothing_to_a_replica_whose_certificate_is_wrong(authority):
    async with (
        StandIn().serving(tls=tls_for(trustme.CA(), "127.0.0.1")) as unknown_authority,
        StandIn().serving(tls=tls_for(authority, "localhost")) as other_address,
        StandIn().serving(tls=tls_for(authority, "other.test")) as other_name,
        StandIn().serving() as plain,
    ):
        urls = [unknown_authority.url, other_address.url, other_name.url.replace("127.0.0.1", "localhost")]
        async with routing([*urls, plain.url.replace("http:", "https:")]) as session:
            message = (await call(session, "/v1/completions", {"prompt": [1]}, status=503))["error"]["message"]
    assert re.search("local issuer.*address mismatch.*ostname mismatch.*handshake failed", message)
    assert not any(member.posts for member in (unknown_authority, other_address, other_name, plain))


@asynchronous
async def test_runs_on_the_reference_proxys_variables_and_keeps_the_hubs_token(monkeypatch, tmp_path):
    async with StandIn("hf_secret").serving() as first, StandIn("hf_secret").serving() as second:
        variables = {"UPSTREAM_URLS": f" {first.url}/, {second.url},", "PROXY_BLOCK_SIZE": 16}
        variables |= {"NORIA_UPSTREAM_TOKEN": "hf_secret"}
        variables |= {"PROXY_MAX_TRACKED_BLOCKS": 3, "PROXY_IMBALANCE": 8, "PROXY_CONN_LIMIT": 0}
        variables |= {"PROXY_LORA_LOAD_TIMEOUT_S": 0.3, "PROXY_LORA_RETRY_S": 2, "PROXY_STATS_EVERY_S": 60}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        async with routing([]) as session:
            for token in range(6):
                await call(session, "/v1/completions", {"prompt": [token]})
            await call(session, "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(tmp_path / "no")}, 504)
            stats = await call(session, "/proxy/stats")
        assert [upstream["url"] for upstream in stats["upstreams"]] == [first.url, second.url]
        assert stats["router"] == {"routed": 6, "affinity": 0, "spilled": 0, "unmatched": 6, "tracked_blocks": 3}

        # These are not Hugging Face's hosts, however they are named.
        monkeypatch.delenv("NORIA_UPSTREAM_TOKEN")
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        for flags in ([], [first.url]):
            async with routing(flags) as session:
                assert "Unauthorized" in (await call(session, "/v1/models", status=503))["error"]["message"]


@asynchronous
async def test_an_allowed_replica_is_added_and_gets_the_token(monkeypatch):
    monkeypatch.setenv("NORIA_UPSTREAM_TOKEN", "secret")
    async with (
        StandIn("secret").serving() as first,
        StandIn("secret").serving() as added,
        routing([first.url], "--allow-upstream=http://127.0.0.[0-9]*") as session,
    ):
        await call(session, "/proxy/upstreams", {"url": added.url.replace("127.0.0.1", "localhost")}, 403)
        await call(session, "/proxy/upstreams", {"url": added.url})
        await call(session, "/proxy/upstreams", {"url": first.url}, method="DELETE")
        await call(session, "/v1/completions", {"prompt": [1]})
    assert (first.posts, added.posts) == ([], ["v1/completions"])


@asynchronous
async def test_metrics_hold_every_replicas_figures_as_prometheus_and_trl_read_them():
    async with StandIn().serving() as first, StandIn().serving() as second, routing([first.url, second.url]) as session:
        for number, member in enumerate((first, second), 1):
            where = {"labelnames": ["model_name"], "registry": member.registry}
            for name, value in {"num_requests_waiting": 3 * number, "kv_cache_usage_perc": number / 4}.items():
                prometheus_client.Gauge(f"vllm:{name}", "A gauge.", **where).labels('a "b} c').set(value)
            prometheus_client.Counter("vllm:num_preemptions", "A counter.", **where).labels("m").inc(number)
            prometheus_client.Histogram("vllm:latency_seconds", "Times.", registry=member.registry).observe(number)
            prometheus_client.Gauge("process_open_fds", "Not about the fleet.", registry=member.registry)
        await call(session, "/health")
        await call(session, "/v1/completions", {"prompt": [1]})
        text = await call(session, "/metrics")

    listed = list(text_string_to_metric_families(text))
    families = {family.name: family for family in listed}
    assert len(families) == len(listed)
    assert "process_open_fds" not in families

    def values(family, suffix=""):
        samples = [sample for sample in families[family].samples if sample.name == family + suffix]
        return {sample.labels.get("upstream"): sample.value for sample in samples}

    assert values("vllm:num_preemptions", "_total") == {first.url: 1, second.url: 2}
    assert values("vllm:latency_seconds", "_sum") == {first.url: 1, second.url: 2}
    assert families["vllm:latency_seconds"].type == "histogram"
    assert families["vllm:num_requests_waiting"].samples[0].labels["model_name"] == 'a "b} c'
    assert values("noria:router_upstream_up") == {first.url: 1, second.url: 1}
    assert values("noria:router_answers", "_total") == {None: 1}
    assert values("noria:router_fleet_requests_waiting") == {None: 9}
    assert values("noria:router_fleet_kv_cache_usage_max") == {None: 0.5}
    assert re.findall(r"^vllm:kv_cache_usage_perc\{.*\} (\S+)", text, re.M) == ["0.25", "0.5"]
