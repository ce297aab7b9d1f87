"""What InferenceX's scripts for AMD do with its two files, at the two commits that are known.

The scripts set variables, MoRI limits and router flags that are in neither the master config nor
models.yaml. Those are kept as recipes in `recipes/`, which an import copies beside its suite. The
scripts also evaluate models.yaml's flags and formulas. Here these are only parsed.
"""

import ast
import re
from pathlib import Path

from orchestrator.importers.description import Description, Settings
from orchestrator.importers.engine_flags import Word, parse_flags, split_words
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.schema.values import parse_count
from orchestrator.spec.yaml.node import YamlNode

OLDER_COMMIT = "820adf23"
NEWER_COMMIT = "843c6254"
DEEPSEEK_V4 = "DeepSeek-V4-Pro"

# The scripts' env.sh knows these models by their exact names, and sets more variables for them.
_MODEL_RECIPES = {DEEPSEEK_V4: "dsv4", "GLM-5-FP8": "glm5"}

_MAX_FORMULA_LENGTH = 500
# This maps each variable that a formula may use to its value in a topology's expression.
_FORMULA_NAMES = {
    "MORI_MAX_DISPATCH_TOKENS_PREFILL": "dispatch_tokens",
    # Formulas are evaluated before the scripts derive this one, so it still has its default.
    "MORI_MAX_DISPATCH_TOKENS_DECODE": "512",
    "PREFILL_TP_SIZE": "gpus",
    "DECODE_TP_SIZE": "decode.gpus",
    "DECODE_MTP_SIZE": "decode.mtp",
    "xP": "workers",
    "yD": "decode.workers",
}
# For DeepSeek-V4 these two are fixed, and differ from the dispatch tokens that its workers get.
_V4_FORMULA_NAMES = {
    "MORI_MAX_DISPATCH_TOKENS_PREFILL": "8192",
    "MORI_MAX_DISPATCH_TOKENS_DECODE": "64",
}
_ARITHMETIC_NODES = (
    ast.Expression, ast.BinOp, ast.Name, ast.Load,
    ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod,
)  # fmt: skip


def detect_commit(key: YamlNode, models: YamlNode) -> str:
    """Return which of two known InferenceX commits a benchmark's config and models.yaml are from.

    Neither file names its commit, but only the newer files have `ep_flags` or `kv-p2p-transfer`.
    """
    assert isinstance(models.value, dict)
    has_ep_flags = any(model.has("ep_flags") for model in models.value.values())
    return NEWER_COMMIT if has_ep_flags or key.has("kv-p2p-transfer") else OLDER_COMMIT


def add_script_recipes(description: Description, commit: str, model: str) -> list[str]:
    """Add files with the settings of InferenceX's launch scripts to the import's output.

    The files ship with orch, and are chosen by InferenceX's `commit` and the model. Return their
    names.
    """
    if commit == OLDER_COMMIT:
        return [_copy_recipe(description, "inferencex-scripts.yaml")]
    if "GLM" in model:
        remedy = (
            "InferenceX's scripts upgrade transformers if the image's version lacks GLM-5. "
            "Use an image whose transformers supports GLM-5."
        )
        description.report.left_out("the upgrade of transformers", remedy)
    names = [add_newer_recipe(description, "scripts")]
    if model in _MODEL_RECIPES:
        names.append(add_newer_recipe(description, _MODEL_RECIPES[model]))
    return names


def add_newer_recipe(description: Description, topic: str) -> str:
    """Add orch's settings file on a topic, such as "hicache", to an import, and return its name.

    The file holds what InferenceX's scripts set at the newer of the two commits that orch knows.
    """
    return _copy_recipe(description, f"inferencex-{NEWER_COMMIT}-{topic}.yaml")


def _copy_recipe(description: Description, name: str) -> str:
    source = Path(__file__).parent / "recipes" / name
    description.recipes[f"recipes/{name}"] = source.read_text(encoding="utf-8")
    return name


def read_flags(text: str, origin: Origin) -> Settings:
    """Parse a string of flags in InferenceX's models.yaml, such as dp_flags, as its scripts do."""
    if expansion := re.search(r"[$`]\S*", text):
        message = f"has {expansion[0]}, which only a shell could expand"
        raise InputError.of("bad-value", message, "Write the value itself.", origin)
    # The scripts put the text in double quotes first, which takes off one level of escapes.
    words = split_words(re.sub(r'\\(["\\])', r"\1", text), origin)
    for word in words:
        if re.match("-[A-Za-z]", word):
            raise InputError.of(
                "bad-value", f"{word} is a short flag", "Write the flag's long name.", origin
            )
    flags = parse_flags((Word(word, origin) for word in words), keep_spelling=True)
    if flags.loose:
        message = f'"{flags.loose[0].text}" follows no flag'
        raise InputError.of("bad-value", message, "Remove it.", origin)
    return flags.as_settings()


def read_formula(text: str, model: str, origin: Origin) -> int | str:
    """Return a formula of models.yaml as a number, or as an expression for a topology's `limits`.

    The scripts pass the formula to Python's eval. Here anything but arithmetic is refused.
    """
    number = parse_count(text)
    if number is not None:
        return number
    tree = _parse_arithmetic(text)
    if tree is None:
        remedy = "Only numbers, names and + - * / // % can be imported."
        raise InputError.of("bad-value", f'"{text[:60]}" is not arithmetic', remedy, origin)
    names = _FORMULA_NAMES | (_V4_FORMULA_NAMES if model == DEEPSEEK_V4 else {})
    may_be_fractional = False
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) if name in names:
                node.id = names[name]
            case ast.Name(id=name):
                message = f"{name} is not a name that orch knows"
                raise InputError.of("bad-value", message, suggest(name, names), origin)
            case ast.Div() | ast.Constant(value=float()):
                may_be_fractional = True
    return f"floor({ast.unparse(tree)})" if may_be_fractional else ast.unparse(tree)


def _parse_arithmetic(text: str) -> ast.Expression | None:
    """Return the syntax tree of a formula, or None if it is more than arithmetic on names."""
    if len(text) > _MAX_FORMULA_LENGTH:
        return None
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    for node in ast.walk(tree):
        is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
        if not (is_number or isinstance(node, _ARITHMETIC_NODES)):
            return None
    return tree
