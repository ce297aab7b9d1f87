"""A model of InferenceX's models.yaml, as a recipe."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from orchestrator.importers.inferencex.evaluated import read_flags, read_formula
from orchestrator.importers.inferencex.scripts import NEWER, OLDER, add_scripts
from orchestrator.importers.source import Foreign, Imported, line, slug
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.schema.values import Text, whole_number
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.writer import write_yaml

_Count = Annotated[int, whole_number(1, 1 << 40)]
_Counts = Annotated[list[_Count], BeforeValidator(lambda v: v.split() if isinstance(v, str) else v)]
_FROM_THE_LAYOUT = "enable-dp-attention"
_SET_BY_THE_SCRIPTS = (
    "mem-fraction-static", "max-running-requests",
    "speculative-num-steps", "speculative-num-draft-tokens",
)  # fmt: skip
_DP, _EP = ["DEP", "DTP"], ["DEP", "TEP"]

# These are the keys that the scripts pass on from each section, and those that later ones add.
_PASSED_ON = {
    "prefill": ("mem_fraction_static disable_radix_cache dp no_dp", "disable_cuda_graph"),
    "prefill.dp": (
        "max_running_requests chunked_prefill_size cuda_graph_bs context_length max_total_tokens "
        "enable_two_batch_overlap",
        "",
    ),
    "prefill.no_dp": (
        "max_running_requests chunked_prefill_size cuda_graph_bs_range",
        "context_length max_total_tokens",
    ),
    "decode": (
        "mem_fraction_static prefill_round_robin_balance dp no_dp ep_only",
        "disagg_decode_enable_radix_cache",
    ),
    "decode.dp": ("cuda_graph_bs_range", "context_length"),
    "decode.ep_only": ("max_running_requests cuda_graph_bs_range", "context_length"),
    "decode.no_dp": ("max_running_requests cuda_graph_bs_range", "context_length"),
}
# InferenceX's own file gives decode these, so they are no sign of a mistake.
_CUSTOMARY = ("chunked_prefill_size", "max_running_requests")


class _Limits(Foreign):
    max_running_requests: _Count | None = None
    chunked_prefill_size: Text | None = None
    cuda_graph_bs: _Counts | None = None
    cuda_graph_bs_range: Text | None = None
    context_length: _Count | None = None
    max_total_tokens: _Count | None = None
    enable_two_batch_overlap: bool = False


class _Role(Foreign):
    mem_fraction_static: Text | None = None
    disable_radix_cache: bool = True
    disable_cuda_graph: bool = False
    prefill_round_robin_balance: bool = True
    disagg_decode_enable_radix_cache: bool = False
    dp: _Limits = Field(default_factory=_Limits)
    no_dp: _Limits = Field(default_factory=_Limits)
    ep_only: _Limits = Field(default_factory=_Limits)


class _Model(Foreign):
    base_flags: str = ""
    ep_flags: str = ""
    mtp_flags: str = ""
    dp_flags: str = ""
    prefill: _Role = Field(default_factory=_Role)
    decode: _Role = Field(default_factory=_Role)


class ModelRecipe:
    def __init__(
        self, models: YamlNode, model_name: str, commit: str, made: Imported, *, is_agentic: bool
    ) -> None:
        assert isinstance(models.value, dict)
        self.model_name, self.commit, self.made = model_name, commit, made
        own = f"{model_name}-{'AgentX' if is_agentic else 'DI'}"
        self.name = own if own in models.value and commit == NEWER else model_name
        if self.name not in models.value:
            message, remedy = f'has no model "{model_name}"', suggest(model_name, models.value)
            raise InputError.of("bad-value", message, remedy, Origin(models.file))
        self.node = models.value[self.name]
        self.made.read(_Model, self.node, refuse_unknown=True)
        self.model = self.made.read(_Model, self._passed_on())
        self.flags = {kind: self._flags(f"{kind}_flags") for kind in ("base", "ep", "mtp", "dp")}

    @property
    def transfer_backend(self) -> str:
        return str(self.flags["base"].get("disaggregation-transfer-backend", "mooncake"))

    @property
    def has_dp_attention(self) -> bool:
        return f"--{_FROM_THE_LAYOUT}" in f"{self.model.base_flags} {self.model.dp_flags}".split()

    def write(self) -> str:
        """Adds the recipe and those that it extends, and returns its path."""
        parents = add_scripts(self.commit, self.model_name, self.made)
        cases = [*self._flag_cases(), *self._prefill_cases(), *self._decode_cases()]
        cases.append(_case({"layout": "DEP"}, max_running_requests="round_up(concurrency, gpus)"))
        if any(flags.get("ep-dispatch-algorithm") == "fake" for flags in self.flags.values()):
            real_answers = {"mode": ["serving", "accuracy"]}
            cases.append({"when": real_answers, "flags": {"ep-dispatch-algorithm": None}})
        # Suites from both commits may share a folder.
        path = f"recipes/{slug(self.name)}{'' if self.commit == OLDER else f'-{NEWER}'}.yaml"
        self.made.files[path] = write_yaml(
            {"extends": parents if parents[1:] else parents[0]},
            {"flags": self.flags["base"]},
            {"cases": [case for case in cases if len(case) > 1]},
            comment=f"{self.name}, from InferenceX's models file, by `orch import inferencex`.",
        )
        return path

    def _passed_on(self) -> YamlNode:
        """Takes out, and reports, the keys that stand where the scripts do not use them."""
        node, why = self.node, "Its scripts never pass it on."
        for section, (always, added) in _PASSED_ON.items():
            used, given = f"{always} {added if self.commit == NEWER else ''}".split(), node.plain()
            for step in (path := section.split(".")):
                given = given.get(step) or {}
            for key in (key for key in given if key not in used):
                node = node.without(*path, key)
                if key in _CUSTOMARY:
                    what = f"decode's {key}" + ("" if key == _CUSTOMARY[0] else " under dp")
                    self.made.not_needed(what, why, self.node.origin("decode"))
                else:
                    why_not = f"Its scripts at commit {self.commit} do not read it there."
                    self.made.left_out(f"{section}.{key}", why_not, line(self.node, *path, key))
        return node

    def _flags(self, key: str) -> dict[str, Any]:
        flags = read_flags(getattr(self.model, key), self.node.origin(key))
        for name in filter(flags.get, _SET_BY_THE_SCRIPTS):
            message = f"has --{name}, which its scripts also set"
            self.made.mended(message, "Theirs is used.", self.node.origin(key))
        return {k: v for k, v in flags.items() if k not in (_FROM_THE_LAYOUT, *_SET_BY_THE_SCRIPTS)}

    def _flag_cases(self) -> list[dict[str, Any]]:
        prefill, decode = self.model.prefill, self.model.decode
        dp, mtp = self.flags["dp"], self.flags["mtp"]
        speculating = {"role": "decode", "mtp": True} if self.commit == OLDER else {"mtp": True}
        of_prefill = {
            "mem-fraction-static": prefill.mem_fraction_static or 0.8,
            "disable-radix-cache": prefill.disable_radix_cache or None,
            "disable-cuda-graph": prefill.disable_cuda_graph or None,
        }
        of_decode = {
            "mem-fraction-static": decode.mem_fraction_static or 0.85,
            "disaggregation-decode-enable-radix-cache": decode.disagg_decode_enable_radix_cache
            or None,
        }
        return [
            _case({"role": "prefill"}, of_prefill),
            _case({"role": "decode"}, of_decode),
            _case(
                {"role": "decode", "engine_version": "<1.0"},
                {"prefill-round-robin-balance": decode.prefill_round_robin_balance or None},
            ),
            _case({"layout": _EP}, self.flags["ep"]),
            _case({"layout": _DP}, dp),
            _case(speculating, mtp),
            # The scripts put dp_flags after mtp_flags, so a flag that is in both has DP's value.
            _case(speculating | {"layout": _DP}, {name: dp[name] for name in mtp if name in dp}),
        ]

    def _prefill_cases(self) -> list[dict[str, Any]]:
        prefill, cases = self.model.prefill, []
        for section, layouts, requests, sizes in (
            ("no_dp", ["TP", "TEP"], 128, self._span("prefill", "no_dp", 128)),
            ("dp", _DP, 24, prefill.dp.cuda_graph_bs or [1, 2, 3]),
        ):
            given: _Limits = getattr(prefill, section)
            origin = self.node.origin("prefill", section, "chunked_prefill_size")
            chunk = read_formula(given.chunked_prefill_size or "262144", self.model_name, origin)
            case = _case(
                {"role": "prefill", "layout": layouts},
                {"enable-two-batch-overlap": given.enable_two_batch_overlap or None},
                max_running_requests=given.max_running_requests or requests,
                chunked_prefill_size=chunk,
                context_length=given.context_length,
                max_total_tokens=given.max_total_tokens,
                **({} if prefill.disable_cuda_graph else _graphs(sizes)),
            )
            cases.append(case)
        return cases

    def _decode_cases(self) -> list[dict[str, Any]]:
        cases, context = [], "prefill.context_length" if self.commit == NEWER else None
        for section, layouts, most in (
            ("no_dp", "TP", 128),
            ("ep_only", "TEP", 256),
            ("dp", _DP, 160),
        ):
            given: _Limits = getattr(self.model.decode, section)
            sizes = self._span("decode", section, most)
            requests = f"{sizes[-1]} * gpus" if section == "dp" else most
            case = _case(
                {"role": "decode", "layout": layouts},
                max_running_requests=given.max_running_requests or requests,
                context_length=given.context_length or context,
                **_graphs(sizes),
            )
            cases.append(case)
        return cases

    def _span(self, role: str, section: str, last: int) -> list[int]:
        text = getattr(getattr(self.model, role), section).cuda_graph_bs_range or ""
        found = re.fullmatch(r"\s*(\d{1,6})\s*-\s*(\d{1,6})\s*", text)
        origin = self.node.origin(role, section)
        if text and not found:
            self.made.mended(f'"{text}" is no range', f"It gets 1-{last}, the default.", origin)
        first, last = map(int, found.groups()) if found else (1, last)
        if first > last:
            raise InputError.of("bad-value", f'"{text}" is empty', "Put the least first.", origin)
        return list(range(first, last + 1))


def _case(
    when: dict[str, Any], flags: dict[str, Any] | None = None, **limits: Any
) -> dict[str, Any]:
    flags = {**(flags or {})}
    if sizes := limits.pop("graph_sizes", None):
        flags["cuda-graph-bs"] = sizes
    sections = {"flags": flags, "limits": limits}
    given = {
        name: {k: v for k, v in each.items() if v is not None} for name, each in sections.items()
    }
    return {"when": when} | {name: each for name, each in given.items() if each}


def _graphs(sizes: list[int]) -> dict[str, Any]:
    counts_up = sizes == list(range(1, len(sizes) + 1))
    return {"max_graph_batch": len(sizes)} if counts_up else {"graph_sizes": sizes}
