"""The OpenAI-style API of a simulated engine: it parses requests, and sends paced answers."""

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
_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True)
class Completion:
    """A parsed request to the completions endpoint or the chat endpoint."""

    body: dict[str, Any]
    is_chat: bool
    prompt: str
    prompt_tokens: int
    max_tokens: int

    @classmethod
    def parse(cls, raw: bytes, is_chat: bool) -> Self:
        """Parse a request's body, and raise an HTTP 400 response if it is malformed."""
        try:
            body = json.loads(raw)
            prompt = " ".join(map(_text_of, body["messages"])) if is_chat else body["prompt"]
            # Engines differ on which of these counts if a request has both. Here the lower does.
            limits = (body.get("max_completion_tokens"), body.get("max_tokens"))
            max_tokens = min((int(limit) for limit in limits if limit), default=16)
            # A word is one token. Counting spaces avoids splitting a long prompt into a list.
            return cls(body, is_chat, prompt, prompt.strip().count(" ") + 1, max_tokens)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise bad_request(f"Malformed request: {error!r}") from None


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part["text"] for part in content)


def bad_request(message: str) -> web.HTTPBadRequest:
    text = json.dumps(_error_body(message, 400))
    return web.HTTPBadRequest(text=text, content_type="application/json", headers=HEADERS)


def _error_body(message: str, code: int) -> dict[str, Any]:
    kind = "BadRequestError" if code == 400 else "InternalServerError"
    return {"object": "error", "message": message, "type": kind, "param": None, "code": code}


class Reply:
    """The response to one completion request, streamed or whole as the request asked."""

    def __init__(self, request: web.Request, completion: Completion) -> None:
        self._request = request
        self._completion = completion
        self._is_stream = bool(completion.body.get("stream"))
        chat_object = "chat.completion.chunk" if self._is_stream else "chat.completion"
        self._envelope = {
            "id": f"simulated-{secrets.token_hex(8)}",
            "object": chat_object if completion.is_chat else "text_completion",
            "created": int(time.time()),
            "model": completion.body.get("model"),
        }

    def add_fields(self, **fields: object) -> None:
        """Add top-level JSON fields to the response, or to every chunk of it."""
        self._envelope |= fields

    async def send_error(self, message: str, code: int) -> web.StreamResponse:
        """Answer with an error. A stream gets status 200 and an error event, as from an engine."""
        if not self._is_stream:
            return web.json_response(_error_body(message, code), status=code, headers=HEADERS)
        response = await self._open_stream()
        await response.write_eof(_event({"error": _error_body(message, code)}) + _DONE)
        return response

    async def send_tokens(
        self, tokens: list[str], seconds_per_token: float = 0, tokens_per_chunk: int = 1
    ) -> web.StreamResponse:
        """Answer with these tokens, at this pace."""
        completion = self._completion
        finish_reason = "length" if len(tokens) == completion.max_tokens else "stop"
        usage = {
            "prompt_tokens": completion.prompt_tokens,
            "completion_tokens": len(tokens),
            "total_tokens": completion.prompt_tokens + len(tokens),
        }
        if not self._is_stream:
            await asyncio.sleep(seconds_per_token * len(tokens))
            body = self._chunk("".join(tokens), finish_reason) | {"usage": usage}
            return web.json_response(body, headers=HEADERS)

        response = await self._open_stream()
        start = time.monotonic()
        if completion.is_chat:
            await response.write(_event(self._chunk("", None)))
        for begin, end in _chunk_bounds(len(tokens), tokens_per_chunk):
            await asyncio.sleep(start + (end - 1) * seconds_per_token - time.monotonic())
            reason = finish_reason if end == len(tokens) else None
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


def _event(content: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


def _chunk_bounds(tokens: int, tokens_per_chunk: int) -> Iterator[tuple[int, int]]:
    """Return the (begin, end) token indexes of each chunk. The first chunk has one token."""
    ends = [*range(1, tokens, tokens_per_chunk), tokens] if tokens else []
    return zip([0, *ends], ends, strict=False)
