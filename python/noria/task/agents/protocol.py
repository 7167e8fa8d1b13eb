"""What an agent may send, and the errors that it gets back, in OpenAI's form. Fields that are not here are ignored."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

# The name that agents are given. Any other that they ask for means the same.
MODEL = "policy"

_Token = Annotated[int, Field(ge=0, lt=2**31)]
_Length = Annotated[int, Field(ge=1)]


class ApiError(Exception):
    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def bad_key() -> ApiError:
    return ApiError("Incorrect API key for this address. A key ends with its episode.", "invalid_api_key", 401)


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class Limits(_Fields):
    """Temperature and the like are the run's, because the trainer must compute the distribution that was sampled."""

    n: Annotated[int, Field(ge=1, le=128)] | None = None
    max_tokens: _Length | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = []
    stop_token_ids: Annotated[list[_Token], Field(max_length=1024)] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _none_one_or_several(cls, value: Any) -> Any:
        return ([value] if isinstance(value, str) else value) if value else []


class _Name(_Fields):
    name: Annotated[str, Field(min_length=1)]


class _Function(_Name):
    parameters: dict[str, Any] | None = None


class _Tool(_Fields):
    type: Literal["function"] = "function"
    function: _Function


class _StreamOptions(_Fields):
    include_usage: bool | None = None


class ChatRequest(Limits):
    model: str | None = None
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: _Length | None = None
    # As they were sent, since the chat template shows them key by key.
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    # vLLM's.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    return_token_ids: bool | None = None

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        for tool in tools or []:
            _Tool.model_validate(tool)
        return tools


class TokenRequest(_Fields):
    model: str | None = None
    token_ids: Annotated[list[_Token], Field(min_length=1)]
    sampling_params: Limits | None = None
    stream: Literal[False] | None = None
    features: None = None


_Request = TypeVar("_Request", bound=_Fields)


def parse(kind: type[_Request], body: bytes) -> _Request:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ApiError(f"{'.'.join(map(str, problem['loc'])) or 'the request'}: {problem['msg']}") from None


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}
