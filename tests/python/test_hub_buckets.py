"""hf:// buckets, against stand-ins: through the S3 gateway, and through the real huggingface_hub and Xet client."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from commands import fail
from noria.config.file import load_config, make_config
from noria.fleet.adapters import AdapterLoader
from noria.fleet.checks import objects_folder
from noria.store.buckets import Access, bucket_access
from noria.store.hub_room import check_room
from places import PART_BYTES, make_place
from runs import settings, write_run
from stand_ins import Hub, Response, Server, save_login

from noria import BadInput, Retryable, _core


@pytest.fixture
def place(request, tmp_path, monkeypatch):
    with make_place(getattr(request, "param", "hub"), request, tmp_path, monkeypatch) as place:
        yield place


def always(request):
    return True


def is_resolve(request):
    return "/resolve/" in request.path


@pytest.mark.parametrize(("place", "requests"), [("gateway", 2), ("hub", 1)], indirect=["place"])
def test_credentials_do_not_follow_a_redirect(place, requests):
    place.write("key", bytes(PART_BYTES + 1))
    assert len(place.open().get("key")) == PART_BYTES + 1
    assert len(place.server.cdn.requests) == requests
    for request in place.server.cdn.requests:
        assert not [name for name in request.headers if name.lower().startswith(("authorization", "x-amz-"))]


@pytest.mark.parametrize("place", ["gateway"], indirect=True)
def test_a_refusal_by_the_cdn_is_retried_and_its_address_kept_secret(place, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    place.write("key", b"x")
    bucket = place.open()
    place.server.cdn.intercept(lambda _: True, Response(403), times=3)
    with pytest.raises(Retryable, match="redirects to answers HTTP 403") as failure:
        bucket.get("key")
    assert "cdn-secret" not in str(failure.value)
    assert bucket.get("key") == b"x"


def test_keys_for_aws_are_not_sent_to_hugging_face(place, monkeypatch):
    monkeypatch.setenv("NORIA_HF_S3_ENDPOINT", place.server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAFORAMAZON")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    assert bucket_access(place.url) == Access()
    place.open()
    assert {request.headers["Authorization"] for request in place.server.requests} == {f"Bearer {Hub.TOKEN}"}


def test_a_wrong_token_a_missing_bucket_and_a_read_only_token_fail_at_once(place, monkeypatch):
    assert "does not exist" in fail(2, "verify", "hf://buckets/user/absent")
    assert "hf://buckets/NAMESPACE/NAME" in fail(2, "verify", "hf://user/runs")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    message = fail(2, "verify", place.url)
    assert "does not accept the credentials in HF_TOKEN" in message and "hf_wrong" not in message
    monkeypatch.setenv("HF_TOKEN", Hub.READ_TOKEN)
    with pytest.raises(BadInput, match="read-only"):
        place.open().check_writable()


def test_polling_slows_as_the_quota_runs_out(place):
    hub, bucket = place.server, place.open()
    assert bucket.poll_interval_s == 5
    hub.quota = '"api";r=250;t=200'
    bucket.keys("a")
    assert bucket.poll_interval_s == 40
    hub.quota = '"api";r=1000;t=300'
    hub.intercept(lambda _: True, Response(429, headers={"RateLimit": '"api";r=0;t=1'}))
    bucket.keys("a")
    assert hub.requests[-1].time - hub.requests[-2].time >= 1
    assert bucket.poll_interval_s == 5


@pytest.mark.parametrize("place", ["gateway"], indirect=True)
def test_the_gateway_gets_the_profiles_own_keys_and_never_those_for_aws(place, tmp_path, monkeypatch):
    def write_profile(key_id, secret):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id = {key_id}\naws_secret_access_key = {secret}")

    write_profile(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAFORAMAZON")
    bucket = place.open()
    write_profile("AKIAFORAMAZON", "secret")
    place.server.intercept(always, Response(403))
    with pytest.raises(BadInput, match="the AWS profile default may not read"):
        bucket.keys("a")
    assert bucket.keys("a") == []
    assert all("Credential=HFAK" in request.headers["Authorization"] for request in place.server.requests)


def test_a_login_is_renewed_before_it_expires_and_read_anew(place, tmp_path, monkeypatch):
    hub, home = place.server, tmp_path / "hf"
    monkeypatch.delenv("HF_TOKEN")
    save_login(home, Hub.TOKEN, time.time() + 10 * 86400)
    bucket = place.open()
    assert bucket.put("a/1", b"one")

    save_login(home, "hf_nearly_expired", time.time() + 60)
    renewal = json.dumps({"access_token": "hf_renewed", "expires_in": 10 * 86400}).encode()
    hub.intercept(lambda request: request.path == "/oauth/token", Response(200, renewal))
    hub.writers = {"hf_renewed"}
    assert bucket.put("a/2", b"two") and bucket.get("a/1") == b"one"

    # Another process renews it while a request is on its way.
    def renew_elsewhere(request):
        save_login(home, "hf_third", time.time() + 10 * 86400)
        hub.writers = {"hf_third"}
        return hub.answer(request)

    hub.intercept(always, renew_elsewhere)
    assert bucket.keys("a") == ["a/1", "a/2"]


@pytest.mark.parametrize("route", ["/tree/", "cursor=", "/resolve/", "/batch"])
def test_a_silent_connection_is_given_up_and_the_call_repeated(place, monkeypatch, route):
    monkeypatch.setattr("noria.store.hub_bucket._TIMEOUT_S", 0.5)
    hub, bucket, keys = place.server, place.open(), [f"a/{number}" for number in range(5)]
    for key in keys:
        place.write(key, b"x")
    released, outwaited = threading.Event(), []
    hub.intercept(lambda r: route in r.target, lambda _: (outwaited.append(not released.wait(100)), Response(503))[1])
    assert bucket.keys("a") == keys and bucket.get("a/0") == b"x"
    bucket.remove("a/0")
    assert not outwaited and len([request for request in hub.requests if route in request.target]) >= 2
    released.set()


@pytest.mark.parametrize("status", [403, 404])
def test_a_passing_refusal_by_the_cdn_is_not_the_hubs_word(place, status):
    bucket = place.open()
    place.write("key", b"kept")
    place.server.cdn.intercept(always, Response(status), times=2)
    assert bucket.get("key") == b"kept"
    place.server.cdn.intercept(always, Response(status), times=2)
    assert not bucket.put("key", b"other")
    assert place.read("key") == b"kept"


def test_a_lasting_refusal_by_the_cdn_is_no_missing_object_and_its_address_stays_secret(place, monkeypatch):
    monkeypatch.setattr("noria.store.hub_bucket._PATIENCE_S", 0.1)
    hub = place.server
    hub.intercept(is_resolve, Response(302, headers={"Location": f"{hub.cdn.url}/key?Signature=cdn-secret"}), times=99)
    hub.cdn.intercept(always, Response(404), times=99)
    with pytest.raises(Retryable, match="redirects to answers HTTP 404") as failure:
        place.open().get("key")
    assert "cdn-secret" not in str(failure.value)


def refusal(status, text):
    return Response(status, json.dumps({"error": text}).encode(), {"Content-Type": "application/json"})


def test_with_its_downloads_spent_a_run_is_told_so_and_can_still_write(place):
    bucket = place.open()
    lease = _core.Lease(bucket, _core.LeaseRequest())
    lease.check()
    place.server.intercept(is_resolve, refusal(402, "You've downloaded 10 TB over the last 30 days"), times=99)
    lease.check()
    assert bucket.put("checkpoints/last", b"kept") and place.read("checkpoints/last") == b"kept"
    with pytest.raises(BadInput, match=r"allowance for downloads is used up.*10 TB"):
        bucket.get("checkpoints/last")


def test_a_full_account_is_not_taken_for_a_read_only_token(place):
    place.server.intercept(lambda r: "/batch" in r.path, refusal(403, "Private repository storage limit reached"))
    with pytest.raises(BadInput, match="the account's storage is used up"):
        place.open().put("key", b"x")


def test_a_run_whose_checkpoints_cannot_fit_in_a_free_account_is_refused_at_its_start(
    place, tiny, tmp_path, monkeypatch
):
    user = {"name": "user", "isPro": False}
    place.server.intercept(lambda r: "whoami" in r.path, lambda _: Response(200, json.dumps(user).encode()), times=99)
    monkeypatch.setattr("noria._core.weights_size", lambda _: (3 * 10**9, 6 * 10**9))
    run_file = write_run(tmp_path, tiny, bucket=place.url, use_peft=False, max_steps=500, trainer="native")
    for command in ["train", run_file], ["launch", run_file, "--on=slurm"]:
        assert "may hold 100 GB, and this run needs at least 114 GB" in fail(2, *command)
    assert not place.stored()

    for change in "save_total_limit=1", "max_steps=100", "use_peft=true":
        check_room(load_config(run_file, [change]), lambda: 3 * 10**9)
    user["isPro"] = True
    check_room(load_config(run_file), lambda: 3 * 10**9)


def test_adapters_for_a_mount_are_looked_for_no_faster_than_the_quota_allows(place, tiny, tmp_path):
    config = make_config(settings(tiny, tmp_path, bucket=place.url, bucket_mount="/lora"))
    assert str(objects_folder(config)) == "/lora/one/objects"
    with (
        Server(lambda _: Response(200, b'{"data": []}')) as router,
        mock.patch("noria.fleet.adapters.threading") as threads,
    ):
        loader = AdapterLoader(config, router.url, "")
        threads.Event().wait.return_value = True
        loader._follow()
    threads.Event().wait.assert_called_once_with(5)


def test_a_redirect_is_no_proof_that_an_object_exists(place):
    hub, bucket = place.server, place.open()
    hub.intercept(is_resolve, lambda request: Response(307, headers={"Location": f"{request.target}?renamed"}))
    assert bucket.put("first", b"1")
    hub.intercept(is_resolve, Response(304))
    assert bucket.put("second", b"2")
    assert (place.read("first"), place.read("second")) == (b"1", b"2")


def test_a_cut_download_goes_on_where_it_stopped(place):
    cdn, content = place.server.cdn, os.urandom(5000)
    place.write("key", content)
    cdn.intercept(always, lambda request: replace(cdn.answer(request), cut_at=700))
    # As from a host that ignores ranges.
    cdn.intercept(always, Response(200, content, cut_at=900))
    assert place.open().get("key") == content
    assert [request.headers["Range"] for request in cdn.requests] == ["bytes=0-", "bytes=700-", "bytes=900-"]


def test_a_call_that_hangs_holds_up_no_destructor(place):
    bucket = place.open()
    arrived, released = threading.Event(), threading.Event()
    place.server.requests.clear()
    place.server.intercept(always, lambda _: (arrived.set(), released.wait(), Response(503))[2])
    follower = _core.WeightFollower(bucket, [("w", "U8", [1], np.zeros(1, np.uint8))], None)
    assert arrived.wait(120)
    del follower, bucket
    # Had it waited for its time-out, it would have tried again.
    assert len(place.server.requests) == 1
    released.set()


def test_uploads_are_silent_survive_ctrl_c_and_are_finished_at_exit(place):
    script = f"""
import os, sys, time, weakref, numpy as np
from huggingface_hub.utils import are_progress_bars_disabled
from noria import _core
options = _core.WeightPublisherOptions()
options.run_id = "run"
publisher = _core.WeightPublisher(sys.argv[1], [("w", "U8", [1], np.zeros(1, np.uint8))], options)
publisher.flush()
assert not are_progress_bars_disabled()
try:
    os.kill(os.getpid(), {int(signal.SIGINT)})
    time.sleep(100)
except KeyboardInterrupt:
    publisher.publish(1)
    weakref.finalize(sys, publisher.flush)
"""
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_DISABLE_PROGRESS_BARS"}
    ended = subprocess.run([sys.executable, "-c", script, place.url], env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "manifests/0000000001.json" in place.stored()
