"""S3 buckets: refusals, addressing, and faults injected between Noria and a real server."""

import os
import random
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import trustme
from commands import fail
from places import PART_BYTES, make_place, set_environment
from s3_server import READER, WRITER, aws_environment
from stand_ins import Response, S3Proxy, s3_error

from noria import BadInput, Corrupt, Error, Retryable, _core

LARGE = random.Random(0).randbytes(2 * PART_BYTES + 1000)


@pytest.fixture
def place(request, tmp_path, monkeypatch):
    with make_place("proxied", request, tmp_path, monkeypatch) as place:
        yield place


@pytest.fixture
def proxy(place):
    return place.server


@pytest.fixture
def bucket(place):
    bucket = place.open()
    bucket.check_writable()
    place.server.requests.clear()
    return bucket


def always(request):
    return True


def is_part(request):
    return "partNumber" in request.query


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.query


def unfinished(s3, place):
    prefix = place.url.removeprefix("s3://runs/")
    uploads = s3.client().list_multipart_uploads(Bucket="runs", Prefix=prefix).get("Uploads", [])
    return sorted(upload["Key"].removeprefix(prefix) for upload in uploads)


def test_wrong_credentials_a_missing_bucket_and_a_read_only_one_fail_at_once(s3, place, monkeypatch):
    set_environment(monkeypatch, s3.environment())
    assert "s3://absent/run does not exist" in fail(2, "verify", "s3://absent/run")
    for keys, code in ((WRITER[0], "not-the-secret"), "SignatureDoesNotMatch"), (("AKIA", "x"), "InvalidAccessKeyId"):
        set_environment(monkeypatch, s3.environment(keys))
        message = fail(2, "verify", place.url)
        assert "does not accept the credentials in AWS_ACCESS_KEY_ID" in message and code in message
        assert "not-the-secret" not in message
    set_environment(monkeypatch, s3.environment(READER))
    options = _core.WeightPublisherOptions()
    options.run_id = "run"
    with pytest.raises(BadInput, match="is read-only for the credentials"):
        _core.WeightPublisher(place.open(), [("w", "U8", [1], np.zeros(1, np.uint8))], options)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no credentials for s3://runs" in fail(2, "verify", place.url)
    assert place.stored() == []


def test_the_region_that_the_server_names_is_taken(place, proxy):
    proxy.region = "ap-south-1"
    proxy.intercept(always, s3_error(301, "PermanentRedirect", {"x-amz-bucket-region": "ap-south-1"}))
    assert place.open().put("key", b"x")


