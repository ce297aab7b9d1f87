"""Says in which format a checkpoint stores each module, from its `quantization_config`."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.adapters.models.architecture import BadConfigError, UnknownModelError


class Format(NamedTuple):
    name: str
    bytes: float  # for one weight, with its share of the scales
    block: int = 1  # So many weights in a row share a scale, and a shard cannot part them.


FP8 = Format("FP8", 1)
BLOCK_FP8 = Format("FP8", 1, 128)
MXFP8 = Format("MXFP8", 1 + 1 / 32, 32)
MXFP4 = Format("MXFP4", 1 / 2 + 1 / 32, 32)
NVFP4 = Format("NVFP4", 1 / 2 + 1 / 16, 16)
_INT4 = Format("INT4", 1 / 2 + 2 / 128, 128)

_MODELOPT = {"FP8_PB": BLOCK_FP8, "NVFP4": NVFP4, "MXFP4": MXFP4, "MXFP8": MXFP8, "AWQ": _INT4}
_MODELOPT |= {"FP8": FP8, "W8A8_SQ": Format("INT8", 1)}
_BY_FLAG = {"nvfp4": NVFP4, "modelopt_fp4": NVFP4, "mxfp4": MXFP4, "mxfp8": MXFP8, "fp8": FP8}
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")


class Modules:
    """A list of modules, which each quantizer writes as names, globs or regular expressions."""

    def __init__(self, written: Iterable[str]) -> None:
        names = [name.removeprefix("language_model.") for name in written]
        self._plain = set(names)
        patterns = [name[3:] for name in names if name.startswith("re:")]
        globs = (name for name in names if "*" in name and not name.startswith("re:"))
        patterns += [fnmatch.translate(form) for glob in globs for form in (glob, f"{glob}.*")]
        self._pattern = re.compile("|".join(f"(?:{each})" for each in patterns) or "(?!)")

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        spans = itertools.combinations(range(len(parts) + 1), 2)
        is_named = not self._plain.isdisjoint(".".join(parts[start:end]) for start, end in spans)
        return is_named or bool(self._pattern.match(module))


_Rule = tuple[Modules, Format | None]
_EXPERTS, _ALL = Modules(["experts"]), Modules(["model"])


@dataclass(frozen=True)
class Quantization:
    rules: tuple[_Rule, ...] = ()  # The first that names a module decides.
    has_fp8_cache: bool = False

    def format_of(self, module: str) -> Format | None:
        """Returns None for a module that keeps the model's own dtype."""
        return next((found for modules, found in self.rules if module in modules), None)


def read_quantization(keys: Mapping[str, Any]) -> Quantization:
    if not (stated := keys.get("quantization_config")):
        return Quantization()
    try:
        stated = stated.get("quantization", stated)
        rules = list(_rules(stated, keys.get("expert_dtype")))
        scheme = stated.get("kv_cache_quant_algo") or stated.get("kv_cache_scheme")
        is_fp8 = scheme == "FP8" or (isinstance(scheme, dict) and int(scheme["num_bits"]) == 8)
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, re.error):
        raise BadConfigError("quantization_config", "is not as a quantizer writes it") from None
    return Quantization(tuple(rules), is_fp8)


def quantized_while_loading(method: str) -> Quantization:
    """Gives what an engine's --quantization makes of a checkpoint that states no format."""
    found = next((each for name, each in _BY_FLAG.items() if name in method.lower()), None)
    if not found:
        raise UnknownModelError(f"orch does not know the quantization {method:.60}")
    return Quantization(((_EXPERTS if found == MXFP4 else _ALL, found),))


def _rules(stated: Mapping[str, Any], expert_dtype: object) -> Iterator[_Rule]:
    by_format: dict[Format, list[str]] = {}
    for module, own in (stated.get("quantized_layers") or {}).items():
        by_format.setdefault(_modelopt_format(own["quant_algo"]), []).append(module)
    yield from ((Modules(modules), found) for found, modules in by_format.items())
    method = str(stated.get("quant_method", "")).lower()
    if by_format and method != "fp8":
        return
    if not by_format:  # If NVIDIA requantized an FP8 model, what it left out is still FP8.
        yield Modules(name for key in _EXCLUSIONS for name in stated.get(key) or ()), None
    if expert_dtype == "fp4" or method == "mxfp4":
        yield _EXPERTS, MXFP4
    if method == "w4afp8":
        yield from ((_EXPERTS, _INT4), (_ALL, BLOCK_FP8))
    elif method != "mxfp4":
        yield from _of_method(method, stated)


def _of_method(method: str, stated: Mapping[str, Any]) -> Iterator[_Rule]:
    if method in ("fp8", "fbgemm_fp8", "mxfp8"):
        yield _ALL, _float8((stated.get("weight_block_size") or [1])[-1])
    elif algorithm := stated.get("quant_algo"):
        yield _ALL, _modelopt_format(algorithm)
    elif method.startswith(("awq", "gptq")):
        yield _ALL, _integer(int(stated["bits"]), stated.get("group_size"), has_zeros=True)
    elif method == "compressed-tensors":
        groups = (stated.get("config_groups") or {}).values()
        for group in sorted(groups, key=lambda group: "Linear" in group["targets"]):
            modules = _ALL if "Linear" in group["targets"] else Modules(group["targets"])
            yield modules, _compressed_format(group["weights"])
    elif method == "quark":
        for pattern, own in (stated.get("layer_quant_config") or {}).items():
            yield Modules([pattern]), _quark_format(own["weight"])
        yield _ALL, _quark_format(stated["global_quant_config"]["weight"])
    else:
        raise UnknownModelError(f"orch does not know the quantization {method or 'it has':.60}")


def _modelopt_format(algorithm: str) -> Format:
    if found := next((each for name, each in _MODELOPT.items() if name in algorithm), None):
        return found
    raise UnknownModelError(f"orch does not know the quantization {algorithm:.60}")


def _compressed_format(weights: Mapping[str, Any]) -> Format:
    bits, group = int(weights["num_bits"]), weights.get("group_size")
    if weights.get("type") != "float":
        return _integer(bits, group, has_zeros=not weights.get("symmetric", True))
    return _float4(group) if bits == 4 else _float8((weights.get("block_structure") or [group])[-1])


def _quark_format(weight: Mapping[str, Any]) -> Format:
    dtype, group = weight["dtype"], weight.get("group_size")
    if dtype == "fp4":
        return _float4(group)
    if dtype.startswith("fp8"):
        return _float8((weight.get("block_size") or [group])[-1])
    if integer := re.fullmatch(r"u?int([48])", dtype):
        return _integer(int(integer[1]), group, has_zeros=dtype.startswith("u"))
    raise UnknownModelError(f"orch does not know the quantization {dtype:.60}")


def _float4(group: int | None) -> Format:
    return NVFP4 if int(group or 0) == NVFP4.block else MXFP4


def _float8(block: int | None) -> Format:
    block = max(int(block or 1), 1)
    return MXFP8 if block == MXFP8.block else FP8._replace(block=block)


def _integer(bits: int, group: int | None, *, has_zeros: bool) -> Format:
    """Each group has a 16-bit scale. A size of -1 means one group for a whole row."""
    if bits not in range(1, 17):
        raise ValueError(bits)
    group = max(int(group or 1), 1)
    scales = (2 + has_zeros * bits / 8) / group if group > 1 else 0
    return Format(f"INT{bits}", bits / 8 + scales, group)
