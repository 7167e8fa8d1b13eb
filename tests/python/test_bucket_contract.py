"""What every kind of bucket does alike. On S3, boto3 is the reference."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from commands import succeed
from places import PART_BYTES, make_place

from noria import BadInput, NotFound, _core


@pytest.fixture(params=["folder", "s3", "lax", "gateway", "hub"])
def place(request, tmp_path, monkeypatch):
    with make_place(request.param, request, tmp_path, monkeypatch) as place:
        yield place


def test_objects_of_any_size_are_created_once_and_read_back(place):
    bucket = place.open()
    for size in 0, 1, 70_000, PART_BYTES, PART_BYTES + 1, 4 * PART_BYTES + 17:
        content = random.Random(size).randbytes(size)
        assert bucket.put(f"ours/{size}", content)
        assert not bucket.put(f"ours/{size}", b"other")
        assert place.read(f"ours/{size}") == content
        assert bucket.get(f"ours/{size}") == content
    place.write("theirs", b"written by another client")
    assert not bucket.put("theirs", bytes(PART_BYTES + 1))
    assert bucket.get("theirs") == b"written by another client"
    with pytest.raises(NotFound):
        bucket.get("ours/missing")


def test_keys_are_listed_in_byte_order_and_removed(place):
    bucket = place.open()
    bucket.check_writable()
    assert bucket.keys("a") == place.stored() == []
    inside = ["a/B", "a/b-1/x", "a/b.json", "a/b/c/10", "a/b/c/2", "a/z"]
    for key in ["ab/1", "a.json", *reversed(inside)]:
        place.write(key, b"x")
    assert bucket.keys("a") == inside
    assert bucket.keys("a/b") == inside[3:5]
    assert bucket.keys("a", after="a/b/c/10") == inside[4:]
    assert bucket.keys("a", after="a/z") == []
    for key in "a/b/c/2", "a/b/c/10", "a/b/c/10":
        bucket.remove(key)
    assert place.stored() == ["a.json", *inside[:3], "a/z", "ab/1"]
    assert bucket.put("a/b/c/2", b"again")
    assert bucket.get("a/b/c/2") == b"again"
    for key in "", "/a", "a/", "a//b", "../a", "a/.b", "a b", "a?acl":
        with pytest.raises(BadInput):
            bucket.put(key, b"x")


@pytest.mark.parametrize("place", ["folder", "s3", "gateway", "hub"], indirect=True)
def test_one_of_many_racing_writers_wins(place):
    """The Hub's own API settles races only within a process, and a store that ignores conditions not at all."""
    bucket = place.open()
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda writer: bucket.put("key", bytes([writer])), range(8)))
    assert won.count(True) == 1
    assert place.read("key") == bytes([won.index(True)])


def test_a_run_is_published_followed_pruned_and_verified(place):
    trained, served = (np.arange(4096).astype(np.uint8) for _ in range(2))
    options = _core.WeightPublisherOptions()
    options.run_id, options.keep_versions, options.anchor_interval = "run", 2, 2
    bucket = place.open()
    follower = _core.WeightFollower(bucket, [("w", "U8", [4096], served)], None)
    publisher = _core.WeightPublisher(bucket, [("w", "U8", [4096], trained)], options)
    for version in range(1, 4):
        publisher.begin_writes()
        publisher.write_at(0, np.array([version]), np.array([200], np.uint8))
        publisher.publish(version)
        publisher.flush()
    follower.nudge(3)
    while (commit := follower.commit(120, [])).version < 3:
        pass
    assert commit.version == 3 and served[3] == 200 and (served == trained).all()
    assert [key.split("/")[1][:2] for key in place.stored() if key.startswith("objects")] == ["v2", "v2", "v3"]
    assert "all 2 versions are sound" in succeed("verify", place.url)
