"""The load generator, as real processes against a scripted server."""

import asyncio
import datetime
import fcntl
import ipaddress
import socket
import ssl
import statistics
import sys
import termios
import threading
import time

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from orchestrator.bench.load import generator
from orchestrator.bench.load.client import Client
from orchestrator.bench.load.messages import Batch, Report, Request
from orchestrator.bench.load.process import TICK_SECONDS
from orchestrator.deploy.allocations.local import LocalChannel
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.target import Target
from tests.support.streams import (
    CHUNKED,
    DONE,
    END,
    PLAIN,
    ScriptedServer,
    chunk,
    event,
    token,
    usage,
)
from tests.support.system import PATIENCE_SECONDS, eventually

TWO = token() * 2


def start_generator():
    return generator.LoadGenerator(lambda: LocalChannel([sys.executable, "-m", generator.MODULE]))


@pytest.fixture(scope="module")
def load():
    with start_generator() as started:
        yield started


@pytest.fixture
def fresh_load():
    with start_generator() as started:
        yield started


def send(load, server, count=3, concurrency=1, processes=1, go_on=lambda *_: True, **target):
    requests = [Request(0, 4, 2, 2)] * count
    batch = Batch(
        Target(server.url, 'a "model"', **target), b" a b", "<\n", ">", requests, concurrency
    )
    return load.run(batch, processes, go_on)


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([CHUNKED, chunk(TWO + usage(2) + DONE), END], ""),
        ([CHUNKED, chunk(TWO + usage(2)), END], ""),
        ([PLAIN, TWO, usage(2), DONE, None], ""),
        ([PLAIN, TWO, usage(2), DONE], ""),  # never closes
        ([bytes([byte]) for byte in CHUNKED + chunk(TWO + usage(2) + DONE) + END], ""),
        (
            [CHUNKED, chunk(TWO + event(error={"message": "lost"}) + usage(2) + DONE), END],
            "error event",
        ),
        ([CHUNKED, chunk(event(object="error", message="lost")), END], "error event"),
        ([CHUNKED, chunk(TWO + usage(2)), None], "cut stream"),
        ([PLAIN, token(), None], "cut stream"),
        ([None], "dropped"),
        ([CHUNKED, chunk(TWO + DONE), END], "missing usage"),
        ([CHUNKED, chunk(token() + usage(1) + DONE), END], "too few tokens"),
        ([CHUNKED, chunk(usage(2) + DONE), END], "too few tokens"),
        ([CHUNKED, chunk(TWO + usage(10**30) + DONE), END], "bad event"),
        ([CHUNKED, chunk(event(error="lost"))], "error event"),  # and it never ends
        ([CHUNKED, chunk(b"data: {'a'}\n\n" + TWO + usage(2) + DONE), END], "bad event"),
        ([b"HTTP/1.1 503 No\r\nContent-Length: 4\r\n\r\nbusy"], "HTTP 503"),
        ([b"SSH-2.0-OpenSSH\r\n"], "bad response"),
    ],
)
def test_each_ending_is_a_success_or_a_named_failure(load, pieces, cause):
    with ScriptedServer(lambda body: pieces) as server:
        measurement = send(load, server)
    assert [outcome.failure for outcome in measurement.outcomes] == [cause] * 3
    assert measurement.gaps.count == (0 if cause else 3)
    assert len(server.seen) == 3


def test_a_request_that_crosses_the_close_of_an_idle_connection_is_sent_again_and_counted():
    async def send_as_it_closes(client):
        await client.connect()
        # Nothing is awaited here, so the client does not see the close before it writes.
        eventually(lambda: server.connections)[0].shutdown(socket.SHUT_RDWR)
        await client.run()

    with ScriptedServer() as server:
        batch = Batch(Target(server.url, "m"), b" a b", "", "", [Request(0, 4, 2, 2)] * 2, 1)
        asyncio.run(send_as_it_closes(client := Client(batch, {})))
    assert [(o.failure, o.was_resent) for o in client.outcomes] == [("", True), ("", False)]
    assert len(server.seen) == 2


def test_each_piece_of_an_answer_is_acknowledged_at_once(load):
    """A router that leaves Nagle's algorithm on would otherwise hold the first chunk for 40 ms."""
    waits = []

    def until_acknowledged(body):
        yield CHUNKED
        began = time.monotonic()
        while fcntl.ioctl(server.connections[0], termios.TIOCOUTQ, bytes(4)) != bytes(4):
            time.sleep(0.001)
        waits.append(time.monotonic() - began)
        yield from (chunk(TWO + usage(2) + DONE), END)

    with ScriptedServer(until_acknowledged) as server:
        send(load, server, count=40)
    # The kernel's timer is never shorter than 40 ms, and a busy machine delays only some.
    assert statistics.median(waits) < 0.035


def test_a_stream_that_only_pings_has_stalled(load):
    def ping(body):
        yield from (CHUNKED, chunk(token()))
        while not server.closing.wait(0.01):
            yield chunk(b": ping\n\n")

    with ScriptedServer(ping) as server:
        (outcome,) = send(load, server, count=1, stall_timeout=0.2).outcomes
    assert outcome.failure == "stall"


