"""A file as people save it gives the clean file's plan, or a message that names the cause."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.spec.assets import TOPOLOGIES
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.topology import MAX_FILES
from tests.support.plans import HEADLINE, errors_of, plan_of

CLEAN = """\
extends: recipes/dsr1-fp4-mi355x-sglang.yaml
prefill: {parallel: DEP8, workers: 1}
decode: {parallel: DEP8, workers: 1}  # café
flags:
  max-prefill-tokens: 9000
  cuda-graph-bs: [2, 4]
  watchdog-timeout: 100
  stream-interval: 1024
env: {MODE: "off", LIMIT: "8:00:00"}
sweep:
  isl: 8192
  concurrency: [128, 256, 1024]
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("written") / "mine.yaml"


def compiled(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    plan = plan_of(topology=file)
    return plan.processes, plan.sweep


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(file, encoding, newline):
    assert compiled(file, CLEAN.replace("\n", newline).encode(encoding)) == compiled(file, CLEAN)


@pytest.mark.parametrize(
    ("clean", "written"),
    [
        ("DEP8", "dep8"),
        ("DEP8", "DEP 8"),
        ("workers: 1", "workers: '1'"),
        *(("[128, 256, 1024]", text) for text in ("128,256,1024", "128x256x1024", "128 256 1k")),
        ("[128, 256, 1024]", "[128 256 1024]"),
        ("[128, 256, 1024]", "'128, 256, 256, 1024,'"),
        ("8192", "8k"),
        ("8192", "8K"),
        ("8192", "8_192"),
        ("interval: 1024", "interval: 1k"),
        ("[2, 4]", "2 4"),
        ("[2, 4]", "2,4"),
        ('"', ""),
        ("watchdog-timeout", "watchdog_timeout"),
        ("watchdog-timeout", "--watchdog-timeout"),
        ("extends", "---\nextends"),
        ("sweep:", "limits:\nsweep:"),
        ("1024]\n", "1024]  \n...\n"),
        ("{parallel: DEP8, workers: 1}\ndecode: {parallel: DEP8, workers: 1}",
         "&group {parallel: DEP8, workers: 1}\ndecode: *group"),
        ("{parallel: DEP8, workers: 1}\ndecode: {parallel: DEP8, workers: 1}",
         "&group {parallel: DEP8, workers: 1}\ndecode: {<<: [*group, {parallel: TP1}], mtp: 0}"),
        ("prefill: {parallel: DEP8, workers: 1}", "x-base: &base {parallel: DEP8}\nprefill: *base"),
    ],
)  # fmt: skip
def test_spellings(file, clean, written):
    assert clean in CLEAN
    assert compiled(file, CLEAN.replace(clean, written)) == compiled(file, CLEAN)


@pytest.mark.parametrize(
    ("clean", "written", "said"),
    [
        ("256, 1024", "256, 1,024", "thousands separator"),
        ("8192", "8,192", "no separators"),
        ("9000", "9k", "could mean 9000 or 9216"),
        ('"off"', "“off”", "typographic quotes"),
        ("  isl", "\u00a0\u00a0isl", "no-break space"),
        (
            "sweep:\n",
            "sweep:\n  isl: 1\n",
            "mine.yaml:12: sweep.isl: is given twice, first on line 11",
        ),
    ],
)
def test_what_is_ambiguous_is_named(file, clean, written, said):
    with pytest.raises(InputError, match=said):
        compiled(file, CLEAN.replace(clean, written))


def test_a_legacy_encoding_is_refused_in_a_value(file):
    with pytest.raises(InputError, match=r"env\.MODE: .*not UTF-8"):
        compiled(file, CLEAN.replace("off", "é").encode("cp1252"))


def nested_aliases(levels, width):
    rows = (f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * width}]" for n in range(levels))
    return "x-0: &a0 x\n" + "\n".join(rows)


@pytest.mark.parametrize(
    "text",
    [
        "#" * (1 << 20 | 1),
        "a: " + "[" * 100_000,
        nested_aliases(levels=9, width=9),
        nested_aliases(levels=100, width=1),
        f"x-0: &a {'x' * 500_000}\nx-1: [{'*a, ' * 1000}]",
        f"extends: {HEADLINE}\ndecode: {{workers: 4096, parallel: TP1024}}",
    ],
    ids=["size", "nesting", "alias width", "alias depth", "alias text", "processes"],
)
def test_input_past_a_limit_is_refused(file, text):
    file.write_text(text)
    assert errors_of(topology=file)[0].code == "input-too-large"


def test_a_chain_of_too_many_files_is_refused(tmp_path):
    for number in range(MAX_FILES + 1):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    assert errors_of(topology=tmp_path / "0.yaml")[0].code == "input-too-large"


WHOLE = (TOPOLOGIES / "recipes/dsr1-fp4-mi355x-sglang.yaml").read_bytes() + (
    b"prefill: {parallel: DEP8}\ndecode: {parallel: DEP8, mtp: 1}\nsweep: {concurrency: [8]}\n"
)
PIECES = st.binary(max_size=3) | st.sampled_from(
    [b"", b"-", b"0", b"{}", b"[]", b"&a ", b"*a", b"<<: ", b"!expr ", b": ", b"\n", b"null", b"."]
)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(WHOLE)), st.integers(0, 12), PIECES), max_size=3))
@pytest.mark.slow
def test_a_damaged_file_raises_nothing_but_a_diagnostic(file, edits):
    content = WHOLE
    for start, length, piece in edits:
        content = content[:start] + piece + content[start + length :]
    with contextlib.suppress(InputError):
        assert compiled(file, content)[0]


KEYS = [
    *("name", "model", "image", "mode", "engine", "engine_version", "waive", "packing", "cases"),
    *("decode", "decode.workers", "decode.parallel", "decode.mtp", "server", "router.flags.policy"),
    *("sweep", "sweep.isl", "sweep.concurrency", "sweep.range_ratio", "env", "env.A", "flags"),
    *("limits.dispatch_tokens", "limits.max_graph_batch", "limits.max_running_requests"),
    *("flags.page-size", "flags.dp-size", "flags.context-length", "flags.cuda-graph-bs"),
    *("flags.mem-fraction-static", "flags.speculative-num-steps", "flags.base-gpu-id"),
    *("env.SGLANG_MORI_COMBINE_DTYPE", "env.SGLANG_MORI_MOE_MAX_INPUT_TOKENS", "combine_dtype"),
]
ATOMS = ["0", "-1", "1.5", "1e999", "nan", "9" * 30, "²", "''", "~", "true", "8k", "gpus", "a.b"]
ATOMS += ["+", "**", "//", "if", "else", "(", ")", "seq", "min", "flag", "none", "'x'", "[1]"]
VALUES = st.recursive(
    st.sampled_from(ATOMS)
    | st.text(max_size=4)
    | st.lists(st.sampled_from(ATOMS), max_size=5).map(lambda words: f"!expr {' '.join(words)}"),
    lambda inner: inner.map("[{}]".format) | inner.map("{{when: {}}}".format),
    max_leaves=3,
)


@settings(max_examples=500)
@given(st.lists(st.builds("{}={}".format, st.sampled_from(KEYS), VALUES), min_size=1, max_size=2))
@pytest.mark.slow
def test_any_value_for_any_key_raises_nothing_but_a_diagnostic(overrides):
    with contextlib.suppress(InputError):
        assert plan_of(*overrides).processes
