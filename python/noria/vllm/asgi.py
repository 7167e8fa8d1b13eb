"""Reading a request and editing a reply, as ASGI messages."""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
Edit = Callable[[dict[str, Any]], None]

MAX_BODY_BYTES = 64 << 20


class Refusal(Exception):
    def __init__(self, status: int, kind: str, message: str) -> None:
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": status}}


def header(message: Message, name: bytes) -> bytes:
    return next((value for key, value in message["headers"] if key.lower() == name), b"")


async def reply(send: Send, status: int, body: object) -> None:
    content = json.dumps(body).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": content})


async def peek_fields(receive: Receive) -> tuple[dict[str, Any], Receive]:
    """The body's fields, or none if it is not a JSON object, and a `receive` that gives the body again."""
    messages: list[Message] = []
    size = 0
    while not messages or messages[-1].get("more_body"):
        messages.append(await receive())
        size += len(messages[-1].get("body", b""))
        if size > MAX_BODY_BYTES:
            raise Refusal(413, "BadRequestError", f"the body is larger than {MAX_BODY_BYTES} bytes")
    try:
        fields = json.loads(b"".join(message.get("body", b"") for message in messages))
    except (ValueError, RecursionError):
        fields = None

    async def replay() -> Message:
        return messages.pop(0) if messages else await receive()

    return fields if isinstance(fields, dict) else {}, replay


def replace_body(scope: Message, receive: Receive, fields: dict[str, Any]) -> Receive:
    """Returns the `receive` that goes with the scope's new headers."""
    content = json.dumps(fields, separators=(",", ":")).encode()
    headers = [(key, value) for key, value in scope["headers"] if key not in (b"content-length", b"transfer-encoding")]
    scope["headers"] = [*headers, (b"content-length", b"%d" % len(content))]

    async def replace() -> Message:
        while (message := await receive()).get("more_body"):
            pass
        return {**message, "body": content} if message["type"] == "http.request" else message

    return replace


def editing(send: Send, edit: Edit) -> Send:
    """Has `edit` change the object of a successful JSON reply, or that of each event in a stream."""
    start: Message = {}
    kind = held = b""

    def edited(text: bytes) -> bytes:
        content = json.loads(text)
        edit(content)
        return json.dumps(content, separators=(",", ":")).encode()

    async def send_edited(message: Message) -> None:
        nonlocal start, kind, held
        if message["type"] == "http.response.start":
            start, kind = message, header(message, b"content-type") if message["status"] == 200 else b""
            if not kind.startswith(b"application/json"):
                await send(message)
        elif kind.startswith(b"text/event-stream"):
            *events, held = (held + message.get("body", b"")).split(b"\n\n")
            events = [b"data: " + edited(event[6:]) if event.startswith(b"data: {") else event for event in events]
            await send({**message, "body": b"".join(event + b"\n\n" for event in events)})
        elif kind.startswith(b"application/json"):
            held += message.get("body", b"")
            if not message.get("more_body"):
                content = edited(held)
                headers = [(key, value) for key, value in start["headers"] if key.lower() != b"content-length"]
                await send({**start, "headers": [*headers, (b"content-length", b"%d" % len(content))]})
                await send({**message, "body": content})
        else:
            await send(message)

    return send_edited
