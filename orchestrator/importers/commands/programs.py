"""Finds the servers, routers and benchmarks among a script's commands, behind any wrapper."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from orchestrator.importers.commands.wrappers import Wrappers, image_in
from orchestrator.importers.shell.script import Command, Script, Walk
from orchestrator.importers.shell.variables import Unknown, Variables
from orchestrator.spec.diagnostics import Origin

Kind = Literal["server", "router", "proxy", "benchmark", "other engine"]


class Program(NamedTuple):
    kind: Kind
    name: str  # of the engine or the front end
    is_dynamo: bool = False


_PROGRAMS = {
    r"sglang\.launch_server|sglang serve": Program("server", "sglang"),
    r"vllm serve|vllm\.entrypoints\.(openai\.api_server|cli\.main serve)": Program(
        "server", "vllm"
    ),
    r"dynamo\.sglang": Program("server", "sglang", is_dynamo=True),
    r"dynamo\.vllm": Program("server", "vllm", is_dynamo=True),
    r"sglang_router\.launch_router|sglang-router( launch)?|smg launch": Program(
        "router", "sglang-router"
    ),
    r"vllm-router|vllm_router\.launch_router": Program("router", "vllm-router"),
    r"dynamo\.frontend": Program("router", "dynamo", is_dynamo=True),
    r"[\w.]*(mini_lb|launch_lb)|\w*proxy\w*\.py": Program("proxy", "a proxy"),
    r"vllm bench serve": Program("benchmark", "vllm"),
    r"sglang\.bench_serving|bench(mark)?_serving\.py": Program("benchmark", ""),
    r"trtllm-serve|dynamo\.trtllm": Program("other engine", "TensorRT-LLM"),
    r"atom\.entrypoints\.openai_server": Program("other engine", "ATOM"),
}
MENTION = re.compile(rf"(?<![\w.-])({'|'.join(_PROGRAMS)})(?![\w.-])", re.IGNORECASE)
# These only talk about a program.
_TALKERS = re.compile(
    r"echo|printf|p?grep|pkill|killall|ps|pip3?|which|command|type|trap|sed|cp|\w*(log|info|print)\w*"
)
OF_A_LIBRARY = re.compile(
    r"(SGL|SGLANG|VLLM|DYN|[NR]CCL|GLOO|UCX|NIXL|MC|MOONCAKE|MORI|NVSHMEM|CUDA|HIP|HSA|AITER|ROCM"
    r"|(PY)?TORCH\w*|TRITON|FLASHINFER|LMCACHE|HF|OMP|FI)_.*"
)
_OWN_COMMAND = re.compile(r"(/bin/)?(ba)?sh|--entrypoint.*")
_DEEPEST = 4  # shells within shells


@dataclass(frozen=True)
class Call:
    program: Program
    origin: Origin
    words: list[str]  # after the program
    origins: list[Origin]
    wrappers: Wrappers = field(default_factory=Wrappers)
    files: Mapping[str, str] = field(default_factory=dict)  # that the script has written by then
    hint: str = ""  # the words around it that may name its role
    open_loop: Unknown | None = None  # around it, whose rounds cannot be counted


class _Shell(NamedTuple):
    """What a script that is passed to another shell starts from."""

    given: Mapping[str, str]
    wrappers: Wrappers = Wrappers()
    open_loop: Unknown | None = None
    depth: int = 0


@dataclass
class Finder:
    walk: Walk
    sourced: list[tuple[str, Origin]] = field(default_factory=list)
    strays: list[Origin] = field(default_factory=list)  # lines that begin with a flag
    mentions: list[Origin] = field(default_factory=list)  # lines that name a program
    variables: list[Variables] = field(default_factory=list)  # of each shell
    _files: dict[str, str] = field(default_factory=dict)

    def calls_in(self, text: str, start: Origin, given: Mapping[str, str]) -> Iterator[Call]:
        return self._in_shell(text, start, _Shell(given))

    def _in_shell(self, text: str, start: Origin, shell: _Shell) -> Iterator[Call]:
        self.variables.append(variables := Variables(self.walk.unknowns, shell.given))
        inherited = {**shell.wrappers.env, **shell.wrappers.inline}
        for name, value in inherited.items():
            variables.set(name, {"0": value}, start)
        variables.exported |= {*inherited, *filter(OF_A_LIBRARY.fullmatch, shell.given)}
        (script := Script(self.walk, variables)).follow(text, start)
        for command in script.commands:
            self._note(command)
            head = posixpath.basename(command.words[0])
            if not (_TALKERS.fullmatch(head) or (head == "cat" and not command.stdout)):
                yield from self._calls(command, shell)

    def _note(self, command: Command) -> None:
        head, *rest = command.words
        path = rest[-1] if head == "tee" and rest else command.stdout
        if head in ("source", ".") and rest:
            self.sourced.append((rest[0], command.origins[0]))
        elif re.match(r"--\w", head):
            self.strays.append(command.origins[0])
        elif path.endswith((".yaml", ".yml")):
            earlier = self._files.get(path, "") if command.appends else ""
            text = f"{' '.join(rest)}\n" if head == "echo" else command.stdin
            self._files = self._files | {path: earlier + text}

    def _calls(self, command: Command, shell: _Shell) -> Iterator[Call]:
        words, origins = command.words, command.origins
        start, end, program = _program_in(words)
        wrappers = shell.wrappers.around(words[:start], command.env, command.inline)
        loop = command.open_loop or shell.open_loop
        if program:
            hint = f"{command.stdout} {command.comment}"
            yield Call(
                program, origins[0], words[end:], origins[end:], wrappers, self._files, hint, loop
            )
        elif shell.depth < _DEEPEST:
            stdin_at = Origin(origins[0].file, (origins[-1].line or 0) + 1)
            inner = _Shell(shell.given, wrappers, loop, shell.depth + 1)
            for text, origin in [*zip(words, origins, strict=True), (command.stdin, stdin_at)][1:]:
                if re.search(r"\s", text) and MENTION.search(text):
                    yield from self._in_shell(text, origin, inner)


def _program_in(words: Sequence[str]) -> tuple[int, int, Program | None]:
    """Gives where its words start and end."""
    names = [posixpath.basename(word) if " " not in word else "" for word in words]
    for start in range(len(words)):
        # A container or a session may be named after the program.
        if start and words[start - 1] in ("--name", "--job-name", "-J", "-s", "-t"):
            continue
        for end in range(min(start + 3, len(words)), start, -1):
            name = " ".join(names[start:end])
            for pattern, program in _PROGRAMS.items() if MENTION.fullmatch(name) else ():
                if re.fullmatch(pattern, name.lower()):
                    return start, end, program
    image, after = image_in(words)
    # Without a command of its own, vLLM's image runs `vllm serve`.
    if "vllm-openai" in (image or "") and not any(map(_OWN_COMMAND.fullmatch, words[1:])):
        return after, after, Program("server", "vllm")
    return len(words), len(words), None
