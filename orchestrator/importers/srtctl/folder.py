"""Imports a recipe, or every recipe below a folder."""

import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from orchestrator.importers.factoring import suite_text, topology_text, unused_name
from orchestrator.importers.pool import in_processes
from orchestrator.importers.source import Imported, line, read_source
from orchestrator.importers.srtctl.site import Site, SiteFile
from orchestrator.importers.srtctl.topology import Converted, convert, read_launch
from orchestrator.importers.srtctl.variants import base_of, read_recipe, variants_of
from orchestrator.importers.values import Document
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.writer import write_yaml

MAX_RECIPES = 10_000
CLUSTER_FILE = "cluster.yaml"
_SIGNS = ("base", "model", "resources", "backend", "roles")  # A recipe has at least one of these.


def import_srtctl(path: Path, out: Path, site_file: Path | None = None) -> Imported:
    """`out` is not searched, so it may lie inside the folder."""
    made = Imported()
    site = made.read(SiteFile, read_source(site_file)) if site_file else Site()
    folder = path if (is_folder := path.is_dir()) else path.parent
    if folder.resolve() == out.resolve():
        message = f"{out} holds the recipes, which the topologies would replace"
        raise InputError.of("bad-out", message, "Name another folder.", Origin("--out"))
    files = _recipes_below(path, out, site_file) if is_folder else [path]
    for one in in_processes(functools.partial(_imported, folder, site, is_folder), files):
        made.files |= one.files
        made.assumed |= one.assumed
        made.diagnostics += one.diagnostics
    if site_file and isinstance(site, SiteFile) and made.files:
        if CLUSTER_FILE in made.files:
            message = f"a recipe is named {CLUSTER_FILE}, as the site's cluster file will be"
            raise InputError.of("bad-out", message, "Rename the recipe.", Origin("--site"))
        comment = f"From {site_file.name}, by `orch import srtctl`."
        cluster = site.cluster_file(list(made.assumed.values()))
        made.files[CLUSTER_FILE] = write_yaml(cluster, comment=comment)
    return made


def _recipes_below(folder: Path, out: Path, site_file: Path | None) -> list[Path]:
    if (
        len(found := list(itertools.islice(_yaml_files(folder, out.resolve()), MAX_RECIPES + 1)))
        > MAX_RECIPES
    ):
        message = f"has more YAML files than the limit of {MAX_RECIPES}"
        remedy = "Name a folder below it."
        raise InputError.of("input-too-large", message, remedy, Origin(str(folder)))
    sites = {"srtslurm.yaml", site_file and site_file.name}
    if not (recipes := sorted(f for f in found if f.name not in sites and f.is_file())):
        remedy = "Name a recipe, or a folder that has some."
        raise InputError.of("no-recipes", "has no .yaml file", remedy, Origin(str(folder)))
    return recipes


def _yaml_files(folder: Path, skipped: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        message, origin = f"cannot be read: {error.strerror}", Origin(str(error.filename))
        raise InputError.of("unreadable-file", message, "Check its permissions.", origin)

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [n for n in folders if n[0] != "." and Path(parent, n).resolve() != skipped]
        yield from (Path(parent, n) for n in names if re.fullmatch(r"[^.].*\.ya?ml", n))


def _imported(folder: Path, site: Site, is_found: bool, file: Path) -> Imported:
    made = Imported()
    try:
        _add(file, file.relative_to(folder).as_posix(), site, made, is_found=is_found)
    except InputError as error:
        made.diagnostics += error.diagnostics
    return made


def _add(file: Path, name: str, site: Site, made: Imported, *, is_found: bool) -> None:
    root = read_recipe(file, made)
    if not any(map(root.has, _SIGNS)):
        if not is_found:
            remedy = "A recipe has model and resources. A site's file goes after --site."
            raise InputError.of("not-a-recipe", "is no srtctl recipe", remedy, line(root))
        made.left_out("this file", "It is no srtctl recipe.", Origin(str(file)))
        return
    variants: dict[str, Converted] = {}
    for variant in variants_of(root, made):
        try:
            launch = read_launch(variant.node, site, made)
            variants[unused_name(variant.name, variants)] = convert(launch)
        except InputError as error:
            made.diagnostics += error.diagnostics
    if not variants:
        return
    first = next(iter(variants.values()))
    comment = f"From {name}, by `orch import srtctl`.\n{first.nodes_in_words}"
    if "" in variants:
        made.files[name] = topology_text(first.document, comment)
    else:
        title = _title(root) or file.stem
        documents = {key: _described(each.document, title) for key, each in variants.items()}
        made.files[name] = suite_text(title[:100], documents, comment)
    made.assumed[name] = first.cluster


def _title(root: YamlNode) -> str:
    name = (base_of(root).node if root.has("base") else root).plain().get("name")
    return name if isinstance(name, str) and "{" not in name else ""


def _described(document: Document, title: str) -> Document:
    """A variant goes by the name that selects it in srtctl, and its job's name describes it."""
    own = document.get("name", title)
    return document | ({"description": own} if own != title else {})
