"""Plays through OpenEnv's client, against the server at WORDLE_URL."""

import os

from openenv.core import GenericEnvClient


class RemoteWordle:
    def __init__(self) -> None:
        self._client = GenericEnvClient(base_url=os.environ.get("WORDLE_URL", "http://127.0.0.1:8800"))

    # Async methods share one event loop, where sync ones would each need a thread for their client.
    async def reset(self, secret: str, **_: object) -> str:
        self._reward = 0.0
        return (await self._client.reset(secret=secret)).observation["text"]

    async def guess(self, text: str) -> str | None:
        """Plays a word, and returns its marks, or nothing once the game is over.

        Args:
            text: A word, with or without spaces between its letters.
        """
        result = await self._client.step({"text": text})
        self._reward = result.reward
        return result.observation["text"]

    def get_reward(self) -> float:
        return self._reward
