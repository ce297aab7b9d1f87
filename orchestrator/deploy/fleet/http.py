"""Single HTTP requests to a server, such as health checks. The load generator has its own client.

A request is made either from this machine, by `from_here`, or from a host, by `Node.http`.
"""

import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import requests

CONNECT_SECONDS = 5


class Reply(NamedTuple):
    status: int
    text: str


class HttpError(Exception):
    """An HTTP request got no complete reply. A reply with an error status does not raise this."""


# A function that makes one request, given a URL, a timeout, an API key and a JSON body to POST.
# With None for the body, it makes a GET.
Http = Callable[[str, float, str | None, Any], Reply]


def from_here(url: str, timeout: float, api_key: str | None, body: Any) -> Reply:
    """Make an HTTP request from this machine: a POST of `body` as JSON, or a GET with None."""
    deadline = time.monotonic() + timeout
    data = bytearray()
    with requests.Session() as session:
        session.trust_env = False  # A site's http_proxy does not reach the site's own nodes.
        # Trust what OpenSSL trusts, as the load generator does. SSL_CERT_FILE changes that.
        session.verify = ssl.get_default_verify_paths().cafile or True
        try:
            with session.request(
                "GET" if body is None else "POST",
                url,
                headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
                json=body,
                timeout=(min(timeout, CONNECT_SECONDS), timeout),
                stream=True,
            ) as response:
                for piece in response.iter_content(None):
                    data += piece
                    if time.monotonic() > deadline:
                        raise HttpError(f"its answer timed out: it had no end after {timeout:g} s")
        except requests.RequestException as error:
            raise HttpError(error) from None
    return Reply(response.status_code, data.decode(errors="replace"))
