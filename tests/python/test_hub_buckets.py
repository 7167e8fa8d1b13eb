"""hf:// buckets, against stand-ins: through the S3 gateway, and through the real huggingface_hub and Xet client."""

import threading

import numpy as np
import psutil
import pytest
from commands import fail
from noria.store.buckets import bucket_environment
from places import PART_BYTES, make_place
from stand_ins import Hub, Response
from waiting import wait_until

from noria import BadInput, Retryable, _core


@pytest.fixture
def place(request, tmp_path, monkeypatch):
    with make_place(getattr(request, "param", "hub"), request, tmp_path, monkeypatch) as place:
        yield place


@pytest.mark.parametrize("place", ["gateway", "hub"], indirect=True)
def test_credentials_do_not_follow_a_redirect(place, monkeypatch):
    place.write("key", bytes(PART_BYTES + 1))
    assert len(place.open().get("key")) == PART_BYTES + 1
    assert len(place.server.cdn.requests) == 2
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
    assert bucket_environment(place.url) == {}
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


def test_a_call_that_hangs_holds_up_no_destructor_and_the_relay_ends_with_its_bucket(place):
    before = set(psutil.Process().children())
    bucket = place.open()
    (relay,) = set(psutil.Process().children()) - before
    arrived, released = threading.Event(), threading.Event()
    place.server.intercept(lambda _: True, lambda _: (arrived.set(), released.wait(), Response(503))[2])
    follower = _core.WeightFollower(bucket, [("w", "U8", [1], np.zeros(1, np.uint8))], None)
    assert arrived.wait(120)
    del follower, bucket
    try:
        wait_until(lambda: not relay.is_running(), 120)
    finally:
        released.set()
