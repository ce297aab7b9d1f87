"""Plain HTTP requests to a server, for all that is not the load."""

import ssl
from typing import Any

import requests


def request(
    method: str, url: str, timeout: float, api_key: str | None = None, **options: Any
) -> requests.Response:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    with requests.Session() as session:
        session.trust_env = False  # a site's http_proxy does not reach its own nodes
        # What OpenSSL trusts, as the load generator does. SSL_CERT_FILE changes it.
        session.verify = ssl.get_default_verify_paths().cafile or True
        return session.request(
            method, url, headers=headers, timeout=(min(timeout, 5), timeout), **options
        )
