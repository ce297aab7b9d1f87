"""What InferenceX's scripts add to its two files, at the two commits that are known."""

from pathlib import Path
from typing import Any

from orchestrator.importers.source import Imported
from orchestrator.spec.assets import TOPOLOGIES
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.reader import read_file
from orchestrator.spec.yaml.writer import write_yaml

OLDER, NEWER = "820adf23", "843c6254"
DEEPSEEK_V4 = "DeepSeek-V4-Pro"

_RECIPES = Path(__file__).with_name("recipes")
# env.sh knows these models by their exact names.
_OWN_RECIPES = {DEEPSEEK_V4: "dsv4", "GLM-5-FP8": "glm5"}
_SCRIPT_LIMITS = ("dispatch_tokens", "moe_max_input_tokens", "kernel_switch_threshold")


def commit_of(entry: YamlNode, models: YamlNode) -> str:
    """Neither file names its commit, but only later ones have these keys."""
    assert isinstance(models.value, dict)
    has_ep_flags = any(model.has("ep_flags") for model in models.value.values())
    return NEWER if has_ep_flags or entry.has("kv-p2p-transfer") else OLDER


def add_scripts(commit: str, model: str, made: Imported) -> list[str]:
    """Adds the recipes of what the scripts set for this model, and returns their names."""
    if commit == OLDER:
        made.files["recipes/inferencex-scripts.yaml"] = _older_recipe()
        return ["inferencex-scripts.yaml"]
    if "GLM" in model:
        remedy = "Its scripts install one where the image's lacks GLM-5. Use an image that has it."
        made.left_out("the upgrade of transformers", remedy)
    return [add_recipe(part, made) for part in ("scripts", _OWN_RECIPES.get(model)) if part]


def add_recipe(part: str, made: Imported) -> str:
    name = f"inferencex-{NEWER}-{part}.yaml"
    made.files[f"recipes/{name}"] = (_RECIPES / f"{part}.yaml").read_text(encoding="utf-8")
    return name


def _older_recipe() -> str:
    """Takes from the shipped recipe the settings that the older scripts give every model."""
    shipped = read_file(TOPOLOGIES / "recipes" / "dsr1-fp4-mi355x-sglang.yaml", "").plain()

    def of_the_scripts(block: dict[str, Any]) -> dict[str, Any]:
        kept = {k: v for k, v in block.items() if k in ("when", "env") or k.endswith("_dtype")}
        limits = {k: v for k, v in block.get("limits", {}).items() if k in _SCRIPT_LIMITS}
        return kept | ({"limits": limits} if limits else {})

    cases = [case for case in map(of_the_scripts, shipped["cases"]) if len(case) > 1]
    return write_yaml(
        {"engine": "sglang", "flags": {"trust-remote-code": True}, "router": shipped["router"]},
        of_the_scripts(shipped),
        {"cases": cases},
        comment=f"What InferenceX's env.sh and server.sh set for every model, at commit {OLDER}.",
    )
