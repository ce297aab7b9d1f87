"""orch asks the hub for a config or a tokenizer that this machine lacks, if it can be reached."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.models import LLAMA_70B
from tests.support.odd_servers import Sound, serving
from tests.support.tokenizer import write_tokenizer

CONFIG = json.dumps(LLAMA_70B).encode()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        is_there = self.path.startswith("/someone/big/") and self.path.endswith("/config.json")
        self.send_response(200 if is_there else 404)
        headers = {"ETag": '"abc"', "X-Repo-Commit": "a" * 40, "Content-Length": len(CONFIG)}
        for name, value in (headers if is_there else {"X-Error-Code": "EntryNotFound"}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)

    def log_message(self, *_):
        pass


@pytest.fixture
def asked(orch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.asked = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        orch.env = {name: value for name, value in orch.env.items() if not name.startswith("HF_")}
        orch.env["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        orch.env["HF_HOME"] = str(orch.folder / "hf")
        yield hub.asked
        hub.shutdown()


def test_plan_knows_the_model_once_fit_has_fetched_its_config(orch, asked):
    orch.write("t.yaml", "model: someone/big\nserver: {parallel: TP3}")
    assert ("config was not found" in orch("plan", "t.yaml").err, asked) == (True, [])
    assert "64 attention heads" in orch.finish(orch.start("fit", "t.yaml"), code=2).err
    asked.clear()
    assert ("64 attention heads" in orch("plan", "t.yaml", code=2).err, asked) == (True, [])

    said = orch.finish(orch.start("fit", "t.yaml", "--set", "model=someone/else"), code=2).err
    assert ("The download failed" in said, "Set model_config" in said) == (True, True)


@pytest.fixture
def offline(orch):
    """The hub's address is a loopback port that refuses every connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        orch.env = {name: value for name, value in orch.env.items() if not name.startswith("HF_")}
        orch.env["HF_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        orch.env["HF_HOME"] = str(orch.folder / "hf")
        yield orch


def test_with_no_network_fit_does_not_retry(offline):
    offline.write("t.yaml", "model: someone/big\nserver: {parallel: TP4}")
    said = offline.finish(offline.start("fit", "t.yaml"), code=2).err
    assert ("cannot be reached" in said, "Retrying" in said) == (True, False)


def test_with_no_network_a_tokenizer_comes_from_the_cache_or_is_refused_without_retries(offline):
    sizes = ("--conc=1", "--isl=8", "--osl=1", "--num-prompts=1", "--warmups=0", "--no-canary")
    with serving(Sound) as server:
        sweep = ("sweep", "--url", server.url, "--model", "someone/big", *sizes, "--json")
        said = offline.finish(offline.start(*sweep), code=2).err
        assert ("cannot be reached" in said, "Retrying" in said) == (True, False)

        offline.write("hf/hub/models--someone--big/refs/main", "a" * 40)
        snapshot = offline.folder / "hf/hub/models--someone--big/snapshots" / ("a" * 40)
        snapshot.mkdir(parents=True)
        write_tokenizer(snapshot)
        result = offline.finish(offline.start(*sweep, "--chat-template"))
    assert (result.json["points"][0]["completed"], "Retrying" in result.err) == (1, False)
