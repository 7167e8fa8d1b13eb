"""Writes games.jsonl: games of a scripted player, for a warm start by `objective = "sft"`.

The player knows the rules but no English. It keeps each G, and fills the other places with random untried letters.
"""

import argparse
import csv
import json
import random
import string
from pathlib import Path

from wordle import Wordle

HERE = Path(__file__).parent


def play(game: Wordle, secret: str, rng: random.Random) -> list[dict[str, str]]:
    untried, found, messages = rng.sample(string.ascii_lowercase, 26), [""] * len(secret), []
    reply: str | None = game.reset(secret)
    while reply is not None:
        letters = [letter or untried.pop() for letter in found]
        messages += [{"role": "user", "content": reply}, {"role": "assistant", "content": " ".join(letters)}]
        reply = game.guess(messages[-1]["content"])
        found = [letter if letter == right else "" for letter, right in zip(letters, secret, strict=True)]
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, default=3200)
    parser.add_argument("--words", type=Path, default=HERE / "train.csv")
    parser.add_argument("--output", type=Path, default=HERE / "games.jsonl")
    arguments = parser.parse_args()
    with arguments.words.open(newline="") as rows:
        secrets = [row["secret"] for row in csv.DictReader(rows)]
    game, rng, total = Wordle(), random.Random(0), 0.0
    with arguments.output.open("w") as output:
        for number in range(arguments.games):
            print(json.dumps({"messages": play(game, secrets[number % len(secrets)], rng)}), file=output)
            total += game.get_reward()
    print(f"wrote {arguments.output}; the player's mean reward is {total / arguments.games:.3f}")


if __name__ == "__main__":
    main()
