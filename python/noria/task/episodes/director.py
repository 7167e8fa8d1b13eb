"""Plays the episodes that the rollout admits, and holds the finished ones until their group is scored."""

import functools
import statistics
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta

from noria import _core
from noria.task.data import Example, as_text
from noria.task.episodes.choice import new_episode
from noria.task.episodes.episode import Episode
from noria.task.episodes.setup import EpisodeSetup
from noria.task.prompts import PromptOrder
from noria.task.rewards import Answers

_TICK = timedelta(seconds=0.1)
# While every episode fails, as when their server restarts, prompts are used up no faster than this allows.
_OUTAGE_PAUSE_S = 1.0


class Director:
    def __init__(self, setup: EpisodeSetup, rollout: _core.Rollout, prompts: PromptOrder) -> None:
        self._setup, self._rollout, self._prompts = setup, rollout, prompts
        self._lock = threading.Lock()
        self._episodes: dict[tuple[int, int], Episode] = {}
        # Each part of a mix is judged alone, or the others would hide that it is broken.
        self._working_parts: set[str] = set()
        # Their number since the part's last episode that ended well, and the time of the first.
        self._failures: dict[str, tuple[int, float]] = {}
        self._resources = ExitStack()
        self._resources.enter_context(setup.hosting())
        self._thread = threading.Thread(target=self._direct, name="noria-director", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with self._resources:
            self._rollout.stop()
            self._thread.join()
            for episode in self._open():
                episode.abandon()

    def take(self, group: _core.UnscoredGroup) -> list[Episode]:
        """The group's episodes, which the caller releases once they are scored. Empty if it has just been dropped."""
        with self._lock:
            keys = [(group.id, index) for index in group.indices]
            return [self._episodes.pop(key) for key in keys] if all(key in self._episodes for key in keys) else []

    def _open(self) -> list[Episode]:
        with self._lock:
            return list(self._episodes.values())

    def _direct(self) -> None:
        # The prompt of each episode that is yet to begin.
        admitted: dict[tuple[int, int], int] = {}
        began_at = 0.0
        try:
            while not self._rollout.stopped():
                for turn in self._rollout.take_turns(_TICK):
                    if turn.kind == _core.TurnKind.BEGIN:
                        admitted[turn.group, turn.index] = turn.prompt_id
                    elif admitted.pop((turn.group, turn.index), None) is None:
                        self._handle(turn)
                failures = max((count for count, _ in self._failures.copy().values()), default=0)
                is_outage = failures > 2 * self._setup.config.num_generations
                if admitted and not (is_outage and time.monotonic() < began_at + _OUTAGE_PAUSE_S):
                    for key in list(admitted):
                        self._begin(key, admitted.pop(key))
                    began_at = time.monotonic()
                for episode in self._open():
                    episode.fail_if_overdue()
        except Exception as error:
            self._rollout.fail(str(error))

    def _begin(self, key: tuple[int, int], prompt_id: int) -> None:
        ask, on_end = functools.partial(self._rollout.continue_episode, *key), functools.partial(self._ended, key)
        with self._lock:
            self._episodes[key] = new_episode(self._setup, self._prompts[prompt_id], ask, on_end)
            self._episodes[key].start()

    def _handle(self, turn: _core.Turn) -> None:
        key = turn.group, turn.index
        with self._lock:
            if key in self._episodes and turn.kind == _core.TurnKind.SAMPLED:
                self._episodes[key].answer(turn.call, turn.answer)
            elif key in self._episodes:
                self._episodes.pop(key).abandon()

    def _ended(self, key: tuple[int, int], episode: Episode) -> None:
        with self._lock:
            if episode.failure:
                self._episodes.pop(key, None)
                self._count_failure(episode.part, episode.failure)
            else:
                self._working_parts.add(episode.part)
                self._failures.pop(episode.part, None)
        try:
            self._rollout.end_episode(*key, episode.failure)
        except _core.Error:
            # The rollout has failed, and the trainer reports why.
            return

    def _count_failure(self, part: str, cause: str) -> None:
        config, now = self._setup.config, time.monotonic()
        earlier, since = self._failures.get(part, (0, now))
        self._failures[part] = earlier + 1, since
        has_hope = part in self._working_parts or any(episode.part == part for episode in self._episodes.values())
        # An environment that has never worked is broken, unless an episode is still under way.
        hopeless = now - since >= config.server_timeout or not has_hope
        if earlier >= 2 * config.num_generations and hopeless:
            self._rollout.fail(f"the last {earlier + 1} episodes have all failed: {cause}")


def answers_of(example: Example, episodes: Sequence[Episode]) -> Answers:
    """Without those that have failed."""
    transcripts = [episode.transcript for episode in episodes if episode.transcript]
    texts = [as_text(transcript.completion) for transcript in transcripts]
    return Answers(example, [episode.sampled for episode in episodes if episode.transcript], texts, transcripts)


def metrics_of(episodes: Sequence[Episode]) -> dict[str, float]:
    calls = sum(episode.tool_calls for episode in episodes)
    return {
        "rollout/turns_mean": statistics.fmean(episode.turns for episode in episodes),
        "rollout/branches_mean": statistics.fmean(episode.branches for episode in episodes),
        "tools/call_frequency": calls / len(episodes),
        "tools/failure_frequency": sum(episode.tool_failures for episode in episodes) / max(calls, 1),
        "tools/loop_exhausted_frac": statistics.fmean(episode.cut_short for episode in episodes),
        "env/episode_s": statistics.fmean(episode.environment_s for episode in episodes),
    }
