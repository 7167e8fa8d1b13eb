"""The `openai` client against a router and two replicas."""

import openai
import pytest
from clients import routed
from tiny import assert_same, load, logprobs, make_tokenizer
from waiting import wait_until

MESSAGES = [{"role": "system", "content": "grüß"}, {"role": "user", "content": [{"type": "text", "text": "ab?"}]}]
SAMPLING = {"model": "base", "seed": 5, "extra_body": {"return_token_ids": True, "ignore_eos": True}}


@pytest.fixture(scope="module")
def router(tiny):
    with routed(tiny) as router:
        yield router


@pytest.fixture(scope="module")
def client(router):
    with openai.OpenAI(base_url=router.url + "/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_a_chat_is_the_templates_prompt_and_transformers_logprobs(client, tiny):
    reply = client.chat.completions.create(
        messages=MESSAGES, max_completion_tokens=20, n=2, logprobs=True, top_logprobs=3, **SAMPLING
    )
    tokenizer = make_tokenizer()
    assert reply.prompt_token_ids == tokenizer("grüß<turn>ab?<turn>>").input_ids
    assert (reply.object, reply.usage.completion_tokens) == ("chat.completion", 40)
    for choice in reply.choices:
        assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
        assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
        expected = logprobs(load(tiny), reply.prompt_token_ids, choice.token_ids)
        assert_same([token.logprob for token in choice.logprobs.content], expected)
        assert {len(token.top_logprobs) for token in choice.logprobs.content} == {3}
    assert [model.id for model in client.models.list()] == ["base"]


def test_a_streamed_chat_equals_a_whole_one_and_may_fill_the_context(client):
    whole = client.chat.completions.create(messages=MESSAGES, **SAMPLING)
    assert whole.usage.total_tokens == 512
    *chunks, last = client.chat.completions.create(
        messages=MESSAGES, stream=True, stream_options={"include_usage": True}, **SAMPLING
    )
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == ("length", 512)


def test_a_stop_string_cuts_the_text_and_the_tokens_whole_or_streamed(client, router):
    request = {"prompt": "ab", "max_tokens": 400, **SAMPLING}
    full = client.completions.create(**request).choices[0]
    start = next(i for i in range(20, 400) if full.text[i : i + 3].isascii())
    stop = full.text[start : start + 3]
    stopped = client.completions.create(stop=["never sampled", stop], **request).choices[0]
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (full.text.partition(stop)[0], "stop", stop)
    count = len(stopped.token_ids)
    assert stopped.token_ids == full.token_ids[:count]
    assert [stop in make_tokenizer().decode(full.token_ids[:n]) for n in (count - 1, count)] == [False, True]

    parts = [chunk.choices[0] for chunk in client.completions.create(stop=stop, stream=True, **request)]
    assert "".join(part.text for part in parts) == stopped.text
    assert [token for part in parts for token in part.token_ids] == stopped.token_ids
    assert [part.finish_reason for part in parts[-2:]] == [None, "stop"]
    wait_until(lambda: not any(replica.metric("vllm:num_requests_running") for replica in router.replicas))


def test_the_token_route_gives_the_tokens_and_logprobs_of_a_completion(router, tiny):
    prompt, sampling = [5, 6, 7], {"seed": 5, "max_tokens": 30, "ignore_eos": True, "logprobs": 1}
    tokens = router.choice(prompt, **sampling)["token_ids"]
    end = tokens.index(tokens[10]) + 1

    def generate(sampling=sampling, **fields):
        return router.post("/inference/v1/generate", {"token_ids": prompt, "sampling_params": sampling} | fields)

    status, reply = generate(sampling | {"stop_token_ids": [tokens[10]]}, request_id="mine", model="base")
    (choice,) = reply["choices"]
    assert (status, reply["request_id"], choice["finish_reason"]) == (200, "mine", "stop")
    assert choice["token_ids"] == tokens[:end]
    entries = choice["logprobs"]["content"]
    assert [(entry["token"], entry["token_id"]) for entry in entries] == [(f"token_id:{t}", t) for t in tokens[:end]]
    assert_same([entry["logprob"] for entry in entries], logprobs(load(tiny), prompt, tokens[:end]))
    assert generate({"ignore_eos": True})[1]["usage"]["total_tokens"] == 512
    for bad in ({"token_ids": "ab"}, {"sampling_params": None}, {"features": {"mm_hashes": {}}}):
        status, reply = generate(**bad)
        assert status == 400 and next(iter(bad)) in reply["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"model": "absent"}, openai.NotFoundError, "does not exist"),
        ({"messages": []}, openai.BadRequestError, "messages"),
        ({"messages": [{"content": "a"}]}, openai.BadRequestError, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, openai.BadRequestError, "must be text"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, openai.BadRequestError, "maximum context length"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, openai.BadRequestError, "cannot be read"),
        ({"stop": [""]}, openai.BadRequestError, "stop must be"),
        ({"extra_body": {"chat_template": "x"}}, openai.BadRequestError, "chat_template"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, openai.BadRequestError, "chat_template"),
    ],
)
def test_bad_chats(client, fields, error, message):
    with pytest.raises(error, match=message):
        client.chat.completions.create(**{"model": "base", "messages": MESSAGES} | fields)
