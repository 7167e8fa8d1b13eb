"""The same game behind an OpenEnv server: `python server.py [--host H] [--port P]`."""

import argparse

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from wordle import Wordle


class Guess(Action):
    text: str


class Reply(Observation):
    text: str | None


class WordleService(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, secret: str = "cat", **_: object) -> Reply:
        self._game = Wordle()
        return Reply(text=self._game.reset(secret))

    def step(self, action: Guess, **_: object) -> Reply:
        text = self._game.guess(action.text)
        return Reply(text=text, done=text is None, reward=self._game.get_reward())

    @property
    def state(self) -> State:
        return State()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8800)
    arguments = parser.parse_args()
    # Each open episode holds a session.
    app = create_fastapi_app(WordleService, Guess, Reply, max_concurrent_envs=2048)
    uvicorn.run(app, host=arguments.host, port=arguments.port, log_level="warning")
