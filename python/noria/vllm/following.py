"""Keeps a vLLM engine on a bucket's newest version. The follower has a thread; the engine is the event loop's."""

import asyncio
import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from noria import _core
from noria._core import BadInput, Error
from noria.store.buckets import open_bucket
from noria.store.hub import ADAPTER_WEIGHTS, model_folder
from noria.sync import held_shares
from noria.vllm.adapter_names import name_as_in_checkpoint
from noria.vllm.adapters import Adapters
from noria.vllm.mirror import Mirror, path_for_workers
from noria.vllm.share_follower import ShareFollower
from noria.vllm.workers import Workers

_logger = logging.getLogger("vllm.noria")

_RETRY_S = 5
_Result = TypeVar("_Result")


class Following:
    def __init__(self, state: Any, bucket_url: str) -> None:
        """`state` is that of vLLM's application. With no URL it follows nothing."""
        self._engine, self._config = state.engine_client, state.vllm_config
        self._workers, self._bucket_url = Workers(self._engine), bucket_url
        self._bucket = open_bucket(bucket_url) if bucket_url else None
        if self._bucket and self._config.parallel_config.data_parallel_size > 1:
            raise BadInput("a version would reach only one engine: use --data-parallel-size 1, and a server for each")
        lora = self._config.lora_config
        self.adapters = Adapters(state.openai_serving_models, lora.max_loras if lora else 0)
        self.base_version = 0
        # Counts the changes of the base weights.
        self._commits = 0
        # Its version, its pause, and what each worker wrote.
        self.last_update: dict[str, Any] | None = None
        # Set for good by a request that may have filled the prefix cache under no salt of ours.
        self.has_unsalted_requests = False
        # Held to pause or resume, so that an update never resumes what a client has paused.
        self.pause_lock = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._scratch = tempfile.TemporaryDirectory(prefix="noria-")
        self._closed = threading.Event()
        self._opener = threading.Thread(target=self._open, daemon=True)
        self._follower: _core.CallbackFollower | ShareFollower | None = None
        self._status = {"version": 0, "name": "", "newest": 0, "failures": 0, "error": "", "incompatible": False}

    async def start(self) -> None:
        await self._workers.attach()
        if self._bucket:
            self._opener.start()

    async def close(self) -> None:
        self._closed.set()
        follower, self._follower = self._follower, None
        if follower:
            await asyncio.to_thread(follower.close)
        self._scratch.cleanup()

    def status(self) -> Mapping[str, Any] | None:
        if self._follower:
            return self._follower.status()
        return self._status if self._bucket else None

    def cache_salt(self, own: str) -> str:
        """For a request that arrives now, in place of its own. vLLM's prefix cache does not know the weights."""
        return hashlib.sha256(f"{self._commits} {own!a}".encode()).hexdigest()

    def nudge(self, version: int) -> None:
        if self._follower:
            self._follower.nudge(version)

    def _open(self) -> None:
        """The newest manifest tells whether the run has adapters, shards, or whole weights, which need a mirror."""
        assert self._bucket
        while not self._closed.is_set():
            started = time.monotonic()
            try:
                if (found := held_shares.newest(self._bucket)) and found[2]:
                    self._follow_shares(self._bucket)
                elif newest := _core.find_manifest(self._bucket):
                    follow = self._follow_weights if newest.has_weights else self._follow_adapters
                    self._follower = follow(self._bucket, newest)
                    return
                self._closed.wait(self._bucket.poll_interval_s)
            except (Error, OSError) as error:
                if str(error) != self._status["error"]:
                    _logger.warning("Cannot follow the bucket yet: %s", error)
                self._status |= {"error": str(error), "incompatible": isinstance(error, BadInput)}
                # An attempt may have read a whole model.
                self._closed.wait(max(_RETRY_S, 4 * (time.monotonic() - started)))

    def _on_loop(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _follow_adapters(self, bucket: _core.Bucket, _newest: _core.Manifest) -> _core.CallbackFollower:
        if not self._config.lora_config:
            raise BadInput("the run has adapters, and this server takes none: raise --max-loras")
        return _core.CallbackFollower(bucket, self._take_adapter)

    def _take_adapter(self, name: str, version: int, files: Mapping[str, bytes]) -> None:
        folder = Path(self._scratch.name, name)
        try:
            folder.mkdir()
            for file, content in files.items():
                (folder / file).write_bytes(content)
            model = self._config.model_config
            if model.hf_text_config is not model.hf_config:
                name_as_in_checkpoint(folder / ADAPTER_WEIGHTS, model_folder(model.model))
            self._on_loop(self.adapters.add(name, version, folder))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _follow_shares(self, bucket: _core.Bucket) -> None:
        self._follower = follower = ShareFollower(bucket, self._take_shares)
        follower.follow()
        # A run that is resumed on one rank goes on without shards.
        self._status, self._follower = follower.status(), None

    def _take_shares(self, version: int, is_new_run: bool) -> None:
        started = time.monotonic()
        if is_new_run:
            self._open_on_workers("open_shares", self._bucket_url, version)
            self._engine_is_level = self._holds_base()
        self._on_loop(self._workers.run("stage_shares", version))
        # Until the write, the workers' shares may be ahead of their engines.
        was_level, self._engine_is_level = self._engine_is_level, False
        changed = self._on_loop(self._workers.run("prepare_from_shares", was_level))
        with self._ending_on_failure(version):
            self._serve(version, any(changed), started)

    def _follow_weights(self, bucket: _core.Bucket, newest: _core.Manifest) -> _core.CallbackFollower:
        if not self._workers.are_local:
            raise BadInput("workers on other machines need sharded versions: give the publisher a serving_split")
        base = model_folder(self._config.model_config.model)
        self._mirror = Mirror(bucket, newest.version, base)
        self._open_on_workers("open_mirror", self._mirror.path)
        # The pull has then checked by its hash that the base is what vLLM loaded.
        self._engine_is_level = newest.kind == "base" and self._holds_base()
        return _core.CallbackFollower(bucket, self._mirror.tensors, base, self._take_weights)

    def _take_weights(self, version: int, positions: Mapping[str, Any]) -> None:
        """The mirror holds the verified version by now, and the engine still runs on the one before."""
        started = time.monotonic()
        with self._ending_on_failure(version), tempfile.TemporaryFile() as changes:
            if self._engine_is_level:
                self._mirror.write_changes(positions, changes)
            path = path_for_workers(changes) if self._engine_is_level else None
            self._serve(version, any(self._on_loop(self._workers.run("prepare_from_mirror", path))), started)

    def _holds_base(self) -> bool:
        return self._commits == 0 and not self._config.model_config.revision

    def _open_on_workers(self, job: str, *arguments: object) -> None:
        if reason := next(filter(None, self._on_loop(self._workers.run(job, *arguments))), None):
            _logger.warning("Each version will load every weight, because %s.", reason)

    @contextlib.contextmanager
    def _ending_on_failure(self, version: int) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not self._closed.is_set():
                _logger.exception("Version %d may be half written, so this server ends.", version)
                os._exit(1)

    def _serve(self, version: int, has_changes: bool, started: float) -> None:
        if has_changes:
            self._on_loop(self._commit(version, time.monotonic() - started))
        self.base_version, self._engine_is_level = version, True

    async def _commit(self, version: int, background_s: float) -> None:
        async with self.pause_lock:
            was_paused, started = await self._engine.is_paused(), time.monotonic()
            # Running requests keep their keys and values, which the next salt hides from new ones. To empty the cache
            # instead, vLLM computes every running request again.
            await self._engine.pause_generation(mode="keep", clear_cache=self.has_unsalted_requests)
            workers = await self._workers.write()
            self.base_version, self._commits = version, self._commits + 1
            if not was_paused:
                await self._engine.resume_generation()
        pause_s = time.monotonic() - started
        self.last_update = {"version": version, "background_s": background_s, "pause_s": pause_s, "workers": workers}
        counts = [worker["changes"] for worker in workers]
        work = "loading every weight" if None in counts else f"writing {sum(counts):,} values"
        _logger.info("Serving version %d after a pause of %.3f s, %s.", version, pause_s, work)
