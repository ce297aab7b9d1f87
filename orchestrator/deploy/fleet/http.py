"""Plain HTTP requests to a server, for all that is not the load."""

import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import requests


class Reply(NamedTuple):
    status: int
    text: str


class HttpError(Exception):
    """There was no reply."""


# From a URL, a timeout, an API key, and a JSON body to POST or else None to GET.
Http = Callable[[str, float, str | None, Any], Reply]


def from_here(url: str, timeout: float, api_key: str | None, body: Any) -> Reply:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    with requests.Session() as session:
        session.trust_env = False  # a site's http_proxy does not reach its own nodes
        # What OpenSSL trusts, as the load generator does. SSL_CERT_FILE changes it.
        session.verify = ssl.get_default_verify_paths().cafile or True
        method, timeouts = "GET" if body is None else "POST", (min(timeout, 5), timeout)
        options: dict[str, Any] = {"headers": headers, "json": body, "timeout": timeouts}
        deadline, data = time.monotonic() + timeout, bytearray()
        try:
            with session.request(method, url, stream=True, **options) as response:
                for piece in response.iter_content(None):
                    data += piece
                    if time.monotonic() > deadline:
                        raise HttpError(f"its answer timed out: it had no end after {timeout:g} s")
        except requests.RequestException as error:
            raise HttpError(error) from None
    return Reply(response.status_code, data.decode(errors="replace"))
