"""Reads the controller's requests from stdin, and writes the replies to stdout.

A request is one line of JSON, with an id, a method of `Agent` and its arguments. Each request runs
in a thread of its own, so replies may come in any order, and each carries its request's id.
"""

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

# The agent exits once it has been idle for this long, because after a network partition its input
# would never end. The controller connects again if it needs to.
IDLE_SECONDS = 120
# These requests change nothing, so the agent does not stay for them once the controller has gone.
ABANDONED_ON_EXIT = ("fetch", "unreached", "scrape", "sensors", "counters")


def serve(work_dir: str, source: str) -> None:
    """Answer orch's JSON requests on this node, one for each line of stdin, until stdin ends.

    `source` is this program's own code, which is run again to supervise each server.
    """
    _Session(Agent(work_dir, source)).listen()


class _Session:
    """One connection over which an orch command sends JSON requests to this node's agent."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._write_lock = threading.Lock()
        self._unanswered: set[int] = set()
        self._last_reply_at = time.monotonic()

    def listen(self) -> None:
        threading.Thread(target=self._exit_when_idle, daemon=True).start()
        for request in map(json.loads, sys.stdin):
            self._unanswered.add(request["id"])
            may_abandon = request["method"] in ABANDONED_ON_EXIT
            threading.Thread(target=self._answer, args=[request], daemon=may_abandon).start()

    def _answer(self, request: Json) -> None:
        reply = {"id": request["id"], **self._carry_out(request)}
        line = f"{REPLY_PREFIX}{json.dumps(reply)}\n".encode()
        with self._write_lock, contextlib.suppress(OSError):  # The controller may have gone.
            while line:
                line = line[os.write(1, line) :]
        self._last_reply_at = time.monotonic()
        self._unanswered.discard(request["id"])

    def _carry_out(self, request: Json) -> Json:
        """Run a request, and return either its "result" or an "error" with a "remedy"."""
        try:
            return {"result": getattr(self._agent, request["method"])(**request["arguments"])}
        except RefusedError as refusal:
            return {"error": refusal.args[0], "remedy": refusal.args[1]}
        except OSError as error:
            return {"error": str(error), "remedy": "Check the node's permissions and free space."}
        except Exception as error:  # Nobody reads the agent's stderr, so a bug goes in the reply.
            import traceback

            remedy = f"This is a bug in orch. Please report it.\n{traceback.format_exc().rstrip()}"
            return {"error": f"its agent failed: {error!r}", "remedy": remedy}

    def _exit_when_idle(self) -> None:
        while self._unanswered or time.monotonic() - self._last_reply_at < IDLE_SECONDS:
            time.sleep(IDLE_SECONDS / 10)
        os._exit(0)
