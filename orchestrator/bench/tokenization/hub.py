"""Fetches a model's small files from the Hugging Face hub, or from its cache when offline."""

from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

TIMEOUT_SECONDS = 10


class HubError(Exception):
    """A file could not be fetched from the hub. The text says why, in words for the user."""


class MissingFileError(HubError):
    """The model has no such file, or the hub is unreachable and its cache lacks the file."""


class HubModel:
    """One model on the Hugging Face hub, whose small files can be downloaded.

    The constructor checks once whether the hub answers. Without that check, the hub's client would
    retry each file for 23 s on a machine with no network.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._outage = _why_unreachable(name)

    def file(self, name: str) -> Path:
        """Download one of the model's files and return its path in the cache, or raise HubError."""
        try:
            return Path(hf_hub_download(self._name, name, local_files_only=bool(self._outage)))
        except EntryNotFoundError as error:
            if self._outage:
                why = f"the hub cannot be reached ({self._outage}), and its cache has no {name}"
                raise MissingFileError(why) from None
            raise MissingFileError(f"the hub says: {_first_line(error)}") from None
        except Exception as error:  # The client raises its HTTP library's errors too.
            raise HubError(f"the hub says: {_first_line(error)}") from None


def _why_unreachable(model: str) -> str:
    """Return why the hub does not answer, or "" if it does, even with a refusal."""
    try:
        url = hf_hub_url(model, "config.json")
    except ValueError:  # The name is malformed, which the download will say without asking.
        return ""
    try:
        get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
    except HfHubHTTPError as error:
        status = error.response.status_code
        return f"HTTP {status}" if status >= 500 else ""
    except Exception as error:  # Each release of the client has another HTTP library's errors.
        return _first_line(error)
    return ""


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
