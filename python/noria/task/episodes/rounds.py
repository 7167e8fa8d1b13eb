"""Episodes for an evaluation, which asks for one version's answers a batch at a time."""

import contextlib
import functools
import queue
from collections.abc import Callable, Sequence

from noria._core import Answer, Ask
from noria.task.data import Example
from noria.task.episodes.episode import Episode
from noria.task.episodes.setup import EpisodeSetup

Generate = Callable[[list[Ask]], list[Answer]]


def play_in_rounds(
    setup: EpisodeSetup, examples: Sequence[Example], generate: Generate, heartbeat: Callable[[], None]
) -> list[Episode]:
    """Each episode has ended or failed when this returns. The caller releases them."""
    # An episode's number, with a call's number and what it asks, or with None at the episode's end.
    events: queue.SimpleQueue[tuple[int, tuple[int, Ask] | None]] = queue.SimpleQueue()

    def asked(number: int, call: int, ask: Ask) -> None:
        events.put((number, (call, ask)))

    def ended(number: int, _: Episode) -> None:
        events.put((number, None))

    episodes = [
        Episode(setup, example, functools.partial(asked, number), functools.partial(ended, number))
        for number, example in enumerate(examples)
    ]
    playing = set(range(len(episodes)))
    asks: dict[tuple[int, int], Ask] = {}
    try:
        for episode in episodes:
            episode.start()
        while playing:
            with contextlib.suppress(queue.Empty):
                number, news = events.get(timeout=0.1)
                if news:
                    asks[number, news[0]] = news[1]
                else:
                    playing.remove(number)
            if not events.empty():
                continue
            heartbeat()
            for episode in episodes:
                episode.fail_if_overdue()
            if playing and playing <= {number for number, _ in asks}:
                calls = sorted(call for call in asks if call[0] in playing)
                for (number, call), answer in zip(calls, generate([asks[call] for call in calls]), strict=True):
                    episodes[number].answer(call, answer)
                asks.clear()
    except BaseException:
        for episode in episodes:
            episode.abandon()
        raise
    return episodes
