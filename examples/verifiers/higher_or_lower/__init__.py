"""Guess a digit in a few tries. An ordinary verifiers environment, which knows nothing of Noria."""

import itertools
import random
import re

import verifiers.v1 as vf

__all__ = ["GuessEnv", "GuessTaskset"]


class GuessData(vf.TaskData):
    digit: int


class GuessTask(vf.Task[GuessData]):
    pass


class GuessTaskset(vf.Taskset[GuessTask, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        for seed in itertools.count():
            prompt = "I am thinking of a digit. Guess it, and answer with the digit alone."
            yield GuessTask(GuessData(prompt=prompt, digit=random.Random(seed).randrange(10)), self.config.task)


class GuessConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()
    tries: int = 3


class GuessEnv(vf.Env[GuessConfig]):
    async def run(self, task, agents):
        distance, hint = 10, None
        async with agents.player.interaction(task) as game:
            for _ in range(self.config.tries):
                turn = await (game.turn(hint) if hint else game.turn())
                if turn.terminated:
                    break
                if not (guess := re.search("[0-9]", turn.last_reply)):
                    hint = "Answer with a digit."
                    continue
                distance = abs(int(guess[0]) - task.data.digit)
                if not distance:
                    break
                hint = "Higher." if int(guess[0]) < task.data.digit else "Lower."
        game.trace.record_reward("closeness", 1 - distance / 10, 1.0)
