"""JSON documents that are either whole or absent, whenever the writer is killed."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel

from orchestrator.spec.diagnostics import RunError

FORMAT = 1

T = TypeVar("T")


class CannotWriteError(RunError):
    """The disk is full or read-only, or the path is wrong."""


class DamagedFileError(RunError):
    """A document is missing, cut short, or not of the expected shape."""


class _Header(msgspec.Struct):
    format: int


def encode_document(content: Any, indent: int = 1) -> bytes:
    document = {"format": FORMAT, **msgspec.to_builtins(content, enc_hook=_from_schema)}
    return msgspec.json.format(msgspec.json.encode(document), indent=indent) + b"\n"


def write_document(path: Path, content: Any) -> None:
    write_file(path, encode_document(content))


def _from_schema(value: BaseModel) -> Any:
    return value.model_dump(mode="json")


def _to_schema(kind: type[BaseModel], value: Any) -> BaseModel:
    return kind.model_validate(value, extra="ignore")  # a newer release may have added keys


def read_document(path: Path, kind: type[T], remedy: str) -> T:
    try:
        raw = path.read_bytes()
        if (found := msgspec.json.decode(raw, type=_Header).format) > FORMAT:
            message = f"{path} has format {found}, and this orch reads up to {FORMAT}"
            raise RunError.of("newer-format", message, "Upgrade orch.")
        return msgspec.json.decode(raw, type=kind, dec_hook=_to_schema)
    except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        message = f"{path} cannot be read: {error}"
        raise DamagedFileError.of("damaged-file", message, remedy) from None


def write_file(path: Path, data: bytes | Iterable[bytes], mode: int = 0o666) -> None:
    scratch = path.with_name(f".{os.urandom(8).hex()}.tmp")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.writelines([data] if isinstance(data, bytes) else data)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            with contextlib.suppress(OSError):
                scratch.unlink()


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise CannotWriteError.of("disk-full", message, "Free some space there.") from None
        remedy = "Check the path and its permissions."
        raise CannotWriteError.of("cannot-write", message, remedy) from None
