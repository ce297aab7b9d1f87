"""Reuse, the reason for a restart, a suite's load count and `diff` agree on what is the same."""

import json
import random
from dataclasses import replace

import pytest

from orchestrator.compiler.differences import launch_differences, roles_with_same_settings
from orchestrator.compiler.normal_form import NormalForm
from orchestrator.deploy.changes.reconcile import reconcile
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.spec.plan.secrets import mask_plan
from orchestrator.spec.schema.cluster import Cluster
from tests.support.plans import DYNAMO, TRTLLM, UNSIZED, plan_of

TP8, VLLM = "dsr1-fp4-disagg-tp8", "smollm2-cpu-vllm"
STORE = "services.store={command: [store, --port, !expr port], worker_env: {STORE: !expr address}}"


def actions(a, b, cluster_a=None, cluster_b=None):
    former = DeploymentRecord("id", a, Cluster(**cluster_a or {}), "", simulated=False)
    wanted = DeploymentRecord("id", b, Cluster(**cluster_b or {}), "", simulated=False)
    return reconcile(former, wanted, {}).actions


def reasons(a, b, *clusters):
    """Map each process that is not kept to the reason that `up` gives."""
    return {x.process: x.why for x in actions(a, b, *clusters) if x.action != "keep"}


def loads(a, b):
    return len(NormalForm(b).worker_keys() - NormalForm(a).worker_keys())


def diff(a, b):
    """Return what `diff` prints, which must not depend on whether the plans were stored."""
    differences = launch_differences(a, b)
    assert launch_differences(mask_plan(a), mask_plan(b)) == differences
    return [f"{difference.role} {difference}" for difference in differences]


def assert_same(a, b):
    assert (diff(a, b), reasons(a, b), loads(a, b)) == ([], {}, 0)


def test_swapping_two_flags_keeps_every_process():
    flags = ["flags.stream-interval=16", "flags.random-seed=7"]
    a, b = plan_of(*flags, topology=TP8), plan_of(*reversed(flags), topology=TP8)
    assert a.ranks[0].argv != b.ranks[0].argv
    assert_same(a, b)


@pytest.mark.parametrize(
    ("topology", "a", "b"),
    [
        (TP8, "env={A: 1, B: 2}", "env={B: 2, A: 1}"),
        (TP8, "flags.stream-interval=16", "flags.stream_interval='016'"),
        (TP8, "flags.mem-fraction-static='0.80'", "flags.mem-fraction-static=0.8"),
        (TP8, "env.SGLANG_USE_AITER=1", "env.SGLANG_USE_AITER='True'"),
        (TP8, "env.PYTHONUNBUFFERED=1", "description=orch sets that variable anyway"),
        (TP8, "flags.json-model-override-args={a: 1, b: {c: 2, d: 3}}",
              """flags.json-model-override-args='{"b":{"d":3,"c":2},"a":1}'"""),
        (TP8, "router.flags={policy: random, retry-max-retries: 2}",
              "router.flags={retry_max_retries: 2, policy: random}"),
        (VLLM, "flags.max-model-len=2K", "flags.max-model-len=2048"),
        (TRTLLM, "config.moe_config={backend: TRTLLM, max_num_tokens: 8}",
                 "config.moe_config={max_num_tokens: 8, backend: TRTLLM}"),
        (TP8, "services.mooncake.config={a: 1, b: 2}", "services.mooncake.config={b: 2, a: 1}"),
        (TP8, "services.store={command: [store], flags: {a: 1, b: 2}}",
              "services.store={command: [store], flags: {b: 2, a: 1}}"),
    ],
)  # fmt: skip
def test_two_spellings_of_one_launch_are_the_same(topology, a, b):
    assert_same(plan_of(a, topology=topology), plan_of(b, topology=topology))


def test_a_value_may_be_joined_to_its_flag():
    plan = plan_of("flags.stream-interval=16", topology=TP8)
    rank = plan.ranks[0]
    command = "\0".join(rank.argv).replace("--stream-interval\00016", "--stream-interval=16")
    joined = replace(rank, argv=tuple(command.split("\0")))
    assert joined.argv != rank.argv
    assert_same(plan, replace(plan, processes=(joined, *plan.processes[1:])))


def test_only_some_container_options_have_an_order():
    a = {"devices": ["/dev/a", "/dev/b"], "ulimits": {"stack": "1", "core": "2"}}
    b = {"devices": ["/dev/b", "/dev/a"], "ulimits": {"core": "2", "stack": "1"}}
    assert (diff(plan_of(**a), plan_of(**b)), reasons(plan_of(**a), plan_of(**b), a, b)) == ([], {})
    a, b = plan_of(mounts=["/a:/x", "/b:/x"]), plan_of(mounts=["/b:/x", "/a:/x"])
    assert diff(a, b) == ["deployment mounts /a:/x /b:/x -> /b:/x /a:/x"]


