"""SSH as people have it set up."""

import subprocess

import pytest

from tests.support.cli import SHORT
from tests.support.plans import HEADLINE
from tests.support.sshd import Sshd
from tests.support.system import eventually, listening_on, own_network, require


def aliases(sshd):
    return "".join(f"Host gpu{n}\n  HostName {host}\n" for n, host in enumerate(sshd.hosts, 1))


def test_aliases_in_an_included_file_with_a_key_in_the_agent(orch, sshd):
    included = orch.write("included", f"{aliases(sshd)}Match final all\n  Port {sshd.port}\n")
    (plain := orch.folder / "known_hosts").write_text(sshd.known_hosts.read_text())
    subprocess.run(["ssh-keygen", "-qHf", plain], check=True, capture_output=True)
    config = f"Include {included}\nHost *\n  UserKnownHostsFile {plain}\n  IdentityFile /missing\n"
    orch.write_cluster(
        hosts="gpu[1-2]", transport="ssh", ssh={"config": str(orch.write("ssh_config", config))}
    )
    orch.env["SSH_AUTH_SOCK"] = str(socket := orch.folder / "agent")
    with subprocess.Popen(
        [require("ssh-agent"), "-Da", socket], stdout=subprocess.DEVNULL
    ) as agent:
        try:
            eventually(socket.exists)
            subprocess.run(["ssh-add", "-q", sshd.identity], env=orch.env, check=True)
            assert (
                orch("up", HEADLINE, "--sim", "--json").json["url"]
                == f"http://{sshd.hosts[0]}:30000"
            )
            orch("down")
        finally:
            agent.terminate()


def test_certificates_and_a_jump_host_to_nodes_whose_ports_cannot_be_reached(orch, tmp_path):
    sshd = Sshd(tmp_path / "sshd", prefix=own_network())
    authority = sshd.new_key("authority")
    for key, options in (
        (sshd.identity, ["-n", "root"]),
        (sshd.host_key, ["-h", "-n", ",".join([*sshd.hosts, "jump"])]),
    ):
        subprocess.run(
            ["ssh-keygen", "-qs", authority, "-I", "test", *options, f"{key}.pub"], check=True
        )
    sshd.settings += [
        "AuthorizedKeysFile none",
        f"TrustedUserCAKeys {authority}.pub",
        f"HostCertificate {sshd.host_key}-cert.pub",
    ]
    trusted = orch.write(
        "known_hosts", f"@cert-authority * {authority.with_suffix('.pub').read_text()}"
    )
    with sshd:
        # The nodes have a network of their own, and only the jump host is inside it.
        inside = f"nsenter --net --target={sshd.process.pid} {sshd.program} -i -f {sshd.config}"
        config = (
            f"{aliases(sshd)}Host gpu*\n  ProxyJump jump\n  Port {sshd.port}\n"
            f"Host jump\n  ProxyCommand {inside}\n"
            f"Host *\n  IdentityFile {sshd.identity}\n  UserKnownHostsFile {trusted}\n"
        )
        orch.write_cluster(
            hosts="gpu[1-2]", transport="ssh", ssh={"config": str(orch.write("ssh_config", config))}
        )
        try:
            orch("up", HEADLINE, "--sim", "--set", "mode=accuracy")
            assert listening_on(sshd.hosts) == []
            result = orch("sweep", "--conc", "4", *SHORT, "--json")
            assert [(p["completed"], p["verdict"]) for p in result.json["points"]] == [
                (40, "valid")
            ]
            assert "the load generator runs on gpu1" in result.err
        finally:
            orch("down")
    assert orch.processes() == []


@pytest.mark.parametrize(
    ("unknown", "blamed"), [("jump", "gpu1's jump host jump"), ("gpu1", "gpu1")]
)
def test_an_unknown_key_is_blamed_on_the_host_that_has_it(orch, sshd, unknown, blamed):
    config = (
        f"Host {unknown}\n  UserKnownHostsFile /dev/null\n"
        f"{aliases(sshd)}Host gpu*\n  ProxyJump jump\nHost jump\n  HostName {sshd.hosts[1]}\n"
        f"Host *\n  Port {sshd.port}\n  IdentityFile {sshd.identity}\n  BatchMode yes\n"
        f'  UserKnownHostsFile "{sshd.known_hosts}"\n'
    )
    ssh = {"config": str(orch.write("ssh_config", config))}
    orch.write_cluster(hosts="gpu1", transport="ssh", ssh=ssh)
    (check,) = [x for x in orch("doctor", "--json", code=1).json["checks"] if x["check"] == "reach"]
    assert f"{blamed}: its host key is not known" in f"gpu1: {check['detail']}"
    assert check["remedy"].endswith(f" {unknown} true")
