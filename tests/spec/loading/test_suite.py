import pytest

from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.overrides import parse_override
from orchestrator.spec.loading.suite import load_suite
from tests.support.plans import flags, process, schedule_of


@pytest.fixture
def write(tmp_path):
    def write(text):
        (path := tmp_path / "s.yaml").write_text(f"extends: dsr1-fp4-disagg-tp8\n{text}")
        return str(path)

    return write


def names(path, *overrides):
    return [entry.name for entry in load_suite(path, [*map(parse_override, overrides)]).entries]


def test_entries_are_each_variant_times_its_own_axes_times_the_suites(write):
    path = write("""
variants:
  - {name: a, matrix: {decode.mtp: [0, 1]}}
  - {decode.workers: 2}
  - {decode: {workers: 2}, image: other}
matrix: {sweep.isl: [1k]}
""")
    assert names(path) == [
        "a/decode.mtp=0/isl=1k",
        "a/decode.mtp=1/isl=1k",
        "1PxTP8-2DxTP8/isl=1k",
        "1PxTP8-2DxTP8-2/isl=1k",
    ]
    suite = load_suite(path, [parse_override("name=mine")])
    assert suite.name == "mine"
    chosen = suite.select("decode.mtp=1").only().spec
    assert (chosen.name, chosen.decode.mtp, chosen.sweep.isl) == ("a/decode.mtp=1/isl=1k", 1, 1024)
    with pytest.raises(InputError, match="--entry a/decode"):
        suite.only()
    assert [len(suite.select(part).entries) for part in ("1PxTP8-2DxTP8", "2DxTP8")] == [1, 2]


def test_an_axis_is_labelled_by_number_where_its_values_would_not_do(write):
    axes = "{image: [r/a:v1, r/a:v2], decode: [{mtp: 1}, {mtp: 2}], env.T: [hf_%s]}" % ("x" * 30)
    assert names(write(f"matrix: {axes}"))[-1] == "image=v2/decode=2/env.T=1"
    assert names(write("matrix: {image: [a:v1, b:v1]}")) == ["image=1", "image=2"]
    assert names(write("matrix: {env.MY_TOKEN: [open-sesame, let-me-in]}"))[0] == "env.MY_TOKEN=1"


def test_a_variants_axis_replaces_the_suites(write):
    path = write("variants: [{name: a, matrix: {decode.mtp: [1]}}]\nmatrix: {decode.mtp: [2, 3]}")
    assert names(path) == ["a/decode.mtp=1"]


def test_an_axis_may_choose_the_file_to_extend(write):
    path = write("matrix: {extends: [dsr1-fp4-disagg, dsr1-fp4-disagg-mtp]}")
    assert [bool(e.topology.spec.decode.mtp) for e in load_suite(path).entries] == [False, True]


@pytest.mark.parametrize(("option", "warns"), [("decode.mtp=1", True), ("decode.workers=1", False)])
def test_an_option_that_replaces_an_axis_gets_a_warning(write, option, warns):
    found = schedule_of(write("matrix: {decode.mtp: [0, 2]}"), option).diagnostics
    assert ("axis-overridden" in [diagnostic.code for diagnostic in found]) == warns


def test_any_topology_becomes_a_suite_from_the_command_line():
    assert names("dsr1-fp4-disagg", "matrix={decode.mtp: [0, 1]}") == [
        "decode.mtp=0",
        "decode.mtp=1",
    ]


def test_a_variant_beats_the_file_and_an_option_beats_both(write):
    path = write("""
decode: {flags: {stream-interval: 1, schedule-policy: fcfs}}
variants: [{flags.stream-interval: 2, flags.schedule-policy: lpm, extends: dsr1-fp4-disagg-mtp}]
""")
    (step,) = schedule_of(path, "flags.stream-interval=3").steps
    found = flags(process(step.plan, "decode-0"))
    assert [found[k] for k in ("stream-interval", "schedule-policy", "dp-size")] == [
        "3",
        "lpm",
        "8",
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("variants: []", "variants"),
        ("variants: [a]", "variants.0"),
        ("variants: {a: {}}", "Give a list"),
        ("variants: [{name: a}, {name: A}]", "earlier variant"),
        ("variants: [{matrix: [1]}]", "Give a map"),
        ("variants: [{interleave: true}]", "is not a key that a variant or a matrix can set"),
        ("variants:\n- {}\n- decode.worker: 2", "s.yaml:4: decode.worker: is not a known key"),
        ("matrix: {decode.mtp: 1}", "Give a list"),
        ("matrix: {decode.mtp: []}", "at least 1 item"),
        ("matrix: {decode.mtp: [1, 1]}", "twice"),
        ("matrix: {decode.parallel: [TP8, XP8]}", 's.yaml:2: decode.parallel: "XP8"'),
        ("matrix: {a..b: [1]}", "is not a key that a variant or a matrix can set"),
        (f"matrix: { {f'env.A{n}': [1, 2] for n in range(60)} }", "the limit is 512"),
        ("matrix: {decode.workers: [1, 9]}", "need 10 hosts .* \\(in decode.workers=9\\)"),
        ("matrix: {extends: [nowhere.yaml]}", "neither a file"),
        ("variants: [{extends: dsr1-fp4-suite}]", "names a suite"),
        ("matrx: {decode.mtp: [1]}", 'Did you mean "matrix"'),
    ],
)
def test_a_fault_in_any_entry_is_found_first(write, text, said):
    with pytest.raises(InputError, match=said):
        schedule_of(write(text), hosts="a,b,c")
