"""A table of adapter classes that imports each class only when it is asked for."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import TypeVar, cast

AdapterT = TypeVar("AdapterT")


class Registry(Mapping[str, type[AdapterT]]):
    """A map from the name that a topology uses to the adapter class of that name.

    `paths` gives each class as "module:Class", with the module relative to `package`. A class is
    imported when it is looked up, so a command loads only the adapters that its topology names.
    """

    def __init__(self, package: str, paths: Mapping[str, str]) -> None:
        self._package = package
        self._paths = paths

    def __getitem__(self, name: str) -> type[AdapterT]:
        return cast(type[AdapterT], pkgutil.resolve_name(f"{self._package}.{self._paths[name]}"))

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
