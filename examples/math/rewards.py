from math_verify import parse, verify

# The config's max_completion_length.
MAX_TOKENS = 3000


def boxed_answer(
    completions: list[list[dict[str, str]]],
    completion_ids: list[list[int]],
    reward_model: list[dict[str, str]],
    **_: object,
) -> list[float]:
    """1 if the completion ends by itself and its last \\boxed{} equals the dataset's answer."""
    rows = zip(completions, completion_ids, reward_model, strict=True)
    return [
        float(len(tokens) < MAX_TOKENS and _equal(_last_box(reply[0]["content"]), truth["ground_truth"]))
        for reply, tokens, truth in rows
    ]


def _last_box(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:end]
    return None


def _equal(answer: str | None, truth: str) -> bool:
    if answer is None:
        return False
    # Some of the dataset's answers are words, which math_verify does not parse.
    return answer.split() == truth.split() or verify(parse(f"${truth}$"), parse(f"${answer}$"))