@pytest.mark.parametrize(
    ("topology", "a", "b", "named"),
    [
        (TP8, "flags.served-model-name='1.10'", "flags.served-model-name='1.1'",
              "--served-model-name 1.10 -> 1.1"),
        (TP8, "flags.lora-paths=[a, b]", "flags.lora-paths=[b, a]", "--lora-paths a b -> b a"),
        (TP8, "flags.lora-paths=[a, b]", "flags.lora-paths=a b", "--lora-paths changed"),
        (TP8, "env.A='[1, 2]'", "env.A='[2, 1]'", "A [1, 2] -> [2, 1]"),
        (TP8, "env.A=1", "env.A='true'", "A 1 -> true"),
        (TP8, "env.A=null", "env.A=''", 'A unset -> ""'),
        (TP8, "env.host=a", "env.host=b", "host a -> b"),
        (TP8, "wrapper=[a, b]", "wrapper=[b, a]", "wrapper a b -> b a"),
        (TP8, "name=a", "env.PYTHONUNBUFFERED=null", "PYTHONUNBUFFERED 1 -> unset"),
        (TP8, "name=a", "env.SGLANG_TIMEOUT_KEEP_ALIVE=null",
              "SGLANG_TIMEOUT_KEEP_ALIVE default -> unset"),
        (TP8, STORE, STORE.replace("!expr address", "other"), "STORE {address} -> other"),
        (VLLM, "flags={enable-log-requests: true, no-enable-log-requests: true}",
               "flags={no-enable-log-requests: true, enable-log-requests: true}",
               "flag order --enable-log-requests --no-enable-log-requests -> "
               "--no-enable-log-requests --enable-log-requests"),
    ],
)  # fmt: skip
def test_a_real_difference_restarts_the_workers_and_is_named_alike(topology, a, b, named):
    a, b = plan_of(a, topology=topology), plan_of(b, topology=topology)
    assert diff(a, b) == [f"prefill {named}", f"decode {named}"]
    assert (reasons(a, b)["decode-0"], loads(a, b)) == (named, 2)


def test_a_services_own_command_is_a_setting_and_its_workers_load_again():
    a = plan_of(STORE, topology=TP8)
    b = plan_of(STORE.replace("store, ", "store, -v, "), topology=TP8)
    assert diff(a, b) == ["store command store --port {port} -> store -v --port {port}"]
    assert (reasons(a, b)["decode-0"], loads(a, b)) == ("its services change", 2)


def test_a_new_value_in_the_engines_own_config_file_restarts_the_worker(tmp_path):
    def plan(text):
        (file := tmp_path / "server.yaml").write_text(text)
        return plan_of(f"decode.flags.config={file}", topology=TP8)

    first = plan("stream-interval: 4\nrandom-seed: 1")
    assert_same(first, plan("random-seed: 1\nstream-interval: 4"))
    changed = plan("stream-interval: 8\nrandom-seed: 1")
    assert reasons(first, changed)["decode-0"] == "--stream-interval 4 -> 8"


@pytest.mark.parametrize("topology", [TP8, VLLM, TRTLLM, DYNAMO])
def test_other_hosts_are_a_change_of_place_and_no_difference(topology):
    a, b = (plan_of(STORE, topology=topology, hosts=f"{site}[1-8]") for site in ("east", "west"))
    assert diff(a, b) == []
    assert reasons(a, b)["prefill-0"] == "host east1 -> west1"


def test_what_only_the_cluster_changes_is_named_too():
    a, b = plan_of(topology=TP8), plan_of(topology=TP8, ports={"worker": 9000})
    assert (diff(a, b), reasons(a, b)["decode-0"]) == ([], "--port 8000 -> 9000")
    assert reasons(a, a, {}, {"sudo": True})["decode-0"] == "container command changed"


def test_a_secret_restarts_its_worker_and_is_a_difference_unless_it_is_a_credential(monkeypatch):
    def plan(token, interval):
        monkeypatch.setenv("HF_TOKEN", token)
        monkeypatch.setenv("N", interval)
        secrets = ("decode.env.HF_TOKEN=!env HF_TOKEN", "decode.flags.stream-interval=!env N")
        return plan_of(*secrets, topology=TP8)

    first, new_token, new_value = plan("hunter2", "4"), plan("hunter3", "4"), plan("hunter2", "8")
    assert_same(first, plan("hunter2", "4"))
    assert diff(first, new_token) == []
    assert reasons(first, new_token)["decode-0"] == "HF_TOKEN changed"
    named = "--stream-interval <secret> -> <another secret>"
    assert diff(first, new_value) == [f"decode {named}"]
    assert reasons(first, new_value)["decode-0"] == named


