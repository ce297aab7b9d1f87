"""Plain HTTP requests to a server, for all that is not the load."""

import ssl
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
        try:
            response = session.request(method, url, headers=headers, json=body, timeout=timeouts)
        except requests.RequestException as error:
            raise HttpError(error) from None
    return Reply(response.status_code, response.content.decode(errors="replace"))
