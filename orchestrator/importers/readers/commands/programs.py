"""Finds the servers, routers and benchmarks among a script's commands, behind any wrapper."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from orchestrator.adapters.engines import Engine
from orchestrator.importers.engine_flags import Flags, Word, parse_flags
from orchestrator.importers.readers.commands.shell.script import Command, Script, Walk
from orchestrator.importers.readers.commands.shell.variables import (
    Unknown,
    Variables,
    is_only_unknown,
)
from orchestrator.importers.readers.commands.wrappers import Wrappers, find_image
from orchestrator.spec.diagnostics import Origin


class Program(NamedTuple):
    """A kind of program that matters to a launch."""

    kind: Literal["server", "router", "proxy", "benchmark", "other engine"]
    name: str  # The name of the engine or of the front end.
    is_dynamo: bool = False


_VLLM_SERVER = Program("server", "vllm")
# Each pattern matches up to three words of a command, without their folders.
_PROGRAMS = {
    r"sglang\.launch_server|sglang serve": Program("server", "sglang"),
    r"vllm serve|vllm\.entrypoints\.(openai\.api_server|cli\.main serve)": _VLLM_SERVER,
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
ANY_PROGRAM = re.compile(rf"(?<![\w.-])({'|'.join(_PROGRAMS)})(?![\w.-])", re.IGNORECASE)
# Variables with these prefixes are read by an engine or by one of its libraries.
LIBRARY_VARIABLE = re.compile(
    r"(SGL|SGLANG|VLLM|DYN|[NR]CCL|GLOO|UCX|NIXL|MC|MOONCAKE|MORI|NVSHMEM|CUDA|HIP|HSA|AITER|ROCM"
    r"|(PY)?TORCH\w*|TRITON|FLASHINFER|LMCACHE|HF|OMP|FI)_.*"
)
# These commands may name a program, but do not start it.
_NON_LAUNCHER = re.compile(
    r"echo|printf|p?grep|pkill|killall|ps|pip3?|which|command|type|trap|sed|cp"
    r"|\w*(log|info|print)\w*"
)
_NAMING_OPTIONS = ("--name", "--job-name", "-J", "-s", "-t")  # They name a container or a session.
_REPLACES_ENTRYPOINT = re.compile(r"(/bin/)?(ba)?sh|--entrypoint.*")
_MAX_NESTED_SHELLS = 4


@dataclass(frozen=True)
class Call:
    """One start of a server, a router or a benchmark."""

    program: Program
    origin: Origin
    words: list[Word]  # The words after the program's name.
    wrappers: Wrappers = field(default_factory=Wrappers)
    # The YAML files that the script has written before this call, with their text by path.
    written_files: Mapping[str, str] = field(default_factory=dict)
    role_hint: str = ""  # The call's log file and the comment before it, which may name its role.
    uncounted_loop: Unknown | None = None  # Why a loop around it runs an unknown number of times.

    def parse_flags(self, engine: Engine | None = None) -> Flags:
        return parse_flags(self.words, engine, is_placeholder=is_only_unknown)


class _ShellContext(NamedTuple):
    """What a script inherits from the command that passes it to a shell, as in `bash -c`."""

    pinned: Mapping[str, str]  # The values of --var.
    wrappers: Wrappers = Wrappers()
    uncounted_loop: Unknown | None = None
    depth: int = 0


@dataclass
class CallFinder:
    """Finds the commands in shell scripts that start a server, a router or a benchmark.

    It also collects what the import may have to warn of, such as files that a script sources.
    """

    walk: Walk = field(default_factory=Walk)
    shells: list[Variables] = field(default_factory=list)  # The variables of each shell followed.
    sourced_files: list[Word] = field(default_factory=list)
    stray_flags: list[Origin] = field(default_factory=list)  # The lines that begin with a flag.
    mentions: list[Origin] = field(default_factory=list)  # The lines that name a known program.
    _written_files: dict[str, str] = field(default_factory=dict)

    def find_calls(self, script: str, start: Origin, pinned: Mapping[str, str]) -> Iterator[Call]:
        """Yield the calls in a script that begins at `start`. `pinned` has the values of --var."""
        for number, line in enumerate(script.split("\n"), start.line or 1):
            if ANY_PROGRAM.search(line.partition("#")[0]):
                self.mentions.append(Origin(start.file, number))
        return self._calls_in_shell(script, start, _ShellContext(pinned))

    def _calls_in_shell(self, text: str, start: Origin, context: _ShellContext) -> Iterator[Call]:
        variables = Variables(self.walk.unknowns, context.pinned)
        self.shells.append(variables)
        inherited = context.wrappers.variables
        for name, value in inherited.items():
            variables.set(name, {"0": value}, start)
        variables.exported |= {*inherited, *filter(LIBRARY_VARIABLE.fullmatch, context.pinned)}
        script = Script(self.walk, variables)
        script.follow(text, start)
        for command in script.commands:
            self._record_side_effects(command)
            name = posixpath.basename(command.words[0])
            only_prints = name == "cat" and not command.stdout
            if not (only_prints or _NON_LAUNCHER.fullmatch(name)):
                yield from self._calls_in_command(command, context)

    def _record_side_effects(self, command: Command) -> None:
        """Record if a shell command sources a file, writes a YAML file, or begins with a flag."""
        name, *arguments = command.words
        path = arguments[-1] if name == "tee" and arguments else command.stdout
        if name in ("source", ".") and arguments:
            self.sourced_files.append(Word(arguments[0], command.origins[0]))
        elif re.match(r"--\w", name):
            self.stray_flags.append(command.origins[0])
        elif path.endswith((".yaml", ".yml")):
            earlier = self._written_files.get(path, "") if command.appends else ""
            text = f"{' '.join(arguments)}\n" if name == "echo" else command.stdin
            # A new map is made, so that earlier calls keep the files as they then were.
            self._written_files = self._written_files | {path: earlier + text}

    def _calls_in_command(self, command: Command, context: _ShellContext) -> Iterator[Call]:
        """Yield the server, router or benchmark that a shell command starts.

        If it starts none itself, search the scripts in its arguments and input, as for `bash -c`.
        """
        words = list(map(Word, command.words, command.origins))
        start, end, program = _find_program(command.words)
        wrappers = context.wrappers.nest(command.words[:start], command.env, command.inline)
        loop = command.uncounted_loop or context.uncounted_loop
        if program:
            yield Call(
                program,
                words[0].origin,
                words[end:],
                wrappers,
                written_files=self._written_files,
                role_hint=f"{command.stdout} {command.comment}",
                uncounted_loop=loop,
            )
        elif context.depth < _MAX_NESTED_SHELLS:
            inner = _ShellContext(context.pinned, wrappers, loop, context.depth + 1)
            next_line = Origin(words[0].origin.file, (words[-1].origin.line or 0) + 1)
            for text, origin in [*words[1:], Word(command.stdin, next_line)]:
                if re.search(r"\s", text) and ANY_PROGRAM.search(text):
                    yield from self._calls_in_shell(text, origin, inner)


def _find_program(words: Sequence[str]) -> tuple[int, int, Program | None]:
    """Return the start and the end of a known program's name in a command, and that program.

    If there is none, both indexes are the command's length and the program is None.
    """
    names = [posixpath.basename(word) if " " not in word else "" for word in words]
    for start in range(len(words)):
        if start and words[start - 1] in _NAMING_OPTIONS:
            continue
        for end in range(min(start + 3, len(words)), start, -1):
            if program := _program_named(" ".join(names[start:end])):
                return start, end, program
    # Unless it is given another command, vLLM's image runs `vllm serve`.
    image, after_image = find_image(words)
    if "vllm-openai" in (image or "") and not any(map(_REPLACES_ENTRYPOINT.fullmatch, words[1:])):
        return after_image, after_image, _VLLM_SERVER
    return len(words), len(words), None


def _program_named(name: str) -> Program | None:
    if ANY_PROGRAM.fullmatch(name):
        for pattern, program in _PROGRAMS.items():
            if re.fullmatch(pattern, name.lower()):
                return program
    return None
