"""Runs `orch` as a user does."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from orchestrator.cli.main import run_command
from tests.support.forks import Forks
from tests.support.system import IDLE_MACHINE, PATIENCE_SECONDS, eventually, loopback_hosts

FORKS = Forks()
PROGRAM = str(Path(sys.executable).with_name("orch"))
SHORT = ("--isl", "32", "--osl", "8")


def sets(*changes):
    return [word for change in changes for word in ("--set", change)]


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def checked(self, code):
        assert "\nTraceback" not in f"\n{self.err}", self.err
        assert code in (None, self.code), f"exit {self.code}\n{self.err}\n{self.out}"
        return self


class Orch:
    def __init__(self, folder):
        self.folder = folder
        self.program = PROGRAM
        self.home = folder / "home"
        self.env = {
            k: v for k, v in os.environ.items() if not k.startswith(("ORCH_", "SSH_", "SLURM_"))
        }
        self.env |= {"ORCH_HOME": str(self.home), "XDG_CONFIG_HOME": str(folder / "config")}
        self.env["PYTHONPATH"] = IDLE_MACHINE
        self.env["HF_HOME"] = str(folder / "hf")  # A model in the user's cache would change plans.
        self.hosts, self.prefix = [], []
        self._started = []

    def __call__(self, *arguments, code=0, timeout=PATIENCE_SECONDS):
        """Where it can, it forks. `start` always runs the installed program."""
        network = re.fullmatch(
            r"(?:\S+/nsenter --net --target=(\d+))?", " ".join(map(str, self.prefix))
        )
        if not network or (self.program, self.env.get("PYTHONPATH")) != (PROGRAM, IDLE_MACHINE):
            return self.finish(self.start(*arguments), code, timeout)
        argv = [self.program, *map(str, arguments)]
        return Result(*FORKS.run(argv, self.folder, self.env, timeout, network[1])).checked(code)

    def start(self, *arguments):
        process = subprocess.Popen(
            [*self.prefix, self.program, *map(str, arguments)],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        return self.adopt(process)

    def adopt(self, process):
        """It is killed when the test ends."""
        self._started.append(process)
        return process

    def finish(self, process, code=0, timeout=PATIENCE_SECONDS):
        out, err = process.communicate(timeout=timeout)
        return Result(process.returncode, out, err).checked(code)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def write_cluster(self, **keys):
        """Local unless told otherwise. Its env tags every server, for `processes` to find."""
        cluster = {"hosts": loopback_hosts(4), "transport": "local"} | keys
        cluster["work_dir"] = str(self.folder / "nodes")
        cluster["env"] = {"TEST_FOLDER": str(self.folder), "ORCH_SIM_LOAD_SECONDS": 0.1}
        cluster["env"]["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = 0  # saves 2 s a launch
        cluster["env"] |= keys.get("env", {})
        self.hosts = cluster["hosts"]
        return self.write("cluster.yaml", json.dumps(cluster))

    def status(self, *arguments):
        result = self("status", "--json", *arguments, code=None)
        return {process["name"]: process for process in result.json.get("processes", [])}

    def wait_for_log(self, process, words):
        logs = f"nodes/*/*/{process}*/log"
        eventually(lambda: any(words in log.read_text() for log in self.folder.glob(logs)))

    def processes(self):
        """Every server, child and supervisor of this test, found without orch's help."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_tagged = process.environ().get("TEST_FOLDER") == str(self.folder)
                if is_tagged or f"{self.folder}/nodes/" in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def clean_up(self):
        for process in self._started:
            with process:
                process.kill()
        while found := self.processes():
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.kill()


class OrchInProcess(Orch):
    """For commands that only read and write files, where starting Python is most of the time."""

    def __init__(self, folder, capfd):
        super().__init__(folder)
        self._capfd = capfd

    def __call__(self, *arguments, code=0):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exited:  # noqa: PT012
            patch.chdir(self.folder)
            patch.setattr(sys, "argv", ["orch", *map(str, arguments)])
            patch.setattr(signal, "signal", lambda *_: None)
            for name in os.environ.keys() - self.env.keys():
                patch.delenv(name)
            for name, value in self.env.items():
                patch.setenv(name, value)
            run_command()
        result = Result(exited.value.code, *self._capfd.readouterr())
        assert code in (None, result.code), result
        return result
