"""What one episode's address serves."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from noria._core import Answer
from noria.chat import Message
from noria.task.agents.conversation import Conversation
from noria.task.agents.line import Line
from noria.task.agents.policy import Policy
from noria.task.agents.protocol import MODEL, ApiError, ChatRequest, Limits, TokenRequest, parse, usage
from noria.task.agents.tree import Tree, Turn
from noria.task.tool_calls.parser import for_openai

Json = dict[str, Any]
# A request that is far too long is refused without the cost of tokenizing it.
_MOST_BYTES_A_TOKEN = 256


class Routes:
    def __init__(self, policy: Policy, line: Line, tree: Tree) -> None:
        self._policy, self._line, self._tree = policy, line, tree
        self.last_refusal: str | None = None

    def serve(self, method: str, path: str, body: bytes) -> Json | list[Json]:
        """The response, or the events of a stream. Throws ApiError."""
        try:
            if (method, path) == ("POST", "/v1/chat/completions"):
                return self._chat(body)
            if (method, path) == ("POST", "/inference/v1/generate"):
                return self._generate(parse(TokenRequest, body))
            if (method, path) == ("GET", "/v1/models"):
                return {"object": "list", "data": [self._card()]}
            if (method, path) == ("GET", f"/v1/models/{MODEL}"):
                return self._card()
            advice = "an agent in training must use the Chat Completions API, POST /v1/chat/completions"
            raise ApiError(f"{method} {path} is not served: {advice}", "unknown_url", 404)
        except ApiError as error:
            self.last_refusal = str(error)
            raise

    def _card(self) -> Json:
        card = {"id": MODEL, "object": "model", "created": 0, "owned_by": "noria", "root": self._policy.config.model}
        return card | {"max_model_len": self._policy.context}

    def _chat(self, body: bytes) -> Json | list[Json]:
        if len(body) > _MOST_BYTES_A_TOKEN * self._policy.context:
            raise self._line.too_long(f"{len(body)} bytes")
        request = parse(ChatRequest, body)
        request.max_tokens = request.max_completion_tokens or request.max_tokens
        if (request.response_format or {}).get("type") == "json_schema":
            raise ApiError(
                "response_format cannot enforce a schema, since training needs answers that were sampled freely; "
                "describe the form in the prompt, or make it a tool's parameters"
            )
        conversation = Conversation(self._policy, self._tree, request)
        answers = self._line.sample(conversation.context, request)
        choices = [
            self._choice(request, index, answer, conversation.record(answer.tokens))
            for index, answer in enumerate(answers)
        ]
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": request.model or MODEL}
        head |= {"prompt_token_ids": conversation.context} if request.return_token_ids else {}
        counts = usage(len(conversation.context), sum(len(answer.tokens) for answer in answers))
        if not request.stream:
            return head | {"object": "chat.completion", "choices": choices, "usage": counts}
        head["object"] = "chat.completion.chunk"
        events = [head | {"choices": [delta]} for choice in choices for delta in _deltas(choice)]
        wants_usage = request.stream_options and request.stream_options.include_usage
        return events + ([head | {"choices": [], "usage": counts}] if wants_usage else [])

    def _choice(self, request: ChatRequest, index: int, answer: Answer, message: Message) -> Json:
        reason = "length" if answer.truncated else "tool_calls" if "tool_calls" in message else "stop"
        choice = {"index": index, "message": for_openai(message), "finish_reason": reason, "logprobs": None}
        if request.logprobs:
            texts = [self._policy.text.tokenizer.decode([token]) for token in answer.tokens]
            choice["logprobs"] = _logprobs(texts, answer)
        return choice | ({"token_ids": answer.tokens} if request.return_token_ids else {})

    def _generate(self, request: TokenRequest) -> Json:
        context, decode = request.token_ids, self._policy.text.decode
        parent = self._tree.find_tokens(context)
        answers = self._line.sample(context, request.sampling_params or Limits())
        for index, answer in enumerate(answers):
            read = "" if index else decode(context[parent.length if parent else 0 :])
            self._tree.add_tokens(Turn(parent, context, answer.tokens), read, decode(answer.tokens))
        choices = [
            {
                "index": index,
                "token_ids": answer.tokens,
                "logprobs": _logprobs([f"token_id:{token}" for token in answer.tokens], answer),
                "finish_reason": "length" if answer.truncated else "stop",
            }
            for index, answer in enumerate(answers)
        ]
        return {
            "request_id": secrets.token_hex(12),
            "model": request.model or MODEL,
            "created": int(time.time()),
            "choices": choices,
            "usage": usage(len(context), sum(len(answer.tokens) for answer in answers)),
        }


def _logprobs(texts: list[str], answer: Answer) -> Json:
    entries = zip(texts, answer.logprobs, strict=True)
    return {"content": [{"token": t, "logprob": p, "bytes": list(t.encode()), "top_logprobs": []} for t, p in entries]}


def _deltas(choice: Json) -> Iterator[Json]:
    """Of a whole answer: an agent acts on no less, and an error can then still have its status."""
    message = choice["message"]
    deltas: list[Json] = [{"role": "assistant", "content": None if message["content"] is None else ""}]
    deltas += [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
    deltas += [{"tool_calls": [{"index": index} | call]} for index, call in enumerate(message.get("tool_calls", []))]
    for delta in deltas:
        yield {"index": choice["index"], "delta": delta, "finish_reason": None, "logprobs": None}
    yield {key: value for key, value in choice.items() if key != "message"} | {"delta": {}}


def to_wire(response: Json | list[Json]) -> tuple[str, bytes]:
    """Its media type and its bytes."""
    if isinstance(response, dict):
        return "application/json", json.dumps(response).encode()
    return "text/event-stream", "".join(f"data: {data}\n\n" for data in [*map(json.dumps, response), "[DONE]"]).encode()
