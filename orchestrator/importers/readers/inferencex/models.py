"""Describes a model of InferenceX's models.yaml as a recipe, which the model's suites extend.

The file gives a model flags for each role and for each kind of layout. The recipe keeps these as
cases, so that the right ones still apply when the user changes a layout.
"""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from orchestrator.importers.description import Case, Description, Launch, RecipeFile, Settings
from orchestrator.importers.readers.inferencex.scripts import (
    NEWER_COMMIT,
    add_script_recipes,
    read_flags,
    read_formula,
)
from orchestrator.importers.readers.sources import SourceSchema, line_of, parse_source, slug
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.schema.values import Text, whole_number
from orchestrator.spec.yaml.node import YamlNode

_DP_ATTENTION = "enable-dp-attention"  # orch adds this flag to the layouts that need it.
_FLAGS_THAT_SCRIPTS_SET = (
    "mem-fraction-static", "max-running-requests",
    "speculative-num-steps", "speculative-num-draft-tokens",
)  # fmt: skip
_DP_LAYOUTS = ["DEP", "DTP"]
_EP_LAYOUTS = ["DEP", "TEP"]

# The scripts pass on only these keys of each section.
_USED_KEYS = {
    "prefill": ("mem_fraction_static", "disable_radix_cache", "dp", "no_dp"),
    "prefill.dp": (
        "max_running_requests", "chunked_prefill_size", "cuda_graph_bs", "context_length",
        "max_total_tokens", "enable_two_batch_overlap",
    ),
    "prefill.no_dp": ("max_running_requests", "chunked_prefill_size", "cuda_graph_bs_range"),
    "decode": ("mem_fraction_static", "prefill_round_robin_balance", "dp", "no_dp", "ep_only"),
    "decode.dp": ("cuda_graph_bs_range",),
    "decode.ep_only": ("max_running_requests", "cuda_graph_bs_range"),
    "decode.no_dp": ("max_running_requests", "cuda_graph_bs_range"),
}  # fmt: skip
_KEYS_ADDED_BY_NEWER_COMMIT = {
    "prefill": ("disable_cuda_graph",),
    "prefill.no_dp": ("context_length", "max_total_tokens"),
    "decode": ("disagg_decode_enable_radix_cache",),
    "decode.dp": ("context_length",),
    "decode.ep_only": ("context_length",),
    "decode.no_dp": ("context_length",),
}
# InferenceX's own file gives decode these unused keys, so they are only noted, by these names.
_CUSTOMARY_UNUSED_KEYS = {
    "chunked_prefill_size": "decode's chunked_prefill_size",
    "max_running_requests": "decode's max_running_requests under dp",
}

_Count = Annotated[int, whole_number(1, 1 << 40)]
_SPLIT_ON_SPACES = BeforeValidator(lambda value: value.split() if isinstance(value, str) else value)


class _LayoutSection(SourceSchema):
    max_running_requests: _Count | None = None
    chunked_prefill_size: Text | None = None
    cuda_graph_bs: Annotated[list[_Count], _SPLIT_ON_SPACES] | None = None
    cuda_graph_bs_range: Text | None = None
    context_length: _Count | None = None
    max_total_tokens: _Count | None = None
    enable_two_batch_overlap: bool = False


class _RoleSection(SourceSchema):
    mem_fraction_static: Text | None = None
    disable_radix_cache: bool = True
    disable_cuda_graph: bool = False
    prefill_round_robin_balance: bool = True
    disagg_decode_enable_radix_cache: bool = False
    dp: _LayoutSection = Field(default_factory=_LayoutSection)
    no_dp: _LayoutSection = Field(default_factory=_LayoutSection)
    ep_only: _LayoutSection = Field(default_factory=_LayoutSection)


class _Model(SourceSchema):
    base_flags: str = ""
    ep_flags: str = ""
    mtp_flags: str = ""
    dp_flags: str = ""
    prefill: _RoleSection = Field(default_factory=_RoleSection)
    decode: _RoleSection = Field(default_factory=_RoleSection)


