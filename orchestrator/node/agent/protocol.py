"""One JSON request to a line. Each runs in a thread, and its reply carries its id."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time

from orchestrator.node.agent import REPLY_PREFIX
from orchestrator.node.agent.commands import Json, RefusedError
from orchestrator.node.agent.requests import Agent

# After a partition no end of input ever comes. The controller connects again if it needs to.
IDLE_SECONDS = 120
# These only ask, so the agent does not stay for them once the controller has gone.
ABANDONED_ON_EXIT = ("fetch", "unreached", "scrape", "sensors", "counters")


class Conversation:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._writing = threading.Lock()
        self._unanswered: set[int] = set()
        self._active_at = time.monotonic()

    def listen(self) -> None:
        threading.Thread(target=self._exit_when_idle, daemon=True).start()
        for request in map(json.loads, sys.stdin):
            self._unanswered.add(request["id"])
            is_abandoned = request["method"] in ABANDONED_ON_EXIT
            threading.Thread(target=self._answer, args=[request], daemon=is_abandoned).start()

    def _answer(self, request: Json) -> None:
        try:
            reply = {"result": getattr(self._agent, request["method"])(**request["arguments"])}
        except RefusedError as refusal:
            reply = {"error": refusal.args[0], "remedy": refusal.args[1]}
        except OSError as error:
            reply = {"error": str(error), "remedy": "Check the node's permissions and free space."}
        except Exception as error:
            reply = {"error": f"its agent failed: {error!r}", "remedy": "This is a fault in orch."}
        line = f"{REPLY_PREFIX}{json.dumps({'id': request['id'], **reply})}\n".encode()
        with self._writing, contextlib.suppress(OSError):  # the controller may have gone
            while line:
                line = line[os.write(1, line) :]
        self._active_at = time.monotonic()
        self._unanswered.discard(request["id"])

    def _exit_when_idle(self) -> None:
        while self._unanswered or time.monotonic() - self._active_at < IDLE_SECONDS:
            time.sleep(IDLE_SECONDS / 10)
        os._exit(0)


def serve(work_dir: str, source: str) -> None:
    Conversation(Agent(work_dir, source)).listen()
