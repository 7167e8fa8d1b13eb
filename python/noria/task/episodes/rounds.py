"""Episodes for an evaluation, which asks for one version's answers a batch at a time."""

import contextlib
import functools
import math
import queue
import time
from collections.abc import Callable, Sequence

from noria._core import Answer, Ask
from noria.task.data import Example
from noria.task.episodes.choice import new_episode
from noria.task.episodes.episode import Episode
from noria.task.episodes.setup import EpisodeSetup

Generate = Callable[[list[Ask]], list[Answer]]
# How long the calls of some agents wait for those of the others.
_PATIENCE_S = 0.25


def play_in_rounds(
    setup: EpisodeSetup, examples: Sequence[Example], generate: Generate, heartbeat: Callable[[], None]
) -> list[Episode]:
    """Each episode has ended or failed when this returns. The caller releases them."""
    with setup.hosting():
        return _play(setup, examples, generate, heartbeat)


def _play(
    setup: EpisodeSetup, examples: Sequence[Example], generate: Generate, heartbeat: Callable[[], None]
) -> list[Episode]:
    # An episode's number, with a call's number and what it asks, or with None at the episode's end.
    events: queue.SimpleQueue[tuple[int, tuple[int, Ask] | None]] = queue.SimpleQueue()

    def asked(number: int, call: int, ask: Ask) -> None:
        events.put((number, (call, ask)))

    def ended(number: int, _: Episode) -> None:
        events.put((number, None))

    episodes = [
        new_episode(setup, example, functools.partial(asked, number), functools.partial(ended, number))
        for number, example in enumerate(examples)
    ]
    playing = set(range(len(episodes)))
    asks: dict[tuple[int, int], Ask] = {}
    # Environments keep step, so that their samples do not depend on timing. Agents may wait for each other.
    patience_s, due = _PATIENCE_S if setup.agents else math.inf, math.inf
    try:
        for episode in episodes:
            episode.start()
        while playing:
            with contextlib.suppress(queue.Empty):
                number, news = events.get(timeout=0.1)
                if news:
                    asks[number, news[0]] = news[1]
                    due = min(due, time.monotonic() + patience_s)
                else:
                    playing.remove(number)
            if not events.empty():
                continue
            heartbeat()
            for episode in episodes:
                episode.fail_if_overdue()
            calls = sorted(call for call in asks if call[0] in playing)
            if calls and (playing == {number for number, _ in calls} or time.monotonic() >= due):
                for (number, call), answer in zip(calls, generate([asks[call] for call in calls]), strict=True):
                    episodes[number].answer(call, answer)
                asks, due = {}, math.inf
    except BaseException:
        for episode in episodes:
            episode.abandon()
        raise
    return episodes
