"""Wherever a key is added to a source file, the import warns of it or refuses it."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.importers.readers.inferencex import read_inferencex
from orchestrator.importers.readers.rocm import read_rocm
from orchestrator.spec.diagnostics import InputError
from tests.importers.readers import test_inferencex as older
from tests.importers.readers import test_inferencex_843c6254 as newer
from tests.importers.readers.test_rocm import CATALOGUE

# The keys of these maps are the user's own words, and not those of a schema.
OPEN_MAPS = ("env", "extra_args", "components", "arch_overrides")
NAMES = st.from_regex(r"new[a-z_-]{1,8}", fullmatch=True)
VALUES = st.sampled_from([1, False, None, "", "--flag 1", [], {}, {"a": [1]}])


def maps_in(value, name=""):
    if isinstance(value, dict) and name not in OPEN_MAPS:
        yield value
    if isinstance(value, dict):
        for key, child in value.items():
            yield from maps_in(child, key)
    for child in value if isinstance(value, list) else ():
        yield from maps_in(child)


def inferencex(master, models, *entries):
    def load():
        files = [yaml.safe_load(master), yaml.safe_load(models)]
        return files, [files[0]["tiny"], *(files[1][name] for name in entries)]

    return load, lambda paths: read_inferencex(*paths, "tiny")


def rocm():
    return lambda: ([yaml.safe_load(CATALOGUE)],) * 2, lambda paths: read_rocm(*paths)


@pytest.mark.parametrize(
    ("load", "run"),
    [
        inferencex(older.MASTER, older.MODELS, "Tiny"),
        inferencex(newer.V4, newer.MODELS, "DeepSeek-V4-Pro-DI", "DeepSeek-V4-Pro-AgentX"),
        rocm(),
    ],
    ids=["inferencex-820adf23", "inferencex-843c6254", "rocm"],
)
@settings(max_examples=5)
@given(name=NAMES, value=VALUES)
@pytest.mark.slow
def test_no_unknown_key_goes_unmentioned(tmp_path, load, run, name, value):
    files, used = load()
    paths = [tmp_path / f"{number}.yaml" for number in range(len(files))]
    sections = list(maps_in(used))
    assert len(sections) > 7
    for section in sections:
        section[name] = value
        for path, content in zip(paths, files, strict=True):
            path.write_text(yaml.dump(content, Dumper=yaml.CSafeDumper))
        try:
            said = run(paths).report.diagnostics
        except InputError as refusal:
            said = refusal.diagnostics
        assert [found for found in said if found.level != "note" and name in found.message], section
        del section[name]
