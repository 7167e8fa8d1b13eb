"""A two-turn task behind a real OpenEnv server. The second answer is right or wrong only by the first reply."""

import socket

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Say(Action):
    text: str


class Heard(Observation):
    text: str | None


class Hint(Environment):
    """After the hint x it wants ASCII, and after y anything else."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, letter="x", **_):
        self.letter, self.hinted = letter, False
        return Heard(text="go")

    def step(self, action, **_):
        if not self.hinted:
            self.hinted = True
            return Heard(text=self.letter * 12)
        right = [character.isascii() == (self.letter == "x") for character in action.text]
        return Heard(text=None, done=True, reward=sum(right) / max(len(right), 1))

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    app = create_fastapi_app(Hint, Say, Heard, max_concurrent_envs=2048)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
