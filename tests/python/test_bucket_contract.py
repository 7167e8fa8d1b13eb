"""What every kind of bucket does alike. A new store's test derives from BucketContract."""

import random
import re
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from commands import fail, succeed
from places import PART_BYTES, Place, make_place

from noria import BadInput, NotFound, _core
from noria.store import schemes


class BucketContract:
    """A subclass gives the fixture `place`."""

    def test_objects_of_any_size_are_created_once_and_read_back(self, place):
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

    def test_a_range_is_read_up_to_the_end_of_the_object(self, place):
        bucket, content = place.open(), random.Random(0).randbytes(3 * PART_BYTES + 17)
        place.write("key", content)
        end = len(content)
        for offset, size in (0, 1), (5, 70_000), (9, 2 * PART_BYTES + 3), (7, PART_BYTES), (end - 3, 10), (end, 4):
            assert bucket.get_range("key", offset, size) == content[offset : offset + size]
        with pytest.raises(NotFound):
            bucket.get_range("missing", 1, 2)

    def test_keys_are_listed_in_byte_order_and_removed(self, place):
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

    def test_one_of_many_racing_writers_wins(self, place):
        bucket = place.open()
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map(lambda writer: bucket.put("key", bytes([writer])), range(8)))
        assert won.count(True) == 1
        assert place.read("key") == bytes([won.index(True)])

    def test_a_run_is_published_followed_pruned_and_verified(self, place):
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


class TestBuiltInStores(BucketContract):
    """On S3, boto3 is the reference. The Hub's own API settles races only within a process."""

    @pytest.fixture(params=["folder", "s3", "gateway", "hub"])
    def place(self, request, tmp_path, monkeypatch):
        with make_place(request.param, request, tmp_path, monkeypatch) as place:
            yield place


class TestAStoreThatIgnoresConditions(BucketContract):
    test_one_of_many_racing_writers_wins = None

    @pytest.fixture
    def place(self, request, tmp_path, monkeypatch):
        with make_place("lax", request, tmp_path, monkeypatch) as place:
            yield place


class TestTheManualsStore(BucketContract):
    @pytest.fixture
    def place(self, tmp_path, monkeypatch):
        manual = (Path(__file__).parents[2] / "docs/buckets.md").read_text()
        (tmp_path / "sqlite.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
        monkeypatch.setattr(schemes, "__path__", [*schemes.__path__, str(tmp_path)])

        def query(text, *values):
            with closing(sqlite3.connect(tmp_path / "run.db")) as database, database:
                return [row[0] for row in database.execute(text, values)]

        query("CREATE TABLE objects (key PRIMARY KEY, data)")
        yield Place(
            f"sqlite://{tmp_path}/run.db",
            read=lambda key: query("SELECT data FROM objects WHERE key = ?", key)[0],
            write=lambda key, content: query("REPLACE INTO objects VALUES (?, ?)", key, content),
            stored=lambda: query("SELECT key FROM objects ORDER BY key"),
        )
        del sys.modules[f"{schemes.__name__}.sqlite"]


def test_an_unknown_scheme_is_named_and_the_rest_of_its_url_is_not():
    message = fail(2, "verify", "gs://id:secret@runs")
    assert "gs:// buckets are not supported" in message and "hf://, s3://" in message and "secret" not in message
