"""A model's files on a node."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path

from orchestrator.node.agent.commands import Json

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
MOST_LINKS = 40  # in a row, as in Linux


def model_files(folder: Path) -> Json:
    found: Json = {"missing": [], "short": [], "bytes": 0, "unreadable": ""}
    try:
        names = sorted(path.name for path in folder.iterdir())
        indexes = [name for name in names if name.endswith(".index.json")]
        index = max(indexes, key=lambda name: "safetensors" in name, default=None)
        listed = json.loads((folder / index).read_bytes())["weight_map"].values() if index else ()
        loose = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
        for name in [
            "config.json",
            *(sorted(set(listed)) or with_siblings(loose) or ["any weights"]),
        ]:
            if not (path := folder / name).is_file():
                found["missing"].append(name)
                continue
            found["bytes"] += path.stat().st_size
            found["short"] += [name] if is_cut_short(path) else []
    except FileNotFoundError:
        found["missing"] = ["everything: it does not exist"]
    except OSError as error:
        found["unreadable"] = repr(error)
    except (ValueError, KeyError, AttributeError, TypeError):
        found["short"].append("its index")
    return found


def with_siblings(names: list[str]) -> list[str]:
    """A shard's name says how many there are, which helps when the index has not arrived."""
    shards = filter(None, (re.fullmatch(r"(.*-)\d{5}(-of-(0\d{4})\..*)", name) for name in names))
    kinds = {shard.groups() for shard in shards}
    return sorted(
        {*names, *(f"{a}{n + 1:05}{b}" for a, b, last in kinds for n in range(int(last)))}
    )


def is_cut_short(path: Path) -> bool:
    size = path.stat().st_size
    if path.suffix != ".safetensors":
        with path.open("rb") as file:
            return file.read(8) in (b"", b"version ")  # which is how a Git LFS pointer starts
    header = header_of(path)
    ends = re.findall(rb'"data_offsets":\s*\[\d+,\s*(\d+)', header)
    return not header or size < 8 + len(header) + max(map(int, ends), default=0)


def header_of(path: Path) -> bytes:
    """A safetensors file starts with the length of a header that says where each tensor lies."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return file.read(length) if 2 <= length <= min(path.stat().st_size - 8, 1 << 27) else b""


def link_targets(folder: str, inside: str) -> dict[str, str]:
    """Where the folder's links lead if it is mounted at `inside`, and what must be there."""
    found = {}

    def follow(path: str, seen_as: str) -> str:
        for _ in range(MOST_LINKS):
            if not os.path.islink(path):
                break
            link = os.readlink(path)
            path = os.path.join(os.path.realpath(os.path.dirname(path)), link)
            seen_as = os.path.normpath(os.path.join(os.path.dirname(seen_as), link))
            if os.path.basename(os.path.dirname(seen_as)) == "blobs" and os.path.exists(path):
                # One mount serves all the shards of a model in Hugging Face's cache.
                found[os.path.dirname(seen_as)] = os.path.realpath(os.path.dirname(path))
            elif os.path.exists(path):
                found[seen_as] = os.path.realpath(path)
                break
        return seen_as

    # A folder that is mounted by its own path is resolved on the host.
    inside = inside if inside == folder else follow(folder, inside)
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(folder)):
            follow(os.path.join(folder, name), os.path.join(inside, name))
    return found


def hub_home() -> str | None:
    """Hugging Face's folder, which holds its cache and the user's token, if there is one."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = os.path.expanduser(os.environ.get("HF_HOME") or f"{cache}/huggingface")
    return os.path.abspath(path) if os.path.isdir(path) else None
