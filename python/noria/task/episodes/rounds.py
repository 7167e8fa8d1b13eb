"""Episodes for an evaluation, which asks for one version's answers a batch at a time."""

import functools
import queue
from collections.abc import Callable, Sequence

from noria.task.data import Example
from noria.task.episodes.episode import Episode
from noria.task.episodes.setup import EpisodeSetup

# From prompts to their completions.
Generate = Callable[[list[list[int]]], list[list[int]]]


def play_in_rounds(
    setup: EpisodeSetup, examples: Sequence[Example], generate: Generate, heartbeat: Callable[[], None]
) -> list[Episode]:
    """Each episode has ended or failed when this returns. The caller releases them."""
    # An episode's number, with the tokens to append or with None at its end.
    events: queue.SimpleQueue[tuple[int, list[int] | None]] = queue.SimpleQueue()

    def report(number: int, news: list[int] | Episode) -> None:
        events.put((number, news if isinstance(news, list) else None))

    reporters = [functools.partial(report, number) for number in range(len(examples))]
    episodes = [Episode(setup, example, told, told) for example, told in zip(examples, reporters, strict=True)]
    contexts: dict[int, list[int]] = {number: [] for number in range(len(episodes))}
    try:
        for episode in episodes:
            episode.start()
        while contexts:
            for _ in range(len(contexts)):
                number, addition = _next_event(events, episodes, heartbeat)
                if addition is None:
                    del contexts[number]
                else:
                    contexts[number] += addition
            answers = generate(list(contexts.values())) if contexts else []
            for number, tokens in zip(contexts, answers, strict=True):
                contexts[number] += tokens
                episodes[number].answer(tokens)
    except BaseException:
        for episode in episodes:
            episode.abandon()
        raise
    return episodes


def _next_event(
    events: queue.SimpleQueue[tuple[int, list[int] | None]], episodes: list[Episode], heartbeat: Callable[[], None]
) -> tuple[int, list[int] | None]:
    while True:
        try:
            return events.get(timeout=0.1)
        except queue.Empty:
            heartbeat()
            for episode in episodes:
                episode.fail_if_overdue()
