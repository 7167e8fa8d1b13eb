import re

Chats = list[list[dict[str, str]]]


def accuracy(completions: Chats, label: list[str], labels: list[list[str]]) -> list[float]:
    """1 for naming the right label and no other."""
    return [
        float([name for name in names if re.search(rf"\b{name}\b", reply[0]["content"].lower())] == [right])
        for reply, right, names in zip(completions, label, labels, strict=True)
    ]


def label_alone(completions: Chats, labels: list[list[str]]) -> list[float]:
    """1 for an answer that is a label and nothing else."""
    return [
        float(reply[0]["content"].strip(" \n.").lower() in names)
        for reply, names in zip(completions, labels, strict=True)
    ]
