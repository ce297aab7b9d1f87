"""The OpenAI-style side of a simulated engine: requests in, paced tokens out."""

import asyncio
import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from aiohttp import web

# The router passes this on, so a sweep knows a simulator even when it is given only a URL.
HEADERS = {"x-orch-simulated": "1"}


@dataclass(frozen=True)
class Completion:
    body: dict[str, Any]
    is_chat: bool
    prompt: str
    prompt_tokens: int
    max_tokens: int

    @classmethod
    def parse(cls, raw: bytes, is_chat: bool) -> Self:
        try:
            body = json.loads(raw)
            prompt = " ".join(map(_text_of, body["messages"])) if is_chat else body["prompt"]
            # Engines differ on which of these counts if a request has both. Here the lower does.
            limits = (body.get("max_completion_tokens"), body.get("max_tokens"))
            max_tokens = min((int(limit) for limit in limits if limit), default=16)
            # One token for each word, without splitting a long prompt into a list.
            return cls(body, is_chat, prompt, prompt.strip().count(" ") + 1, max_tokens)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise bad_request(f"Malformed request: {error!r}") from None


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part["text"] for part in content)


def error_body(message: str, code: int) -> dict[str, Any]:
    kind = "BadRequestError" if code == 400 else "InternalServerError"
    return {"object": "error", "message": message, "type": kind, "param": None, "code": code}


def bad_request(message: str) -> web.HTTPBadRequest:
    text = json.dumps(error_body(message, 400))
    return web.HTTPBadRequest(text=text, content_type="application/json", headers=HEADERS)


class Reply:
    def __init__(self, request: web.Request, completion: Completion) -> None:
        self._request, self._completion = request, completion
        self._is_stream = bool(completion.body.get("stream"))
        chat_object = "chat.completion.chunk" if self._is_stream else "chat.completion"
        self._envelope = {
            "id": f"simulated-{secrets.token_hex(8)}",
            "object": chat_object if completion.is_chat else "text_completion",
            "created": int(time.time()),
            "model": completion.body.get("model"),
        }

    def add(self, **fields: object) -> None:
        self._envelope |= fields

    async def error(self, message: str, code: int) -> web.StreamResponse:
        """A scheduler's error reaches a stream after its status has gone out as 200."""
        if not self._is_stream:
            return web.json_response(error_body(message, code), status=code, headers=HEADERS)
        response = await self._open_stream()
        await response.write_eof(_event({"error": error_body(message, code)}) + _DONE)
        return response

    async def tokens(self, tokens: list[str], step: float, interval: int) -> web.StreamResponse:
        completion = self._completion
        finish = "length" if len(tokens) == completion.max_tokens else "stop"
        usage = {
            "prompt_tokens": completion.prompt_tokens,
            "completion_tokens": len(tokens),
            "total_tokens": completion.prompt_tokens + len(tokens),
        }
        if not self._is_stream:
            await asyncio.sleep(step * len(tokens))
            body = self._chunk("".join(tokens), finish) | {"usage": usage}
            return web.json_response(body, headers=HEADERS)

        response, start = await self._open_stream(), time.monotonic()
        if completion.is_chat:
            await response.write(_event(self._chunk("", None)))
        for begin, end in _chunks(len(tokens), interval):
            await asyncio.sleep(start + (end - 1) * step - time.monotonic())
            reason = finish if end == len(tokens) else None
            await response.write(_event(self._chunk("".join(tokens[begin:end]), reason)))
        wants_usage = (completion.body.get("stream_options") or {}).get("include_usage")
        last = _event(self._envelope | {"choices": [], "usage": usage}) if wants_usage else b""
        await response.write_eof(last + _DONE)
        return response

    async def _open_stream(self) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream", **HEADERS})
        await response.prepare(self._request)
        return response

    def _chunk(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        content: dict[str, Any] = {"text": text}
        if self._completion.is_chat:
            key = "delta" if self._is_stream else "message"
            content = {key: {"role": "assistant", "content": text}}
        choice = {"index": 0, **content, "finish_reason": finish_reason}
        return self._envelope | {"choices": [choice], "usage": None}


_DONE = b"data: [DONE]\n\n"


def _event(content: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


def _chunks(count: int, interval: int) -> Iterator[tuple[int, int]]:
    """The first token goes out alone, then `interval` at a time, then the rest."""
    ends = [*range(1, count, interval), count] if count else []
    return zip([0, *ends], ends, strict=False)
