"""What can be tested of `noria.vllm` without vLLM. tests/interop has the rest."""

import asyncio
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from clients import NORIA
from commands import fail, succeed
from noria.vllm import asgi
from tiny import make_adapter


def test_the_command_becomes_vllm_without_loading_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    program = tmp_path / "vllm"
    program.write_text(
        f"#!{sys.executable}\nimport json, os, sys\nprint('a log line')\n"
        "json.dump([sys.argv[1:], os.environ['NORIA_BUCKET']], open(int(os.environ['NORIA_ANNOUNCE_FD']), 'w'))"
    )
    program.chmod(0o755)
    flags = ["--engine=vllm", f"--bucket={tmp_path}", "--port=0", "--max-lora-rank=24", "--", "-tp", "2"]
    environment = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(tmp_path), "NORIA_API_KEY": "hunter2"}
    output = subprocess.check_output([*NORIA, "serve", "org/model", *flags], env=environment, text=True)
    arguments, bucket = json.loads(output)
    assert (arguments[:2], arguments[-2:], bucket) == (["serve", "org/model"], ["-tp", "2"], str(tmp_path))
    assert {"--enable-lora", "--max-lora-rank=32", "--host=127.0.0.1", "processed_logprobs"} <= set(arguments)
    assert "--max-model-len=-1" in arguments
    assert "--port=0" not in arguments and "hunter2" not in output


def test_usage_errors(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "vllm command on PATH" in fail(2, "serve", "org/model", "--engine=vllm", "--port=0")
    assert "only --engine vllm" in fail(2, "serve", "org/model", "--", "-tp", "2")


def test_a_body_in_pieces_is_replaced_and_a_disconnect_still_arrives():
    messages = [
        {"type": "http.request", "body": b'{"a"', "more_body": True},
        {"type": "http.request", "body": b": 1}"},
        {"type": "http.disconnect"},
    ]
    scope = {"headers": [(b"transfer-encoding", b"chunked"), (b"host", b"here")]}

    async def original():
        return messages.pop(0)

    async def read_twice():
        fields, receive = await asgi.peek_fields(original)
        receive = asgi.replace_body(scope, receive, fields | {"b": 2})
        return await receive(), await receive()

    assert asyncio.run(read_twice()) == (
        {"type": "http.request", "body": b'{"a":1,"b":2}'},
        {"type": "http.disconnect"},
    )
    assert scope["headers"] == [(b"host", b"here"), (b"content-length", b"13")]


@pytest.mark.parametrize(
    ("status", "kind", "body", "expected"),
    [
        (200, b"application/json", b'{"a": 1}', b'{"a":1,"b":2}'),
        (200, b"text/event-stream", b'data: {"a": 1}\n\ndata: [DONE]\n\n', b'data: {"a":1,"b":2}\n\ndata: [DONE]\n\n'),
        (404, b"application/json", b'{"a": 1}', b'{"a": 1}'),
    ],
)
def test_a_reply_is_edited_wherever_it_is_cut(status, kind, body, expected):
    async def deliver(cut):
        sent = []

        async def collect(message):
            sent.append(message)

        send = asgi.editing(collect, lambda content: content.update(b=2))
        await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind)]})
        await send({"type": "http.response.body", "body": body[:cut], "more_body": True})
        await send({"type": "http.response.body", "body": body[cut:]})
        return b"".join(message["body"] for message in sent[1:])

    assert {asyncio.run(deliver(cut)) for cut in range(len(body))} == {expected}


def test_vllm_gets_the_base_of_an_adapter_and_the_way_to_load_it(tiny, tmp_path):
    adapter = make_adapter(tiny, tmp_path / "adapter", r=24)

    def arguments(*flags):
        with mock.patch("noria.vllm.command.become_vllm", side_effect=SystemExit(0)) as become:
            succeed("serve", adapter, "--engine=vllm", "--port=0", "--device=cpu", *flags)
        return become.call_args.args[:3]

    model, flags, extra = arguments("--load-in-4bit", "--trust-remote-code")
    assert (model, extra) == (str(tiny), [f"--lora-modules={adapter}={adapter}", "--trust-remote-code"])
    assert (flags["quantization"], flags["max-lora-rank"]) == ("bitsandbytes", 32)
    assert {"--return-sampling-mask", "--enable-scale-out"} <= set(arguments("--return-sampling-mask")[2])
    model, flags, extra = arguments(f"--bucket={tmp_path / 'bucket'}")
    assert (model, flags["served-model-name"], flags["quantization"], extra) == (str(tiny), str(tiny), None, [])
