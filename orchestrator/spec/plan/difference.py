"""One named difference between two launches, sweeps or runs."""

from dataclasses import dataclass

Sections = dict[str, dict[str, str]]  # texts to compare, by `Difference.role` and then by name


@dataclass(frozen=True)
class Difference:
    role: str  # a role, a service's name, "deployment" or "sweep"
    name: str
    a: str | None  # None where that side does not set it
    b: str | None

    def __str__(self) -> str:
        if self.a == self.b:  # The values are secret, or too long to show.
            return f"{self.name} changed"
        return f"{self.name} {_show(self.a)} -> {_show(self.b)}"


def _show(text: str | None) -> str:
    if text is None:
        return "unset"
    return text or '""'


def section_differences(a: Sections, b: Sections) -> list[Difference]:
    """List the values that differ between two {section: {name: text}} maps, or that one lacks."""
    differences = []
    for section in a | b:
        texts_a = a.get(section, {})
        texts_b = b.get(section, {})
        for name in texts_a | texts_b:
            if texts_a.get(name) != texts_b.get(name):
                differences.append(Difference(section, name, texts_a.get(name), texts_b.get(name)))
    return differences
