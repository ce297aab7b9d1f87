"""The agent on one host."""

import base64
import json
import threading
import time
from typing import Any, NamedTuple

from orchestrator.deploy.allocations import Transport, UnreachableError
from orchestrator.deploy.fleet.http import HttpError, Reply
from orchestrator.deploy.fleet.link import Link, NoReplyError
from orchestrator.spec.diagnostics import RunError

CALL_SECONDS = 90
RECONNECTIONS = 3
POLL_SECONDS = 0.03
RELAY_SECONDS = 15  # the extra time allowed for the agent to relay an HTTP request

# One line with no quotes of the shell's own, so that any login shell passes it through.
_BOOTSTRAP = (
    'import json, sys; text = json.loads(sys.stdin.readline()); scope = {"__name__": "agent"}; '
    'exec(text, scope); scope["serve"](sys.argv[1], text)'
)


class Part(NamedTuple):
    """A stretch of a file on a node."""

    data: bytes
    end: int  # its offset in the file
    path: str


class Node:
    """Connects on first use, and again after the connection drops."""

    def __init__(self, host: str, transport: Transport, python: str, work_dir: str) -> None:
        self.host = host
        self._transport = transport
        self._argv = [python, "-I", "-S", "-c", _BOOTSTRAP, work_dir]
        self._link: Link | None = None
        self._is_retired = False
        self._connecting = threading.Lock()

    def call(self, method: str, timeout: float = CALL_SECONDS, **arguments: object) -> Any:
        """Calls a method of the agent. Any number of threads may do so at once."""
        for tries_left in reversed(range(RECONNECTIONS + 1)):
            try:
                reply = self._connected().ask(method, arguments, timeout)
                break
            except NoReplyError as error:
                if error.is_final or not tries_left:
                    remedy = (
                        f"Check that the host is up, and that {self._argv[0]} there is Python 3.8 "
                        "or later (agent_python in the cluster file names another)."
                    )
                    message = f"{self.host}: {error}"
                    raise UnreachableError.of("unreachable", message, remedy) from None
        if "error" in reply:
            raise RunError.of("node", f"{self.host}: {reply['error']}", reply["remedy"])
        return reply["result"]

    @property
    def network_name(self) -> str:
        return self._transport.network_name(self.host)

    def start(self, process: str, launch: dict[str, Any]) -> None:
        """Does nothing for a process that was started before."""
        needs = {key: launch[key] for key in ("folders", "files", "label") if key in launch}
        supervisor = self.call("prepare", process=process, **needs)
        if supervisor and self._transport.kills_leftovers:
            self._transport.hold(
                self.host, [*supervisor, "--foreground"], json.dumps(launch).encode()
            )
        elif supervisor:
            self.call("start", process=process, supervisor=supervisor, launch=launch)
        deadline = time.monotonic() + CALL_SECONDS
        known = {"processes": [process], "started": [] if supervisor else [process]}
        while self.call("status", CALL_SECONDS, **known)[0]["state"] == "absent":
            if time.monotonic() > deadline:
                message = f"{self.host}: {process} did not start in {CALL_SECONDS} s"
                raise RunError.of("node", message, "Check that the job may start more steps.")
            time.sleep(POLL_SECONDS)

    def http(
        self, url: str, timeout: float, api_key: str | None, body: Any, verb: str = ""
    ) -> Reply:
        """Makes a request from this node. By default it is a POST if it has a body."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        request = {
            "url": url,
            "headers": headers,
            "verb": verb,
            "body": None if body is None else json.dumps(body),
        }
        try:
            reply = self.call("fetch", timeout + RELAY_SECONDS, seconds=timeout, **request)
        except RunError as error:
            raise HttpError(error) from None
        if "failure" in reply:
            raise HttpError(reply["failure"])
        return Reply(**reply)

    def connects(self, address: str, port: int) -> bool:
        """Whether that port takes a connection from this node."""
        try:
            return bool(self.call("connects", address=address, port=port))
        except RunError:
            return False

    def read_log(self, process: str, offset: int, limit: int) -> Part:
        """A negative offset counts from the end."""
        part = self.call("log", process=process, offset=offset, limit=limit)
        return Part(base64.b64decode(part["data"]), part["end"], part["path"])

    def read_file(self, path: str, limit: int) -> bytes:
        """A missing file reads as empty."""
        return base64.b64decode(self.call("read", path=path, offset=0, limit=limit)["data"])

    def retire(self) -> None:
        """Closes the connection for good, so that a probe that still runs opens no other."""
        self._is_retired = True
        if self._link:
            self._link.close()

    def _connected(self) -> Link:
        with self._connecting:
            if not (self._is_retired or (self._link and self._link.is_open)):
                self._link = Link(self._transport.open(self.host, self._argv))
            if self._is_retired or not self._link:
                self.retire()  # it may have been retired while it connected
                raise UnreachableError.of("unreachable", f"{self.host}: the connection is closed")
            return self._link