def test_streams_are_shared_among_processes_and_each_keeps_one_connection(load):
    together = threading.Barrier(7)

    def when_all_are_here(body):
        together.wait(PATIENCE_SECONDS)
        return [CHUNKED, chunk(TWO + usage(2) + DONE), END]

    with ScriptedServer(when_all_are_here) as server:
        measurement = send(load, server, count=21, concurrency=7, processes=3)
    assert [outcome.failure for outcome in measurement.outcomes] == [""] * 21
    assert sorted(len(report.outcomes) for report in measurement.reports) == [6, 6, 9]
    assert len({address for *_, address in server.seen}) == 7


def test_without_keep_alive_each_request_has_a_connection_of_its_own(load):
    with ScriptedServer() as server:
        outcomes = send(load, server, count=4, concurrency=2, keeps_alive=False).outcomes
    assert [outcome.failure for outcome in outcomes] == [""] * 4
    assert len(server.connections) == 4


def test_without_keep_alive_a_request_does_not_wait_for_the_other_streams_to_connect():
    streams, connections = 100, {}
    with ScriptedServer() as server:
        target = Target(server.url, "m", keeps_alive=False)
        batch = Batch(target, b" a b", "", "", [Request(0, 4, 2, 2)] * streams, streams)
        client = Client(batch, connections)
        asyncio.run(client.run())
    assert [outcome.failure for outcome in client.outcomes] == [""] * streams
    first_written = connections[0].stream.sent
    last_began_to_connect = client.outcomes[-1].sent
    assert client.outcomes[0].sent < first_written < last_began_to_connect


def test_a_load_process_reports_how_late_it_ran_and_its_cpu_time():
    stopped_seconds = 0.3
    earlier_children = set(psutil.Process().children())

    def stop_the_load_process(body):
        (process,) = set(psutil.Process().children()) - earlier_children
        assert is_running.wait(PATIENCE_SECONDS)
        process.suspend()
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        time.sleep(stopped_seconds)
        process.resume()
        return [CHUNKED, chunk(TWO + usage(2) + DONE), END]

    def note_progress(finished, seconds):
        if seconds > TICK_SECONDS:
            is_running.set()
        return True

    is_running = threading.Event()
    with ScriptedServer(stop_the_load_process) as server, start_generator() as load:
        (report,) = send(load, server, count=1, go_on=note_progress).reports
    assert report.max_lag >= stopped_seconds - TICK_SECONDS
    most_ticks = report.seconds / TICK_SECONDS
    assert report.max_lag / most_ticks <= report.mean_lag < report.max_lag
    assert 0 < report.cpu_seconds < report.seconds


def test_an_abort_keeps_what_had_finished(load):
    def only_the_first(body):
        return [CHUNKED, chunk(TWO + usage(2) + DONE), END] if len(server.seen) == 1 else []

    with ScriptedServer(only_the_first) as server:
        measurement = send(load, server, go_on=lambda finished, _: not finished)
    assert [outcome.failure for outcome in measurement.outcomes] == ["", "stopped", "not sent"]


def test_the_requests_of_both_endpoints(load):
    with ScriptedServer() as server:
        send(load, server, count=1)
        send(load, server, count=1, is_chat=True)
    (path, _, body, _), (chat_path, _, chat, _) = server.seen
    assert (path, chat_path) == ("/v1/completions", "/v1/chat/completions")
    assert body.pop("prompt") == "<\n a b>"
    assert chat.pop("messages") == [{"role": "user", "content": " a b"}]
    options = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    assert body == chat == {"model": 'a "model"', "max_tokens": 2, "temperature": 0, **options}


def self_signed(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(certificate.public_bytes(pem) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


def test_https_is_verified_and_carries_the_key(load, fresh_load, tmp_path, monkeypatch):
    with ScriptedServer(tls=self_signed(tmp_path / "own.pem")) as server:
        assert "verify failed" in send(load, server, api_key="key").examples["no connection"]
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "own.pem"))
        assert send(fresh_load, server, api_key="key").examples == {}
    assert [headers["Authorization"] for _, headers, *_ in server.seen] == ["Bearer key"] * 3


def test_a_load_process_that_cannot_start_says_why():
    def missing():
        return LocalChannel([sys.executable, "-m", "no_such_module"])

    with (
        ScriptedServer() as server,
        generator.LoadGenerator(missing) as load,
        pytest.raises(RunError, match="No module named no_such_module"),
    ):
        send(load, server)


@pytest.mark.parametrize(
    ("concurrency", "core_used", "cores", "processes"),
    [(512, 0.3, 8, 1), (512, 0.9, 8, 2), (8192, 0.1, 8, 4), (8192, 0.9, 1, 1)],
)
def test_more_processes_are_used_for_many_streams_or_a_busy_warm_up(
    concurrency, core_used, cores, processes
):
    warmup = generator.Measurement(None, [], reports=[Report([], {}, False, 0, core_used, 1, 0, 0)])
    assert generator.choose_process_count(concurrency, warmup, cores) == processes
