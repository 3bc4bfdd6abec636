"""Reserves a replica's devices: a GPU for each rank or, without GPUs, one of Ray's CPUs."""

import logging

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...configs.engine import EngineConfig
from ...configs.errors import ConfigError
from .crew import Spot
from .joining import node_label

logger = logging.getLogger(__name__)

_QUICK_SECONDS = 5


class Placement:
    def __init__(self, config: EngineConfig) -> None:
        self._settings, topology = config.settings, config.topology
        self._kind = kind = "GPU" if config.device == "cuda" else "CPU"
        self._groups: list[PlacementGroup] = []
        self.spots: list[Spot] = []  # by rank

        per_node = topology.tp_size // topology.num_nodes
        bundles: list[dict[str, float]] = [{kind: per_node} for _ in range(topology.num_nodes)]
        if self._settings.dist_init_addr and topology.num_nodes == self._settings.nnodes:
            bundles = [own | {node_label(n): 0.001} for n, own in enumerate(bundles)]
        try:
            self._reserve(bundles, "STRICT_SPREAD", "the target")
            if topology.has_dedicated_draft:
                bundles = [{kind: topology.draft_tp_size} for _ in range(topology.num_groups)]
                self._reserve(bundles, "SPREAD", "the dedicated draft")
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        for group in self._groups:
            remove_placement_group(group)

    def _reserve(self, bundles: list[dict[str, float]], strategy: str, who: str) -> None:
        """A bundle is ranks that must share a node."""
        kind, size = self._kind, int(bundles[0][self._kind])
        group = placement_group(bundles, strategy)
        self._groups.append(group)
        if not group.wait(min(_QUICK_SECONDS, self._settings.dist_timeout)):
            places = "on each of" if strategy == "STRICT_SPREAD" else "in each of"
            units = "node(s)" if strategy == "STRICT_SPREAD" else "group(s)"
            need = f"{who} needs {size} free {kind}(s) {places} {len(bundles)} {units}"
            # An autoscaler may add a node, or an old replica leave, but only on a user's cluster.
            seconds = self._settings.dist_timeout - _QUICK_SECONDS
            if is_worth_waiting := bool(self._settings.ray_address) and seconds > 0:
                logger.warning("Waiting, since %s, and %s", need, _supply(kind))
            if not (is_worth_waiting and group.wait(seconds)):
                raise ConfigError(f"{need}, but {_supply(kind)}")
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        for index, node_id in sorted(placement_group_table(group)["bundles_to_node_id"].items()):
            where = PlacementGroupSchedulingStrategy(group, index)
            self.spots += [
                Spot(addresses[node_id], int(kind == "CPU"), int(kind == "GPU"), where)
            ] * size


def _supply(kind: str) -> str:
    free, nodes = available_resources_per_node(), [node for node in ray.nodes() if node["Alive"]]
    counts = (
        f"{node['NodeManagerAddress']} with {free.get(node['NodeID'], {}).get(kind, 0):g} "
        f"of {node['Resources'].get(kind, 0):g} free"
        for node in nodes
    )
    return f"the cluster has {len(nodes)} node(s): {', '.join(sorted(counts))}"
