def exact_match(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """1 if the whole completion is the expected answer."""
    return [float(reply[0]["content"].strip() == expected) for reply, expected in zip(completions, answer, strict=True)]
