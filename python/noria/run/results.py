"""The weights that a run keeps for good, in its folder and in its bucket: the best evaluated, and the final ones."""

import contextlib
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from noria import _core
from noria.run.folder import WriteWeights, describe_weights
from noria.run.start import Start


@dataclass(frozen=True)
class Weights:
    """Of a step that the trainer may have left behind."""

    step: int
    version: int
    write: WriteWeights


class Results:
    """Only `offer` with its own weights may be called during a step.

    Uploads happen in the background. Only a failure to save the final weights is raised.
    """

    def __init__(self, start: Start, state: _core.RunState, say: Callable[[str], None]) -> None:
        self._folder, self._state, self._say = start.folder, state, say
        self._evaluation = start.inputs.evaluation_id
        model = start.inputs.model
        # A starting adapter may have brought its own chat template, which the result then needs too.
        self._tokenizer = start.inputs.text.tokenizer if model.tokenizer != model.folder else None
        self._uploader = ThreadPoolExecutor(1, "results")
        self._not_uploaded: dict[Path, _core.Result] = {}
        self._stored = _core.list_results(state.lease.bucket) if state.lease.generation > 1 else []
        self.best = self._inherit_best()

    def offer(self, reward: float, weights: Weights | None = None) -> None:
        """The held-out reward of these weights, by default the trainer's present ones."""
        if math.isnan(reward) or (self.best and self.best.reward is not None and reward <= self.best.reward):
            return
        self._wait()
        weights = weights or self._present()
        result = self._result("best", weights, reward)
        try:
            self._folder.keep_best(result, functools.partial(self._save, weights))
        except (_core.Error, OSError) as error:
            self._say(f"the weights of step {result.step} are the best so far, but cannot be kept: {error}")
            return
        self.best = result
        self._upload(self._folder.best, result)

    def finish(self) -> None:
        """The trainer's present weights are those of a run's last step."""
        self._wait()
        weights = self._present()
        result = self._result("final", weights)
        is_new = self._folder.keep_final(result.step, functools.partial(self._save, weights))
        inherited = self._state.version == self._state.lease.first_version
        if (is_new and not inherited) or all((each.kind, each.step) != ("final", result.step) for each in self._stored):
            self._upload(self._folder.weights, result)

    def close(self) -> None:
        self._uploader.shutdown()
        for folder, result in list(self._not_uploaded.items()):
            self._write(folder, result)

    def _present(self) -> Weights:
        return Weights(self._state.trainer.steps, self._state.version, self._state.trainer.save)

    def _save(self, weights: Weights, folder: Path) -> None:
        weights.write(folder)
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(folder)

    def _result(self, kind: str, weights: Weights, reward: float | None = None) -> _core.Result:
        return _core.Result(kind, self._state.lease.generation, weights.step, weights.version, reward, self._evaluation)

    def _inherit_best(self) -> _core.Result | None:
        """The bucket's, unless an earlier trainer got no further than this folder with a better one."""
        comparable = [each for each in self._stored if each.reward is not None and each.evaluation == self._evaluation]
        stored, local = comparable[-1] if comparable else None, describe_weights(self._folder.best)
        if local.get("evaluation") == self._evaluation and (not stored or local["version"] >= stored.version):
            generation = self._state.lease.generation
            best = _core.Result("best", generation, local["step"], local["version"], local["reward"], self._evaluation)
            if not stored or best.version > stored.version:
                self._upload(self._folder.best, best)
            return best
        if stored:
            try:
                self._folder.keep_best(stored, functools.partial(_core.read_result, self._state.lease.bucket, stored))
            except (_core.Corrupt, _core.NotFound) as error:
                self._say(f"the best weights so far, of step {stored.step}, cannot be read: {error}")
                return None
        return stored

    def _upload(self, folder: Path, result: _core.Result) -> None:
        self._not_uploaded[folder] = result
        self._uploader.submit(self._write, folder, result)

    def _write(self, folder: Path, result: _core.Result) -> None:
        try:
            self._state.lease.check()
            _core.write_result(self._state.lease.bucket, result, folder)
            del self._not_uploaded[folder]
        except (_core.Error, OSError, RuntimeError) as error:
            with contextlib.suppress(OSError):
                self._say(f"the {result.kind} weights of step {result.step} are only in {folder}: {error}")

    def _wait(self) -> None:
        """An upload reads the folder that is about to be replaced."""
        self._uploader.submit(lambda: None).result()
