"""Turns one variant of a recipe into a topology."""

from dataclasses import replace
from typing import NamedTuple

from orchestrator.adapters.engines import ENGINES, engine_for
from orchestrator.importers.source import Imported
from orchestrator.importers.srtctl.aliases import engine_version, image_of, model_of
from orchestrator.importers.srtctl.benchmark import measuring_of
from orchestrator.importers.srtctl.engines import WORKERS
from orchestrator.importers.srtctl.job import job_of, report_paths, setup_of
from orchestrator.importers.srtctl.launch import Launch
from orchestrator.importers.srtctl.recipe import Recipe
from orchestrator.importers.srtctl.schemas import in_one_shape
from orchestrator.importers.srtctl.serving import frontend_of, router_of, services_of
from orchestrator.importers.srtctl.site import Site, SiteFile
from orchestrator.importers.values import Document, present
from orchestrator.spec.diagnostics import Diagnostic, InputError
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.gpus import gpu_arch_of
from orchestrator.spec.yaml.node import YamlNode

_GROUPS = {"prefill": "prefill", "decode": "decode", "agg": "server"}
# A 1.x recipe has other names for these keys.
_RESPELT = ("roles", "engine", "services", "dynamo.source")


class Converted(NamedTuple):
    document: Document  # Each group has all its settings, and nothing is shared yet.
    cluster: Cluster  # what the recipe assumes of its nodes

    @property
    def nodes_in_words(self) -> str:
        words = (self.cluster.gpus_per_node, self.document["labels"].get("hardware"), "GPUs")
        return f"It is meant for nodes of {' '.join(str(word) for word in words if word)}."


def read_launch(node: YamlNode, site: Site, made: Imported) -> Launch:
    shaped = in_one_shape(node)
    # The mocker's knobs are its flags, so none of them is unknown.
    engine = shaped.plain().get("engine")
    is_mocker = isinstance(engine, dict) and engine.get("type") == "mocker"
    try:
        recipe = made.read(Recipe, shaped, open_maps=[("engine",)] * is_mocker)
    except InputError as error:
        if node.has("roles"):
            raise
        raise InputError(*map(_by_line, error.diagnostics)) from None
    return Launch(recipe, shaped, site, made)


def _by_line(found: Diagnostic) -> Diagnostic:
    if found.origin and found.origin.key.startswith(_RESPELT):
        return replace(found, origin=replace(found.origin, key=""))
    return found


def convert(launch: Launch, *, with_benchmark: bool = True) -> Converted:
    recipe, name = launch.recipe, launch.engine.type
    model, image = model_of(launch), image_of(launch)
    names = {"model": model, "image": image}
    if aliases := [f'the {key} "{named.text}"' for key, named in names.items() if named.is_alias]:
        launch.made.left_out(
            f"the site's path for {' and '.join(aliases)}",
            "Add it to the site's file, or name it in full in the result."
            if isinstance(launch.site, SiteFile)
            else "Give --site srtslurm.yaml, or name it in full in the result.",
            launch.at("model"),
        )
    if (ours := launch.site.gpus_per_node) not in (None, launch.gpus_per_node):
        message = f"it is for nodes of {launch.gpus_per_node} GPUs, and the site's have {ours}"
        remedy = "Its workers keep their GPU counts, so they will span other numbers of nodes."
        origin = launch.at("resources", "gpus_per_node")
        launch.made.diagnostics.append(
            Diagnostic("warning", "other-nodes", message, remedy, origin)
        )
    version = engine_version(launch, image.text)
    groups = [WORKERS[name](launch, role, engine_for(name, version)) for role in launch.roles]
    frontend = frontend_of(launch, image.text)
    document = present(
        name=recipe.name and recipe.name[:100],
        engine=name,
        # A mocker is a part of Dynamo, and has its version.
        engine_version=None if ENGINES[name].is_mock else version,
        model=model.text,
        image=image.text,
        setup=setup_of(launch),
        labels=present(hardware=launch.gpu_type, precision=recipe.model.precision),
        frontend=frontend,
        router=router_of(launch),
        services=services_of(launch, frontend),
    )
    for workers in groups:
        group = document[_GROUPS[workers.name]] = workers.group()
        if not any(each.mtp for each in groups):
            del group["mtp"]
        if own := workers.role.container:
            group["image"] = image_of(launch, own).text
    _serve_under_one_name([document[_GROUPS[workers.name]] for workers in groups], model.text)
    document |= job_of(launch, groups)
    report_paths(launch, document)
    document |= measuring_of(launch) if with_benchmark else {}
    arch = gpu_arch_of(launch.gpu_type or "")
    cluster = Cluster(
        gpus_per_node=launch.gpus_per_node,
        gpu_arch=arch if arch != (launch.gpu_type or "").lower() else None,
    )
    return Converted(document, cluster)


def _serve_under_one_name(groups: list[Document], model: str) -> None:
    """srtctl gives every role the first name that one of them has."""
    key = "served-model-name"
    names = [group.get("flags", {}).pop(key, None) for group in groups]
    if (name := next(filter(None, names), model)) != model:
        for group in groups:
            group["flags"] = {key: name} | group.get("flags", {})
