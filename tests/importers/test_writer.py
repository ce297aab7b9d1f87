"""The writer needs nothing but a description, and its files mean what the description says."""

import dataclasses

import pytest
import yaml

from orchestrator.importers import description as parts
from orchestrator.importers.description import (
    Case,
    Description,
    Launch,
    RecipeFile,
    Service,
    TopologyFile,
    WorkerGroup,
    Workload,
)
from orchestrator.importers.writer import render_files
from orchestrator.spec.schema import cluster, sweep, topology
from orchestrator.spec.schema.parallel import parse_parallel
from tests.support.plans import flags, process, schedule_of


def group(mtp=0, **settings):
    return WorkerGroup(1, parse_parallel("TP2"), mtp, **settings)


def launch(name="a", prefill=None, decode=None, **keys):
    groups = {"prefill": prefill or group(), "decode": decode or group()}
    return Launch(name=name, model="acme/Tiny", groups=groups, **keys)


def describe(*launches):
    suite_name = "suite" if len(launches) > 1 else None
    file = TopologyFile("t.yaml", "source", list(launches), suite_name)
    return Description("test", topologies=[file])


def written(*launches):
    return yaml.safe_load(render_files(describe(*launches))["t.yaml"])


@pytest.mark.parametrize(
    ("part", "schema", "other_fields"),
    [
        (parts.Launch, topology.Topology, {"groups", "nodes", "matrix"}),
        (parts.WorkerGroup, topology.GroupSpec, {"unresolved_sizes"}),
        (parts.Case, topology.Case, set()),
        (parts.Labels, topology.Labels, set()),
        (parts.Frontend, topology.FrontendSpec, set()),
        (parts.Router, topology.RouterSpec, set()),
        (parts.Service, topology.ServiceSpec, set()),
        (parts.Workload, sweep.Sweep, set()),
        (parts.Evaluation, sweep.Eval, set()),
        (parts.Site, cluster.Cluster, set()),
    ],
)
def test_each_field_is_a_key_and_may_be_left_out_at_its_default(part, schema, other_fields):
    for field in dataclasses.fields(part):
        if field.name not in other_fields:
            key = schema.model_fields[field.name]
            assert field.default in (None, dataclasses.MISSING, key.default), field.name


def test_what_both_roles_have_is_written_once_and_true_is_not_one():
    prefill = group(flags={"a": 1, "b": 1}, env={"A": "x"})
    decode = group(flags={"a": 1, "b": True}, env={"A": "x"})
    document = written(launch(prefill=prefill, decode=decode, flags={"c": 2}))
    assert (document["flags"], document["env"]) == ({"c": 2, "a": 1}, {"A": "x"})
    assert document["prefill"] == {"workers": 1, "parallel": "TP2", "flags": {"b": 1}}
    assert document["decode"]["flags"]["b"] is True


def test_no_speculation_is_stated_only_beside_a_role_that_may_speculate():
    assert "mtp" not in written(launch())["prefill"]
    assert written(launch(decode=group(mtp=2)))["prefill"]["mtp"] == 0
    assert written(launch(decode=group(mtp=None)))["prefill"]["mtp"] == 0


def test_an_empty_case_is_left_out_and_an_empty_service_is_kept():
    cases = [Case({}), Case({"role": "decode"})]
    document = written(launch(cases=cases, services={"nats": Service()}))
    assert ("cases" in document, document["services"]) == (False, {"nats": {}})


def test_a_variant_has_a_name_of_its_own_and_only_what_differs_from_most():
    lengths = {"a": 8, "A": 8, "b": 16}
    document = written(*(launch(name, sweep=Workload(isl=isl)) for name, isl in lengths.items()))
    assert (document["name"], document["sweep"]) == ("suite", {"isl": 8})
    assert document["variants"] == [
        {"name": "a"},
        {"name": "A-2"},
        {"name": "b", "sweep": {"isl": 16}},
    ]


def test_a_variants_settings_beat_its_recipe_even_if_all_variants_have_them(tmp_path):
    recipes = ("one.yaml", "one.yaml", "two.yaml")
    description = describe(*(launch(extends=[path], flags={"page-size": 32}) for path in recipes))
    description.recipes["one.yaml"] = RecipeFile(
        "", Launch(flags={"page-size": 1, "random-seed": 1})
    )
    description.recipes["two.yaml"] = "flags: {page-size: 2}\n"
    for path, text in render_files(description).items():
        (tmp_path / path).write_text(text)
    launched = [flags(process(s.plan, "decode-0")) for s in schedule_of(tmp_path / "t.yaml").steps]
    assert [(given["page-size"], given.get("random-seed")) for given in launched] == [
        ("32", "1"),
        ("32", "1"),
        ("32", None),
    ]