class ModelEntry:
    """One model's engine settings in InferenceX's models.yaml, chosen as its scripts would."""

    def __init__(
        self,
        models: YamlNode,
        model_name: str,
        commit: str,
        description: Description,
        *,
        is_agentic: bool,
    ) -> None:
        assert isinstance(models.value, dict)
        self._model_name = model_name
        self._commit = commit
        self._description = description
        self._report = description.report
        # The newer scripts prefer an entry that is made for the kind of benchmark.
        specific = f"{model_name}-{'AgentX' if is_agentic else 'DI'}"
        self.name = specific if specific in models.value and commit == NEWER_COMMIT else model_name
        if self.name not in models.value:
            remedy = suggest(model_name, models.value)
            message = f'has no model "{model_name}"'
            raise InputError.of("bad-value", message, remedy, Origin(models.file))
        self._node = models.value[self.name]
        parse_source(_Model, self._node, self._report, refuse_unknown=True)
        self._model = parse_source(_Model, self._without_unused_keys(), self._report)
        self._flags = {kind: self._read_flags(kind) for kind in ("base", "ep", "mtp", "dp")}

    @property
    def transfer_backend(self) -> str:
        return str(self._flags["base"].get("disaggregation-transfer-backend", "mooncake"))

    @property
    def has_dp_attention(self) -> bool:
        """Whether InferenceX gives this model --enable-dp-attention in a DP layout."""
        return f"--{_DP_ATTENTION}" in f"{self._model.base_flags} {self._model.dp_flags}".split()

    def add_recipe(self) -> str:
        """Add a file of this model's InferenceX settings to the import, and return its path.

        The imported topologies extend that file. The files that it extends in turn are added too.
        """
        parents = add_script_recipes(self._description, self._commit, self._model_name)
        cases = [*self._flag_cases(), *self._prefill_cases(), *self._decode_cases()]
        requests = "round_up(concurrency, gpus)"
        cases.append(Case({"layout": "DEP"}, limits={"max_running_requests": requests}))
        # The fake algorithm picks experts at random, which spoils the model's answers.
        if any(flags.get("ep-dispatch-algorithm") == "fake" for flags in self._flags.values()):
            cases.append(Case({"mode": ["serving", "accuracy"]}, {"ep-dispatch-algorithm": None}))
        # Suites from both commits may share a folder.
        suffix = f"-{NEWER_COMMIT}" if self._commit == NEWER_COMMIT else ""
        path = f"recipes/{slug(self.name)}{suffix}.yaml"
        self._description.recipes[path] = RecipeFile(
            f"{self.name}, from InferenceX's models file, by `orch import inferencex`.",
            Launch(extends=parents, flags=self._flags["base"], cases=cases),
        )
        return path

    def _without_unused_keys(self) -> YamlNode:
        """Return the model's YAML without the keys that InferenceX ignores, and report those."""
        node = self._node
        for section, used in _USED_KEYS.items():
            if self._commit == NEWER_COMMIT:
                used += _KEYS_ADDED_BY_NEWER_COMMIT.get(section, ())
            path = section.split(".")
            stated = node.child(*path)
            if not (stated and isinstance(stated.value, dict)):
                continue
            for key in stated.value:
                if key not in used:
                    node = node.without(*path, key)
                    self._report_unused_key(section, key)
        return node

    def _report_unused_key(self, section: str, key: str) -> None:
        if what := _CUSTOMARY_UNUSED_KEYS.get(key):
            why = "InferenceX's scripts never pass this key to SGLang."
            self._report.not_needed(what, why, self._node.origin("decode"))
        else:
            why = (
                f"InferenceX's scripts at commit {self._commit} do not read this key in that "
                "section."
            )
            origin = line_of(self._node, *section.split("."), key)
            self._report.left_out(f"{section}.{key}", why, origin)

    def _read_flags(self, kind: str) -> Settings:
        """Return the model's `KIND_flags`, such as `dp_flags`, from InferenceX's models.yaml.

        --enable-dp-attention is left out, as are the flags that InferenceX's scripts set
        themselves.
        """
        origin = self._node.origin(f"{kind}_flags")
        flags = read_flags(getattr(self._model, f"{kind}_flags"), origin)
        flags.pop(_DP_ATTENTION, None)
        for name in _FLAGS_THAT_SCRIPTS_SET:
            if flags.pop(name, None):
                message = f"has --{name}, which InferenceX's scripts also set"
                self._report.source_fault(message, "The scripts' value is used.", origin)
        return flags

    def _flag_cases(self) -> list[Case]:
        """Return the model's InferenceX flags that depend on role, layout or speculation."""
        prefill, decode = self._model.prefill, self._model.decode
        prefill_flags = {
            "mem-fraction-static": prefill.mem_fraction_static or 0.8,
            "disable-radix-cache": prefill.disable_radix_cache,
            "disable-cuda-graph": prefill.disable_cuda_graph,
        }
        decode_flags = {
            "mem-fraction-static": decode.mem_fraction_static or 0.85,
            "disaggregation-decode-enable-radix-cache": decode.disagg_decode_enable_radix_cache,
        }
        balancing = {"prefill-round-robin-balance": decode.prefill_round_robin_balance}
        speculating: dict[str, Any] = {"mtp": True}
        if self._commit != NEWER_COMMIT:
            speculating = {"role": "decode"} | speculating
        dp_flags, mtp_flags = self._flags["dp"], self._flags["mtp"]
        # The scripts put dp_flags after mtp_flags, so a flag that is in both has DP's value.
        in_both = {name: dp_flags[name] for name in mtp_flags if name in dp_flags}
        return [
            Case({"role": "prefill"}, _only_set(prefill_flags)),
            Case({"role": "decode"}, _only_set(decode_flags)),
            Case({"role": "decode", "engine_version": "<1.0"}, _only_set(balancing)),
            Case({"layout": _EP_LAYOUTS}, self._flags["ep"]),
            Case({"layout": _DP_LAYOUTS}, dp_flags),
            Case(speculating, mtp_flags),
            Case(speculating | {"layout": _DP_LAYOUTS}, in_both),
        ]

    def _prefill_cases(self) -> list[Case]:
        """Return a prefill worker's limits, such as its batch sizes, without and with DP attention.

        Where models.yaml gives no value, the default of InferenceX's scripts is used.
        """
        plain_sizes = self._graph_sizes("prefill", "no_dp", 128)
        dp_sizes = self._model.prefill.dp.cuda_graph_bs or [1, 2, 3]
        return [
            self._prefill_case("no_dp", ["TP", "TEP"], 128, plain_sizes),
            self._prefill_case("dp", _DP_LAYOUTS, 24, dp_sizes),
        ]

    def _prefill_case(
        self, name: str, layouts: list[str], default_requests: int, graph_sizes: list[int]
    ) -> Case:
        section: _LayoutSection = getattr(self._model.prefill, name)
        origin = self._node.origin("prefill", name, "chunked_prefill_size")
        chunk = read_formula(section.chunked_prefill_size or "262144", self._model_name, origin)
        limits = {
            "max_running_requests": section.max_running_requests or default_requests,
            "chunked_prefill_size": chunk,
            "context_length": section.context_length,
            "max_total_tokens": section.max_total_tokens,
        }
        flags = {"enable-two-batch-overlap": section.enable_two_batch_overlap}
        when = {"role": "prefill", "layout": layouts}
        case = Case(when, _only_set(flags), limits=_only_set(limits))
        if not self._model.prefill.disable_cuda_graph:
            _set_graph_sizes(case, graph_sizes)
        return case

    def _decode_cases(self) -> list[Case]:
        """Return a decode worker's limits, such as its batch sizes, for TP, TEP and DP attention.

        Where models.yaml gives no value, the default of InferenceX's scripts is used.
        """
        return [
            self._decode_case("no_dp", "TP", 128),
            self._decode_case("ep_only", "TEP", 256),
            self._decode_case("dp", _DP_LAYOUTS, 160),
        ]

    def _decode_case(self, name: str, layouts: str | list[str], default_batch: int) -> Case:
        section: _LayoutSection = getattr(self._model.decode, name)
        graph_sizes = self._graph_sizes("decode", name, default_batch)
        default_requests = f"{graph_sizes[-1]} * gpus" if name == "dp" else default_batch
        default_context = "prefill.context_length" if self._commit == NEWER_COMMIT else None
        limits = {
            "max_running_requests": section.max_running_requests or default_requests,
            "context_length": section.context_length or default_context,
        }
        case = Case({"role": "decode", "layout": layouts}, limits=_only_set(limits))
        _set_graph_sizes(case, graph_sizes)
        return case

    def _graph_sizes(self, role: str, name: str, default_last: int) -> list[int]:
        """Return the CUDA graph batch sizes in InferenceX's models.yaml, or 1 to `default_last`.

        They are the model's `cuda_graph_bs_range` under `role` and `name`, such as decode.dp.
        """
        section: _LayoutSection = getattr(getattr(self._model, role), name)
        text = section.cuda_graph_bs_range or ""
        origin = self._node.origin(role, name)
        first, last = 1, default_last
        if match := re.fullmatch(r"\s*(\d{1,6})\s*-\s*(\d{1,6})\s*", text):
            first, last = int(match[1]), int(match[2])
        elif text:
            fix = f"The default range, 1-{last}, is used."
            self._report.source_fault(f'"{text}" is not a range', fix, origin)
        if first > last:
            raise InputError.of(
                "bad-value", f'"{text}" is empty', "Put the smaller number first.", origin
            )
        return list(range(first, last + 1))


def _only_set(settings: Settings) -> Settings:
    """Return the settings without those that are None, and without switches that are off."""
    return {
        name: value for name, value in settings.items() if value is not None and value is not False
    }


def _set_graph_sizes(case: Case, sizes: list[int]) -> None:
    """Give a case its CUDA graph batch sizes, as one limit if they are all sizes from 1 up."""
    if sizes == list(range(1, len(sizes) + 1)):
        case.limits["max_graph_batch"] = len(sizes)
    else:
        case.flags["cuda-graph-bs"] = sizes