@pytest.mark.parametrize(
    ("service", "named"),
    [
        ("{command: [store, !env N, !expr address]}", ["store command"]),
        ("{command: [store], worker_env: {SIZE: !env N}}", ["prefill SIZE", "decode SIZE"]),
    ],
)
def test_a_masked_value_of_a_service_is_a_difference(monkeypatch, service, named):
    def plan(value, hosts):
        monkeypatch.setenv("N", value)
        return plan_of(f"services.store={service}", topology=TP8, hosts=hosts)

    first = plan("small", "n[1-2]")
    assert diff(first, plan("small", "n[3-4]")) == []
    expected = [f"{name} <secret> -> <another secret>" for name in named]
    assert diff(first, plan("large", "n[1-2]")) == expected


def test_decode_is_counted_as_a_load_when_the_prefill_on_its_gpus_changes():
    shared = ("packing=gpu", UNSIZED)
    a = plan_of(*shared, topology=TP8)
    b = plan_of(*shared, "prefill.flags.stream-interval=4", topology=TP8)
    assert (list(reasons(a, b)), loads(a, b)) == (["prefill-0", "decode-0", "router"], 2)


def test_a_run_of_an_engine_that_this_release_lacks_can_be_compared():
    a, b = (replace(plan_of(f"decode.env.A={n}"), engine="newer") for n in (1, 2))
    assert diff(a, b) == ["decode A 1 -> 2"]


# For each setting: its section and name, and each of its meanings as a list of spellings.
MEANINGS = [
    ("flags", "stream-interval", [[None], [4, "04"], [8]]),
    ("flags", "schedule-conservativeness", [[None], [0.5, "0.50", "5e-1"], [1, "1.0"]]),
    ("flags", "lora-paths", [[None], [["a", "b"]], [["b", "a"]]]),
    ("flags", "enable-cache-report", [[None, False], [True]]),
    (
        "flags",
        "json-model-override-args",
        [[None], ['{"a":1,"b":2}', {"b": 2, "a": 1}], [{"a": 2}]],
    ),
    ("env", "SGLANG_LOG_MS", [[None], ["1", "true"], ["0", "False"]]),
    ("env", "MY_NAME", [[None], ["1.1"], ["1.10"]]),
]
ROLES = ("prefill", "decode")


def random_plan(rng, chosen, hosts):
    """Compile the chosen meanings, each in a random spelling, and all in a random order."""
    overrides = []
    for (role, index), meaning in chosen.items():
        section, name, meanings = MEANINGS[index]
        spelt_name = rng.choice([name, name.replace("-", "_")])
        overrides.append(
            f"{role}.{section}.{spelt_name}={json.dumps(rng.choice(meanings[meaning]))}"
        )
    rng.shuffle(overrides)
    return plan_of("decode.workers=2", UNSIZED, *overrides, topology=TP8, hosts=hosts)


@pytest.mark.parametrize("seed", range(60))
def test_a_worker_restarts_if_and_only_if_a_difference_or_a_move_is_named_for_it(seed):
    rng = random.Random(seed)
    before = {
        (role, index): rng.randrange(len(meanings))
        for role in ROLES
        for index, (_, _, meanings) in enumerate(MEANINGS)
    }
    after = dict(before)
    for role, index in rng.sample(sorted(before), rng.randrange(3)):
        after[role, index] = rng.randrange(len(MEANINGS[index][2]))
    hosts = [rng.choice([host, host, host, f"other-{host}"]) for host in ("n1", "n2", "n3")]
    a, b = random_plan(rng, before, ["n1", "n2", "n3"]), random_plan(rng, after, hosts)

    changed = {(role, MEANINGS[n][1]) for role, n in before if before[role, n] != after[role, n]}
    differences = launch_differences(a, b)
    assert {(x.role, x.name.removeprefix("--")) for x in differences} == changed
    assert launch_differences(mask_plan(a), mask_plan(b)) == differences
    assert roles_with_same_settings(a, b) == set(ROLES) - {role for role, _ in changed}
    given = reasons(a, b)
    for old, new in zip(a.ranks, b.ranks, strict=True):
        expected = [str(x) for x in differences if x.role == new.role]
        if not expected and old.host != new.host:
            expected = [f"host {old.host} -> {new.host}"]
        assert given.get(new.name, "") == ", ".join(expected)
    assert loads(a, b) == len(given.keys() - {"router"})
