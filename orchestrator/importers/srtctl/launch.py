"""One variant of a recipe, with what srtctl would work out from it."""

from dataclasses import dataclass
from functools import cached_property

from orchestrator.importers.source import Imported, inexpressible, line
from orchestrator.importers.srtctl.recipe import Engine, Recipe, Role, RoleName
from orchestrator.importers.srtctl.site import Site
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.yaml.node import YamlNode

_DEFAULT_GPUS_PER_NODE = 4


@dataclass(frozen=True)
class Launch:
    recipe: Recipe
    node: YamlNode
    site: Site
    made: Imported

    def at(self, *path: str) -> Origin:
        return line(self.node, *path)

    @cached_property
    def roles(self) -> dict[RoleName, Role]:
        """Those that have workers."""
        order: tuple[RoleName, ...] = ("prefill", "decode", "agg")
        given = self.recipe.roles
        roles = {name: given[name] for name in order if name in given and given[name].workers}
        if list(roles) not in (["prefill", "decode"], ["agg"]):
            message = f"the recipe has workers for {' and '.join(roles) or 'no role'}"
            remedy = "Give the workers of both prefill and decode, or of agg alone."
            raise InputError.of("bad-groups", message, remedy, self.at("resources"))
        return roles

    @cached_property
    def engine(self) -> Engine:
        first, *others = (r.engine or self.recipe.engine or Engine() for r in self.roles.values())
        if any(other != first for other in others):
            remedy = "A topology has one engine. Give both roles the same."
            raise inexpressible("an engine for each role", remedy, self.at("roles"))
        return first

    @property
    def uses_dynamo(self) -> bool:
        return self.recipe.frontend.type == "dynamo"

    @property
    def gpu_type(self) -> str | None:
        return self.recipe.resources.gpu_type or self.site.default_gpu_type

    @property
    def gpus_per_node(self) -> int:
        own = self.recipe.resources.gpus_per_node
        return own or self.site.gpus_per_node or _DEFAULT_GPUS_PER_NODE

    def gpus_given(self, name: RoleName) -> int:
        """The engine's parallel sizes play no part in what a worker is given."""
        role = self.roles[name]
        if role.gpus:
            return role.gpus
        if role.nodes:
            return role.nodes * self.gpus_per_node // role.workers
        shares = name == "decode" and role.nodes == 0
        return self.gpus_given("prefill") if shares else self.gpus_per_node

    @property
    def is_colocated(self) -> bool:
        """vLLM's switches put decode on prefill's last node, even if it has nodes of its own."""
        engine = self.engine
        may_span = engine.allow_prefill_decode_colocation_across_nodes
        fits = may_span or self._gpus <= self.gpus_per_node
        return engine.allow_prefill_decode_colocation and fits and "decode" in self.roles

    @property
    def nodes(self) -> int:
        """The job's nodes for workers."""
        if self.is_colocated:
            return -(-self._gpus // self.gpus_per_node)
        return sum(role.nodes or 0 for role in self.roles.values()) or 1

    @property
    def _gpus(self) -> int:
        return sum(role.workers * self.gpus_given(name) for name, role in self.roles.items())
