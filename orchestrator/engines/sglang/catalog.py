"""The catalogs of SGLang and its router. `scripts/catalogs/update` generates them."""

from pathlib import Path

from orchestrator.engines.catalog import Catalog, catalog_versions, nearest_catalog

_FOLDER = Path(__file__).with_name("catalogs")


def known_versions() -> list[str]:
    return catalog_versions(_FOLDER, "sglang")


def server_catalog(version: str) -> Catalog:
    return nearest_catalog(_FOLDER, "sglang", version)


def router_catalog() -> Catalog:
    return nearest_catalog(_FOLDER, "router", catalog_versions(_FOLDER, "router")[-1])
