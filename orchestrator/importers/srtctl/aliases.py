"""Finds the model and the images behind a recipe's names, and the versions that they state."""

import posixpath
import re
from typing import NamedTuple

from orchestrator.importers.engine_flags import RELEASE, version_in
from orchestrator.importers.srtctl.launch import Launch
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.schema.values import UNKNOWN_VERSION

_FRAMEWORKS = {"trtllm": "tensorrt_llm"}


class Named(NamedTuple):
    text: str
    is_alias: bool = False  # Nothing says what it stands for.


def model_of(launch: Launch) -> Named:
    recipe = launch.recipe
    path = launch.site.model_paths.get(recipe.model.path, recipe.model.path)
    if path.startswith(("hf:", "/")):
        return Named(path.removeprefix("hf:"))
    if path.startswith((".", "~", "$")):
        # It depends on where srtctl is run, so it is looked for in the cluster's model_dir.
        path = re.sub(r"[~${}]", "", posixpath.basename(path.rstrip("/"))).lstrip(".") or "model"
    # An alias that is spelt like a name on the hub is taken for that name.
    name = recipe.identity.model.repo or path
    return Named(name, is_alias="/" not in name)


def image_of(launch: Launch, written: str | None = None) -> Named:
    """Without `written`, it is the recipe's main image."""
    stated = None if written else launch.recipe.identity.container.image
    name = written or launch.recipe.model.container or launch.site.default_container
    if not name:
        remedy = 'Add "container".'
        raise InputError.of("missing-key", "names no image", remedy, launch.at("model"))
    name = launch.site.containers.get(name, name)
    if stated and _is_alias(name):
        name = stated
    # Pyxis parts a registry from its repository with #, which other runtimes do not take.
    return Named(name.removeprefix("docker://").replace("#", "/", 1), _is_alias(name))


def _is_alias(image: str) -> bool:
    return not re.search("[/:]", image)


def engine_version(launch: Launch, image: str) -> str:
    engine = launch.engine.type
    stated = launch.recipe.identity.frameworks.get(_FRAMEWORKS.get(engine, engine), "")
    # A site's alias is often the image's own name, and then says more than the file behind it.
    tagged = version_in(f"{image} {launch.recipe.model.container}", engine)
    return tagged or (stated if re.fullmatch(RELEASE, stated) else UNKNOWN_VERSION)


def dynamo_in_image(launch: Launch, image: str) -> str:
    names = f"{image} {launch.recipe.model.container}"
    stated = launch.recipe.identity.frameworks.get("dynamo", "")
    tagged = re.search(rf"ai-dynamo/[\w-]+-runtime:({RELEASE})", names)
    found = re.fullmatch(rf"({RELEASE}(\.dev\d+)?)", stated) or tagged
    return found[1] if found else UNKNOWN_VERSION
