"""The commands of the runtimes that no test can run."""

from orchestrator.config.cluster import Cluster
from orchestrator.containers import runtime_for
from tests.support.plans import errors_of, plan_of


def launched(container, *overrides, **keys):
    keys |= {"container": container, "model_dir": "/data"}
    plan = plan_of("env.HF_TOKEN=hf_hidden", *overrides, **keys)
    launch = runtime_for(container, Cluster(**keys), plan.image).launch(
        plan.ranks[0], plan.model, "id"
    )
    assert launch.argv[-len(plan.ranks[0].argv) :] == plan.ranks[0].argv
    assert "hf_hidden" not in " ".join(launch.argv)
    assert "hf_hidden" in launch.env.values()
    return list(launch.argv[: -len(plan.ranks[0].argv)])


def test_sudo_never_prompts_and_passes_the_secret_on():
    assert launched("docker", sudo=True)[:5] == [
        "sudo",
        "-n",
        "--preserve-env=HF_TOKEN",
        "docker",
        "run",
    ]


def test_devices_and_limits_come_from_the_cluster():
    nvidia = launched("docker", "waive=wrong-vendor", gpu_arch="sm90", ulimits={"nofile": "9"})
    assert {"--gpus=all", "nofile=9", "memlock=-1"} <= set(nvidia)
    assert not {"--privileged", "--device=/dev/kfd"} & set(nvidia)
    amd = launched("docker", devices=["/dev/dri/renderD128"], privileged=False)
    assert [word for word in amd if word.startswith(("--device", "--priv"))] == [
        "--device=/dev/dri/renderD128"
    ]


def test_podman_without_root_keeps_the_users_groups_and_limits():
    argv = launched("podman")
    assert argv[-1].startswith("docker.io/lmsysorg/")
    assert "--group-add=keep-groups" in argv
    assert not [word for word in argv if word.startswith(("--ulimit", "--shm-size"))]


def test_pyxis_names_every_variable_and_spells_a_registry_its_own_way():
    argv = launched("pyxis", "image=nvcr.io/a/b:1", mounts=["/a:/b:ro"])
    assert {"--container-image=nvcr.io#a/b:1", "--container-mounts=/data:/models,/a:/b:ro"} <= set(
        argv
    )
    assert any(word.startswith("--container-env=") and "PYTHONPATH" in word for word in argv)
    assert "SLURM" in errors_of(container="pyxis", hosts="a,b")[0].remedy


def test_apptainer_needs_somewhere_to_pull_to():
    assert launched("apptainer", image_dir="/images")[-1].startswith(
        "/images/lmsysorg+sglang-rocm+v0.5.12"
    )
    assert "image_dir" in errors_of(container="apptainer")[0].remedy