def test_tls_certificates_are_checked_and_no_redirect_leaves_tls(s3, place, proxy, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with S3Proxy(s3, context) as secure:
        set_environment(monkeypatch, aws_environment(secure.url))
        assert "certificate" in fail(2, "verify", place.url)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        bucket = place.open()
        assert bucket.put("key", LARGE) and bucket.get("key") == LARGE
        secure.intercept(always, Response(302, headers={"Location": proxy.url}))
        with pytest.raises(Error, match="without TLS"):
            bucket.get("key")
    assert proxy.requests == []


def test_small_objects_take_one_request_each_on_one_connection(bucket, proxy):
    for i in range(5):
        assert bucket.put(f"a/{i}", b"x") and bucket.get(f"a/{i}") == b"x"
    assert [request.method for request in proxy.requests] == ["PUT", "GET"] * 5
    assert len({request.port for request in proxy.requests}) == 1


def test_parts_move_side_by_side(bucket, proxy):
    def meet(count):
        barrier = threading.Barrier(count, timeout=120)
        return lambda request: (barrier.wait(), proxy.answer(request))[1]

    proxy.intercept(is_part, meet(3), times=3)
    assert bucket.put("key", LARGE)
    proxy.intercept(lambda request: not request.headers["Range"].startswith("bytes=0-"), meet(2), times=2)
    assert bucket.get("key") == LARGE
    assert len([request for request in proxy.requests if request.method in ("GET", "PUT")]) == 6


def test_a_large_transfer_holds_only_a_few_parts(s3, place, monkeypatch):
    set_environment(monkeypatch, s3.environment() | {"AWS_CONFIG_FILE": os.environ["AWS_CONFIG_FILE"]})
    # An anchor goes up from a scratch file and is read back. Neither that file nor the untouched zeros are heap.
    script = """
import re, sys, threading, time, numpy as np
from pathlib import Path
from noria import _core
from noria.store.buckets import open_bucket
heap = lambda: int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) << 10
options = _core.WeightPublisherOptions()
options.run_id = "run"
bucket, before, peak = open_bucket(sys.argv[1]), heap(), 0
publisher = _core.WeightPublisher(bucket, [("w", "U8", [160 << 20], np.zeros(160 << 20, np.uint8))], options)
(flusher := threading.Thread(target=publisher.flush)).start()
while flusher.is_alive():
    peak = max(peak, heap())
    time.sleep(0.005)
print(peak - before)
"""
    growth = int(subprocess.run([sys.executable, "-c", script, place.url], stdout=subprocess.PIPE, check=True).stdout)
    assert len(place.stored()) == 3
    assert PART_BYTES < growth < 80 << 20


def test_listings_are_followed_through_short_pages(place, bucket, proxy):
    keys = [f"a/{i:02}" for i in range(8)]
    for key in keys:
        place.write(key, b"")
    proxy.intercept(always, lambda request: proxy.forward(request, f"{request.target}&max-keys=3"), times=99)
    assert bucket.keys("a") == keys
    assert bucket.keys("a", after="a/01") == keys[2:]
    assert len(proxy.requests) >= 5


def test_passing_faults_are_ridden_out(place, bucket, proxy):
    faults = [s3_error(503, "SlowDown"), s3_error(500, "InternalError"), Response(429), Response(cut_at=-1)]
    for fault in [*faults, s3_error(409, "ConditionalRequestConflict")]:
        proxy.intercept(always, fault)
    assert bucket.put("a/small", b"x")
    for fault in faults:
        proxy.intercept(is_part, fault)
    for fault in s3_error(200, "InternalError"), Response(200, b"  "), s3_error(501, "NotImplemented"):
        proxy.intercept(is_completion, fault)
    assert bucket.put("a/large", LARGE)
    assert (place.read("a/small"), place.read("a/large")) == (b"x", LARGE)


def test_a_cut_download_goes_on_where_it_stopped(place, bucket, proxy):
    place.write("key", LARGE)
    proxy.intercept(always, lambda request: replace(proxy.answer(request), cut_at=700), times=5)
    assert bucket.get("key") == LARGE
    assert f"bytes=700-{PART_BYTES - 1}" in [request.headers["Range"] for request in proxy.requests]
    whole = lambda request: proxy.forward(request, without="Range")  # noqa: E731
    proxy.intercept(always, lambda request: replace(whole(request), cut_at=700))
    proxy.intercept(always, whole)
    assert bucket.get("key") == LARGE


def test_an_object_that_changes_between_parts_is_refused(place, bucket, proxy):
    place.write("key", LARGE)
    proxy.intercept(always, lambda request: (proxy.answer(request), place.write("key", LARGE[::-1]))[0])
    with pytest.raises(Corrupt, match="changed while it was read"):
        bucket.get("key")


@pytest.mark.parametrize("header", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_wait_that_the_server_asks_for_is_kept(bucket, proxy, header):
    proxy.intercept(always, Response(429, headers=header))
    assert bucket.keys("a") == []
    assert proxy.requests[1].time - proxy.requests[0].time >= 1


@pytest.mark.parametrize("content", [b"small", LARGE], ids=["whole", "parts"])
def test_a_lost_acknowledgement_is_told_from_a_rival(s3, place, bucket, proxy, content):
    def is_last(request):
        return is_completion(request) or (request.method == "PUT" and not is_part(request))

    proxy.intercept(is_last, lambda request: replace(proxy.answer(request), cut_at=-1))
    assert bucket.put("ours", content)
    proxy.intercept(is_last, lambda request: (place.write("rival", content[::-1]), Response(503))[1])
    assert not bucket.put("rival", content)
    assert (place.read("ours"), place.read("rival")) == (content, content[::-1])
    assert unfinished(s3, place) == []


def test_an_upload_that_the_server_drops_starts_again(s3, place, bucket, proxy):
    proxy.intercept(is_part, s3_error(404, "NoSuchUpload"))
    proxy.intercept(is_completion, s3_error(409, "ConditionalRequestConflict"))
    assert bucket.put("key", LARGE)
    assert place.read("key") == LARGE
    assert len([request for request in proxy.requests if "uploads" in request.query]) == 3
    assert unfinished(s3, place) == []


def test_a_store_that_refuses_conditions_is_written_without_them(place, proxy):
    proxy.intercept(lambda request: "If-None-Match" in request.headers, s3_error(501, "NotImplemented"), times=99)
    bucket = place.open()
    assert [bucket.put("key", content) for content in (b"first", b"second")] == [True, False]
    assert (place.stored(), place.read("key")) == (["key"], b"first")


def test_failed_and_abandoned_uploads_leave_nothing(s3, place, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    bucket = place.open()
    proxy.intercept(is_part, s3_error(503, "SlowDown"), times=99)
    with pytest.raises(Retryable, match="HTTP 503 SlowDown"):
        bucket.put("key", LARGE)
    assert place.stored() == unfinished(s3, place) == []
    for key in "objects/1", "objects/2", "others/1":
        s3.client().create_multipart_upload(Bucket="runs", Key=f"{place.url.removeprefix('s3://runs/')}/{key}")
    bucket.discard_unfinished("objects")
    assert unfinished(s3, place) == ["/others/1"]


def test_a_silent_server_holds_up_no_destructor(bucket, proxy):
    options = _core.WeightPublisherOptions()
    options.run_id = "run"
    tensors = [("w", "U8", [1], np.zeros(1, np.uint8))]
    publisher = _core.WeightPublisher(bucket, tensors, options)
    publisher.flush()
    arrivals, released = threading.Semaphore(0), threading.Event()
    proxy.intercept(always, lambda _: (arrivals.release(), released.wait(), Response(503))[2], times=99)
    proxy.requests.clear()
    follower = _core.WeightFollower(bucket, [("w", "U8", [1], np.zeros(1, np.uint8))], None)
    publisher.publish(1)
    assert arrivals.acquire(timeout=120) and arrivals.acquire(timeout=120)
    del follower, publisher
    # Had they waited for their time-outs, they would have tried again.
    assert len(proxy.requests) == 2
    released.set()


def test_a_restart_of_the_server_is_ridden_out(s3, place, monkeypatch):
    set_environment(monkeypatch, s3.environment())
    bucket = place.open()
    assert bucket.put("before", LARGE)
    s3.kill()
    with ThreadPoolExecutor() as pool:
        reading, writing = pool.submit(bucket.get, "before"), pool.submit(bucket.put, "after", b"x")
        time.sleep(0.5)
        waited = not reading.done() and not writing.done()
        s3.start()
        assert waited and reading.result() == LARGE and writing.result()
