"""Secrets in all that orch prints or writes before it starts a server, and in its commands."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml

from orchestrator.api.arguments import inputs_from
from orchestrator.compiler import compile_plan
from orchestrator.compiler.differences import launch_differences
from orchestrator.compiler.flatten import flatten
from orchestrator.compiler.normal_form import NormalForm
from orchestrator.deploy.fleet.launches import agent_launch, launch_context
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.spec.loading.inputs import Inputs
from orchestrator.spec.plan.marking import PlanMarker
from orchestrator.spec.plan.secrets import mask, mask_plan, secrets_of
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.topology import Topology
from orchestrator.spec.secrets.environment import can_hide
from tests.support.cli import sets
from tests.support.plans import HEADLINE, TRTLLM, flags, plan_of
from tests.support.planted_secrets import CLUE, Planted, leaks_in

SITE = {"hosts": "n[1-2]", "transport": "slurm", "image_dir": "/images"}
ECHO = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


@pytest.fixture
def planted(orch, monkeypatch):
    planted = Planted()
    orch.write("t.yaml", planted.topology(orch.write("engine.yaml", planted.engine_file())))
    orch.write("suite.yaml", planted.suite("t.yaml"))
    orch.write("cluster.yaml", planted.cluster(SITE | {"work_dir": str(orch.folder / "nodes")}))
    planted.options = sets(*planted.overrides())
    orch.env |= planted.variables
    for name, value in planted.variables.items():
        monkeypatch.setenv(name, value)
    return planted


def compiled(orch, topology="t.yaml", **site):
    inputs = inputs_from(orch.folder / topology, cluster=orch.folder / "cluster.yaml")
    layered, cluster = inputs.load_topology()
    cluster = replace(cluster, spec=cluster.spec.model_copy(update=site))
    plan = compile_plan(layered, cluster)
    return DeploymentRecord("id", plan, cluster.spec, "", simulated=False), layered


def as_received(process):
    """JSON is compared as data, since it may be spaced differently."""
    words = [*process.argv, *process.env.values(), process.setup, *process.files.values()]
    return sorted(json.dumps(json.loads(w)) if w.startswith("{") else w for w in words)


def test_no_command_that_only_reads_files_shows_one(orch, planted):
    commands = [
        ["plan", "t.yaml"],
        ["plan", "t.yaml", "--json"],
        ["plan", "t.yaml", "--emit", "scripts"],
        ["plan", "suite.yaml"],
        ["plan", "suite.yaml", "--json"],
        ["fit", "t.yaml", "--json"],
        *(
            ["explain", "t.yaml", name]
            for name in ("setup", "wrapper", "REPLACED", "COPY", "CACHE")
        ),
        ["explain", "t.yaml", "--json"],
        ["diff", "t.yaml", HEADLINE],
        ["submit", "suite.yaml", "--print"],
        ["submit", "t.yaml", "--print", "--tune"],
    ]
    said = {" ".join(command): orch(*command, *planted.options) for command in commands}
    said |= {path.name: path.read_text() for path in orch.folder.glob("scripts/*")}
    assert "cache.sh" in said
    assert leaks_in(said) == {}


@pytest.mark.parametrize(
    "change",
    [
        "flags.stream-interval=!env WORD",
        "flags.log-level=!env LONG",
        "flags.kv-cache-dtype=!env SHORT",
        "flags.no-such-flag=!env WORD",
        "flags.json-model-override-args=!env BROKEN_JSON",
        "decode.workers=!env WORD",
        "services.cache.command=[!env_expr '\"${WORD}\" +']",
        "wrapper=!env LONG",
        "env.A=!env_expr '\"${WORD}\" +'",
        f"wrapper=start --password {CLUE}Wrapper now",
        f"env.A_TOKEN={CLUE}Dollar$UNSET",
        f"https://me:{CLUE}Nothing@host",
    ],
)
def test_a_message_about_a_bad_value_does_not_quote_one(orch, change):
    orch.env |= {"WORD": f"{CLUE}Word", "SHORT": CLUE, "LONG": f"{CLUE} and {CLUE}" * 20}
    orch.env["BROKEN_JSON"] = f'{{"a": "{CLUE}"'
    said = orch("plan", HEADLINE, "--set", change, "--json", code=None)
    assert leaks_in({"plan": said}) == {}


def test_a_password_in_a_servers_url_is_not_repeated(orch):
    said = orch(
        "sweep", "--url", f"http://me:{CLUE}@127.0.0.1:9", "--model", "m", "--conc", 1, code=2
    )
    assert "me:<secret>@" in said.err


def text_keys(schema, definitions, path=()):
    """Gives the path of each key that takes text."""
    for option in schema.get("anyOf", ()):
        yield from text_keys(option, definitions, path)
    if "$ref" in schema:
        yield from text_keys(definitions[schema["$ref"].rpartition("/")[2]], definitions, path)
    for key, child in schema.get("properties", {}).items():
        yield from text_keys(child, definitions, (*path, key))
    if isinstance(schema.get("additionalProperties"), dict):
        yield from text_keys(schema["additionalProperties"], definitions, (*path, "any"))
    if "items" in schema:
        yield from text_keys(schema["items"], definitions, (*path, 0))
    if schema.get("type") == "string" and "enum" not in schema:
        yield path


@pytest.mark.parametrize("schema", [Topology, Cluster])
def test_under_any_other_key_a_credential_is_refused_and_not_shown(orch, schema):
    described = schema.model_json_schema()
    paths = {path for path in text_keys(described, described["$defs"]) if not can_hide(path)}
    assert len(paths) > 15
    said = {}
    for path in paths - {("extends",), ("extends", 0), ("model_config",)}:
        value = f"/x://me:{CLUE}@host"
        for step in reversed(path):
            value = [value] if step == 0 else {step: value}
        files = {Topology: {"extends": HEADLINE}, Cluster: dict(SITE)}
        files[schema] |= value
        orch.write("t.yaml", json.dumps(files[Topology]))
        orch.write("cluster.yaml", json.dumps(files[Cluster]))
        said[path] = orch("plan", "t.yaml", "--json", code=2)
    assert leaks_in(said) == {}


@pytest.mark.parametrize("container", ["none", "docker", "podman", "apptainer", "pyxis"])
def test_no_runtime_has_one_on_its_command_line_and_each_gets_them_all(orch, planted, container):
    record, _ = compiled(orch, container=container, sudo=True)
    launches = {process.name: agent_launch(record, process) for process in record.plan.processes}
    shown = leaks_in({name: launch["argv"] for name, launch in launches.items()})
    if container == "pyxis":  # srun has no option that sets a variable, and the plan warns of that.
        assert set(map(tuple, shown.values())) == {(f"{CLUE}ContainerEnv", f"{CLUE}ContainerPair")}
        assert "pyxis gets a secret" in str(record.plan.diagnostics)
    else:
        assert shown == {}
    received = str(launches["decode-0"]["env"])
    given = [text for text in planted.reaching("decode") if "Option" not in text]
    assert [secret for secret in given if secret not in received] == []
    assert (f"{CLUE}ContainerPair" in received) == (container not in ("none", "pyxis"))


def test_a_launch_and_its_script_give_the_engine_the_real_values(orch, planted):
    orch.write("sglang/launch_server.py", ECHO)
    site = SITE | {"container": "none", "python": sys.executable, "work_dir": str(orch.folder)}
    orch.write("cluster.yaml", planted.cluster(site))
    record, _ = compiled(orch)
    decode = record.plan.by_name["decode-0"]
    launch = agent_launch(record, decode)
    orch("plan", "t.yaml", "--emit", "scripts")
    marker = PlanMarker(record.plan)
    marker.plan()
    for argv, env in (launch["argv"], launch["env"]), (["scripts/decode-0.sh"], marker.secrets):
        env = {"PATH": os.environ["PATH"], "HOME": "/", **env}
        done = subprocess.run(argv, env=env, cwd=orch.folder, capture_output=True, check=True)
        words, seen = json.loads(done.stdout)
        ran = replace(decode, argv=(*decode.argv[: -len(words)], *words))
        ran = replace(ran, env={name: seen[name] for name in decode.env})
        assert as_received(ran) == as_received(decode)
        assert (seen["A"], seen["DB_PASSWORD"]) == (f"{CLUE}WrapperWord", f"{CLUE}WrapperPair")
    (path,) = decode.files
    with open(path) as file:
        assert json.load(file) == json.loads(decode.files[path])


def test_a_script_writes_a_config_file_that_is_still_yaml(orch):
    orch.env["WORD"] = secret = f'{CLUE}: "a\\b" #c\nd'
    orch.write("cluster.yaml", json.dumps({"hosts": "n[1-3]", "work_dir": str(orch.folder)}))
    orch("plan", TRTLLM, "--set", "config.checkpoint_format=!env WORD", "--emit", "scripts")
    script = (orch.folder / "scripts/decode-0.sh").read_text()
    assert CLUE not in script
    subprocess.run(["sh", "-c", script.partition("\nexec ")[0]], env=orch.env, check=True)
    (written,) = orch.folder.glob("orch-*/config.yaml")
    assert yaml.safe_load(written.read_text())["checkpoint_format"] == secret


def test_a_stored_topology_compiles_to_the_same_launch(orch, planted, monkeypatch):
    record, layered = compiled(orch)
    text = flatten(record.plan, layered, keep_secrets=False)
    assert leaks_in({"topology.yaml": text}) == {}
    marker = PlanMarker(record.plan)
    marker.plan()
    for name, value in marker.secrets.items():
        monkeypatch.setenv(name, value)
    orch.write("again.yaml", text)
    again = compiled(orch, "again.yaml")[0].plan
    assert list(map(as_received, again.processes)) == list(map(as_received, record.plan.processes))
    assert again.sweep == record.plan.sweep
    assert launch_differences(record.plan, again) == []
    assert leaks_in({"plan": mask_plan(again)}) == {}


def test_a_stored_request_gives_the_same_launch_and_keeps_them_secret(orch, planted, monkeypatch):
    inputs = inputs_from(orch.folder / "t.yaml", cluster=orch.folder / "cluster.yaml")
    first = compile_plan(*inputs.load_topology())
    document, env = inputs.serialize()
    assert leaks_in({"request.json": json.dumps(document)}) == {}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    again = compile_plan(*Inputs.deserialize(json.loads(json.dumps(document))).load_topology())
    assert list(map(as_received, again.processes)) == list(map(as_received, first.processes))
    assert leaks_in({"plan": mask_plan(again)}) == {}


@pytest.fixture
def ordinary(monkeypatch):
    """Values that `!env` gives, and that also stand elsewhere in a plan."""
    for name, value in {"ONE": "1", "PORT": "8000", "FOLDER": "/data", "ROLE": "decode"}.items():
        monkeypatch.setenv(name, value)
    return [f"env.MY_{name}=!env {name}" for name in ("ONE", "PORT", "FOLDER", "ROLE")]


def test_an_ordinary_value_is_masked_only_where_it_was_given(ordinary):
    site = {"model_dir": "/data", "container": "none"}
    plan, plain = plan_of(*ordinary, **site), plan_of(**site)
    for shown, usual in zip(mask_plan(plan).ranks, plain.ranks, strict=True):
        assert shown.argv == usual.argv
        assert shown.env == usual.env | {name: "<secret>" for name in shown.env if "MY_" in name}
    log = "decode rank 1 loads /data/DeepSeek on port 8000"
    assert mask(log, secrets_of(plan)) == log


def test_public_env_is_as_if_it_were_written_in_the_file(ordinary):
    public = plan_of("flags.stream-interval=!public_env PORT")
    assert mask_plan(public) == public
    assert flags(public.ranks[0])["stream-interval"] == "8000"


def test_a_key_that_is_always_shown_takes_env_and_says_so(ordinary):
    shown = mask_plan(plan_of("model=!env FOLDER", "decode.workers=!env ONE"))
    assert (shown.model.name, flags(shown.ranks[0])["model-path"]) == ("/data", "/data")
    noted = [found.origin.key for found in shown.diagnostics if found.code == "env-shown"]
    assert sorted(noted) == ["decode.workers", "model"]


def test_a_masked_value_that_changes_is_a_difference_and_a_new_credential_is_none(monkeypatch):
    def stored(interval, password, tag="!env"):
        monkeypatch.setenv("N", interval)
        monkeypatch.setenv("REDIS_PASS", password)
        monkeypatch.setenv("STORE", f"redis://me:{password}@cache")
        changes = (
            f"decode.flags.stream-interval={tag} N",
            "env={A: !env REDIS_PASS, B: !env STORE}",
        )
        return mask_plan(plan_of(*changes))

    first = stored("16", "Hunter2x")
    assert launch_differences(first, stored("16", "Hunter3x")) == []
    assert launch_differences(first, stored("16", "Hunter2x", "!public_env")) == []
    assert list(map(str, launch_differences(first, stored("32", "Hunter2x")))) == [
        "--stream-interval <secret> -> <another secret>"
    ]
    assert len(launch_differences(first, stored("32", "Hunter2x", "!public_env"))) == 1


def test_a_worker_is_kept_whether_or_not_its_values_are_secret(ordinary):
    def identity(*changes):
        plan = plan_of(*changes)
        record, rank = DeploymentRecord("id", plan, Cluster(), "", False), plan.ranks[0]
        return NormalForm(plan).key(rank), launch_context(record, rank)

    public = [change.replace("!env", "!public_env") for change in ordinary]
    assert identity(*ordinary) == identity(*public) != identity(*ordinary[1:])


def test_a_search_path_does_not_become_the_docker_clients_own(ordinary):
    plan = plan_of("env.PATH=!env FOLDER")
    launch = agent_launch(DeploymentRecord("id", plan, Cluster(), "", False), plan.ranks[0])
    assert ("PATH=/data" in launch["argv"], launch["env"]) == (True, {})
