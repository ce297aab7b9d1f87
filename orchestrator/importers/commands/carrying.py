"""Carries flags and variables into a topology, and says what could not be."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from orchestrator.importers.commands.arguments import Arguments
from orchestrator.importers.commands.programs import OF_A_LIBRARY, Call
from orchestrator.importers.engine_flags import PLACED_VARIABLES
from orchestrator.importers.shell.variables import Unknowns, is_known
from orchestrator.importers.source import Imported, as_written
from orchestrator.importers.values import Document, word_value
from orchestrator.spec.diagnostics import Diagnostic, Level, Origin
from orchestrator.spec.secrets.recognition import is_secret, variable_for

GPU_CHOICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_PLACED = {
    *GPU_CHOICES, *PLACED_VARIABLES, "VLLM_HOST_IP", "SGLANG_HOST_IP", "HOST_IP", "MASTER_ADDR",
    "MASTER_PORT", "DYN_SYSTEM_PORT", "DYN_HTTP_PORT", "DYN_VLLM_KV_EVENT_PORT", "ETCD_ENDPOINTS",
    "NATS_SERVER", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "PYTHONUNBUFFERED",
}  # fmt: skip
_OF_THE_NETWORK = re.compile(r"disaggregation-ib-device|\w+_SOCKET_IFNAME|NCCL_IB_HCA")
_PRIVATE = re.compile(r"(_PASS|WEBHOOK\w*)=|Bearer |Authorization", re.IGNORECASE)
_TUNING_WRAPPERS = re.compile(r"numactl|taskset|nsys|rocprof\w*")


@dataclass
class Carrier:
    made: Imported
    unknowns: Unknowns
    were_read: Collection[str]  # the variables that the script itself uses
    own_variables: dict[str, None] = field(default_factory=dict)

    def text(self, text: str, what: str, level: Level = "error") -> str:
        """Names the line of each part that is not known, and gives the text with placeholders."""
        for unknown in self.unknowns.within(text):
            given = f"Give --var {unknown.variable}=VALUE" if unknown.variable else "Write it there"
            remedy = f"{given} and import again with --force, or fill it in in the topology."
            message = f"{what} is not resolved: {_masked(unknown.text)} {unknown.why}"
            found = Diagnostic(level, "unresolved", message, remedy, unknown.origin)
            self.made.diagnostics.append(found)
        if is_secret("", shown := self.unknowns.shown(text)):
            message, remedy = f"{what} holds a secret", "Fill it in in the topology, with !env."
            self.made.diagnostics.append(Diagnostic("error", "unresolved", message, remedy))
            return "${SECRET}"
        return shown

    def flags(self, arguments: Arguments, placed: Collection[str]) -> Document:
        found: Document = {}
        for name, words in arguments.flags.items():
            if name not in placed and not self._is_withheld(name, words, arguments.origins[name]):
                texts = [self.text(word, f"--{name}") for word in words]
                values = list(map(as_written, texts))
                found[name] = word_value(texts[0]) if len(texts) == 1 else values or True
        for word, origin in arguments.loose:
            if is_known(word):
                self.made.left_out(f'the word "{_masked(word):.60}"', "No flag takes it.", origin)
            else:
                self.text(word, "what may be more flags", "warning")
        return found

    def env(self, call: Call) -> Document:
        """An export that only the script itself uses is no part of the launch."""
        found: Document = {}
        for name, text in {**call.wrappers.env, **call.wrappers.inline}.items():
            is_meant = name in call.wrappers.inline or OF_A_LIBRARY.fullmatch(name)
            if name in _PLACED or not name.isidentifier():
                continue
            if name.endswith("PATH") and not is_known(text):
                why = "It adds to the shell's own. Set it in the cluster file's env."
                self.made.left_out(name, why, call.origin if name in call.wrappers.inline else None)
            elif not is_meant and (name in self.were_read or not is_known(text)):
                self.own_variables[name] = None
            elif not self._is_withheld(name, [text], call.origin):
                found[name] = as_written(self.text(text, name))
        return found

    def wrappers(self, call: Call) -> None:
        if any(word.startswith("--env-file") for word in call.wrappers.words):
            self.made.left_out("what --env-file sets", "Add it to env.", call.origin)
        for word in (word for word in call.wrappers.words if _TUNING_WRAPPERS.fullmatch(word)):
            self.made.left_out(word, "To keep it, add it under wrapper.", call.origin)
        if call.wrappers.image:
            why = "Mounts go in cluster.yaml, as does model_dir if the model is in one."
            self.made.not_needed("the container's own options", why)

    def _is_withheld(self, name: str, words: list[str], origin: Origin) -> bool:
        if _OF_THE_NETWORK.fullmatch(name) and not is_known(*words):
            self.made.not_needed(name, "orch finds the nodes' network by itself.", origin)
        elif any(_holds_a_secret(name, self.unknowns.shown(word)) for word in words):
            how = f"A secret is not written down. Add it as `!env {variable_for(name)}`."
            self.made.left_out(name, how, origin)
        else:
            return False
        return True


def _holds_a_secret(name: str, text: str) -> bool:
    """A script's exports may be of any program, so this is warier than for a topology."""
    fields = re.findall(r'"(\w+)"\s*:\s*"([^"]+)"', text)
    is_private = _PRIVATE.search(f"{name}={text}")
    return bool(is_private) or any(is_secret(*pair) for pair in [(name, text), *fields])


def _masked(text: str) -> str:
    pairs = [("", text), *re.findall(r"(\w+)\W*=\W*(\S+)", text)]
    return "(a text with a secret)" if any(_holds_a_secret(*pair) for pair in pairs) else text
