"""OpenAI-style servers that each have one habit which misleads a benchmark.

Each word of a prompt is one token, and every question is answered with "Paris".
"""

import contextlib
import itertools
import json
import socket
import struct
import threading
import time
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.streams import CHUNKED, DONE, END, chunk, event, token

PACED_WRITES = 3
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1


class Sound(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    ttft, tpot, can_flush = 0.05, 0.03, True

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if not self.path.endswith("/completions"):
            self.whole({}, 200 if self.can_flush else 404)
        elif not body.get("stream"):
            self.whole({"choices": [{"text": "Paris", "finish_reason": "stop"}]}, 200)
        else:
            self.server.prompts.append(
                prompt := body.get("prompt") or body["messages"][0]["content"]
            )
            self.stream(prompt, body["max_tokens"])

    def whole(self, document, status):
        data = json.dumps(document).encode()
        self.wfile.write(
            b"HTTP/1.1 %d .\r\nContent-Length: %d\r\n\r\n%b" % (status, len(data), data)
        )

    def stream(self, prompt, count):
        self.wfile.write(CHUNKED)
        for index, data in enumerate(self.writes(self.events(prompt, count))):
            self.wfile.write(chunk(data))
            # A client that is kept waiting for a core would find the first chunks in a clump.
            while index < PACED_WRITES and _is_unread(self.connection):
                time.sleep(0.002)
        self.wfile.write(END)

    def events(self, prompt, count):
        usage = self.prefill(prompt) | {"completion_tokens": count}
        yield from self.decode(count)
        yield event(choices=[], usage=usage) + DONE

    def prefill(self, prompt):
        time.sleep(self.ttft)
        return {"prompt_tokens": len(prompt.split())}

    def decode(self, count):
        for index in range(count):
            time.sleep(self.tpot * bool(index))
            yield token()

    def writes(self, events):
        return events


class SeveralToAChunk(Sound):
    def decode(self, count):
        return super().decode(count // 4)


class Bundled(Sound):
    """Its first chunk waits for 24 tokens and carries them all. Each later chunk has one."""

    bundle, tpot = 24, 0.01

    def decode(self, count):
        bundled = min(self.bundle, count)
        time.sleep(self.tpot * (bundled - 1))
        yield token(" a" * bundled)
        for _ in range(count - bundled):
            time.sleep(self.tpot)
            yield token(" a")


class Templated(Sound):
    """It wraps each prompt in a long system prompt, which it has cached."""

    def prefill(self, prompt):
        count = super().prefill(prompt)["prompt_tokens"] + 300
        return {"prompt_tokens": count, "prompt_tokens_details": {"cached_tokens": 300}}


class WarmCache(Sound):
    """Its prefix cache cannot be flushed, and outlives one command."""

    can_flush = False

    def prefill(self, prompt):
        count, is_hit = super().prefill(prompt)["prompt_tokens"], self.is_hit(prompt)
        return {"prompt_tokens": count, "prompt_tokens_details": {"cached_tokens": count * is_hit}}

    def is_hit(self, prompt):
        return self.server.prompts.count(prompt) > 1


class TwoWorkers(Sound):
    """A sound prefill and decode worker. Their metrics are vLLM's, at /ROLE/metrics."""

    counting = threading.Lock()

    def do_GET(self):
        with self.counting:
            lines = self.metrics(self.server.counts[self.path.split("/")[1]])
        data = "".join(f"vllm:{line}\n" for line in lines).encode()
        self.wfile.write(b"HTTP/1.1 200 .\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))

    def metrics(self, counts):
        by_source = 'prompt_tokens_by_source_total{{source="{}"}} {}'
        return [
            by_source.format("local_compute", counts["computed"]),
            by_source.format("external_kv_transfer", counts["transferred"]),
            f"prefix_cache_hits_total {counts['cached']}",
            "num_requests_running 0",
        ]

    def prefill(self, prompt):
        usage = super().prefill(prompt)
        with self.counting:
            for role, tokens in self.work_for(usage["prompt_tokens"]).items():
                self.server.counts[role].update(tokens)
        return usage

    def work_for(self, count):
        """Return what each worker counts for a prompt of so many tokens."""
        return {"prefill": {"computed": count}, "decode": {"transferred": count - 1, "computed": 1}}


class TransferAsCache(TwoWorkers):
    """Decode reports the prompt that prefill sent it as cached. No cache is hit."""

    def prefill(self, prompt):
        usage = super().prefill(prompt)
        return usage | {"prompt_tokens_details": {"cached_tokens": usage["prompt_tokens"]}}


class AlwaysCached(TransferAsCache):
    """Its metrics agree that a cache served every prompt."""

    def work_for(self, count):
        return {"prefill": {"cached": count}, "decode": {"transferred": count}}


class IdlePrefill(TwoWorkers):
    """Requests go straight to decode, which computes every prompt."""

    def work_for(self, count):
        return {"decode": {"computed": count}}


class FailedTransfer(TwoWorkers):
    """Prefill computes every prompt. Nothing reaches decode, which computes it again."""

    def work_for(self, count):
        return {"prefill": {"computed": count}, "decode": {"computed": count}}


class OtherTokenizer(Sound):
    def prefill(self, prompt):
        return {"prompt_tokens": 5 * super().prefill(prompt)["prompt_tokens"]}


class Truncating(Sound):
    def prefill(self, prompt):
        return {"prompt_tokens": min(super().prefill(prompt)["prompt_tokens"], 48)}


class Capped(Sound):
    """A proxy lets only 3 requests through at a time."""

    gate = threading.Semaphore(3)

    def events(self, prompt, count):
        with self.gate:
            yield from super().events(prompt, count)


class Buffered(Sound):
    """A gateway holds the stream back until 5 chunks have gathered."""

    def writes(self, events):
        return iter(lambda: b"".join(itertools.islice(events, 5)), b"")


class HeldOnce(Sound):
    """A router holds the first chunks until prefill has answered, and then passes each on."""

    def writes(self, events):
        yield b"".join(itertools.islice(events, 4))
        yield from events


class AllAtOnce(Sound):
    """The whole answer comes as one chunk."""

    def decode(self, count):
        return list(super().decode(count))[:1]


class Dropping(Sound):
    """It works on every fourth request, and then closes the connection with no answer."""

    def stream(self, prompt, count):
        if (self.server.prompts.index(prompt) + 1) % 4:
            super().stream(prompt, count)
        else:
            time.sleep(0.2)
            self.close_connection = True


class Endless(Sound):
    """It sends empty chunks, and never a token."""

    text = ""

    def decode(self, count):
        while not self.server.closing.wait(self.tpot):
            yield token(self.text)


class IgnoresMaxTokens(Endless):
    text = "a"


def _is_unread(connection):
    """Whether the client, which is on this machine, has yet to read what has reached it."""
    # It asks sock_diag(7) for that one socket, as a walk of /proc/net/tcp takes milliseconds.
    (host, port), (own_host, own_port) = connection.getpeername(), connection.getsockname()
    ends = struct.pack("!HH16s16s", port, own_port, *map(socket.inet_aton, (host, own_host)))
    request = struct.pack("=BBxxi36sIq", socket.AF_INET, socket.IPPROTO_TCP, -1, ends, 0, -1)
    header = struct.pack("=IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        kind, unread = struct.unpack_from("=4xH66xI", kernel.recv(4096))
    return kind == _SOCK_DIAG_BY_FAMILY and unread > 0


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass  # clients here hang up on purpose


@contextlib.contextmanager
def serving(habit):
    with _Server(("127.0.0.1", 0), habit) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.prompts, server.closing = [], threading.Event()
        server.counts = defaultdict(Counter)  # of prompt tokens, by role
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
