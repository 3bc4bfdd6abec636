"""Reserves a replica's devices in placement groups: for each rank a GPU, or one of Ray's CPUs."""

import logging
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider.cluster.serve.bootstrap.worker_node import node_rank_resource
from outrider.cluster.serve.ray_internals import available_resources_per_node
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError

logger = logging.getLogger(__name__)

_PREFERRED_NODES_SECONDS = 10  # one of them may be dead, which Ray takes a minute to notice


class RankPlacement(NamedTuple):
    """Where one rank's actor runs, and the resources that it takes."""

    address: str
    num_cpus: int
    num_gpus: int
    scheduling_strategy: Any


class _Node(NamedTuple):
    node_rank: int  # 0 unless it joined with --node-rank
    address: str
    id: str
    num_free: float
    num_devices: float


def place_replica(config: EngineConfig, replica: int, cleanup: ExitStack) -> list[RankPlacement]:
    """Reserves a device for each rank of the replica with that index, until `cleanup` closes.

    It waits up to --dist-timeout, since an autoscaler may add a node or an old replica leave.
    """
    topology, resource = config.topology, _device_resource(config)
    deadline = time.monotonic() + config.settings.dist_timeout
    if shortfall := device_shortfall(config, num_replicas=1):
        logger.warning("Waiting, since %s", shortfall)

    def reserve(size: int, count: int, strategy: str, node_ids: list[str]) -> list[RankPlacement]:
        """Reserves `count` bundles of `size` ranks, on those nodes if it can."""
        bundles: list[dict[str, float]] = [{resource: size} for _ in range(count)]
        selector = [{"ray.io/node-id": node_id} for node_id in node_ids] or None
        group = placement_group(bundles, strategy, bundle_label_selector=selector)
        if selector and not group.wait(_PREFERRED_NODES_SECONDS):
            remove_placement_group(group)
            group = placement_group(bundles, strategy)
        cleanup.callback(remove_placement_group, group)
        if not group.wait(max(deadline - time.monotonic(), 1)):
            raise ConfigError(_describe_shortfall(config))
        addresses = {node.id: node.address for node in _live_nodes(config)}
        ranks, on_gpu = [], resource == "GPU"
        for index, node_id in sorted(placement_group_table(group)["bundles_to_node_id"].items()):
            bundle = PlacementGroupSchedulingStrategy(group, index)
            ranks += [
                RankPlacement(addresses[node_id], int(not on_gpu), int(on_gpu), bundle)
            ] * size
        return ranks

    _wait_for_all_nodes(config, deadline)
    preferred = _preferred_nodes(config, replica)
    ranks = reserve(_ranks_per_node(config), topology.num_nodes, "STRICT_SPREAD", preferred)
    if topology.has_dedicated_draft:
        ranks += reserve(topology.draft_tp_size, topology.attn_dp_size, "SPREAD", [])
    return ranks


def _wait_for_all_nodes(config: EngineConfig, deadline: float) -> None:
    """Waits for all --nnodes, since a placement group waits only for its own replica's."""
    nnodes, resource = config.settings.nnodes, _device_resource(config)
    if nnodes <= config.topology.num_nodes:
        return
    # A dead node lists no resources. It still counts: this replica may be replacing its ranks.
    while sum(resource in node["Resources"] or not node["Alive"] for node in ray.nodes()) < nnodes:
        if time.monotonic() > deadline:
            raise ConfigError(_describe_shortfall(config))
        time.sleep(1)


def _preferred_nodes(config: EngineConfig, replica: int) -> list[str]:
    """The ids of a replica's nodes, round-robin. Empty if those are full or have yet to join."""
    count, nodes = config.topology.num_nodes, [n for n in _live_nodes(config) if n.num_devices]
    if config.settings.nnodes == 1 or len(nodes) < count:
        return []
    preferred = [nodes[(replica * count + n) % len(nodes)] for n in range(count)]
    has_room = all(node.num_free >= _ranks_per_node(config) for node in preferred)
    return [node.id for node in preferred] if has_room else []


def device_shortfall(config: EngineConfig, num_replicas: int | None = None) -> str | None:
    """Describes the lack, if the free devices are too few for these or the initial replicas."""
    topology, per_node = config.topology, _ranks_per_node(config)
    count = num_replicas or topology.min_replicas
    free = [node.num_free for node in _live_nodes(config) if node.num_devices]
    has_room = (
        len(free) >= config.settings.nnodes
        and sum(n >= per_node for n in free) >= topology.num_nodes
        and sum(n // per_node for n in free) >= count * topology.num_nodes
        and sum(free) >= count * topology.world_size
    )
    return None if has_room else _describe_shortfall(config)


def _describe_shortfall(config: EngineConfig) -> str:
    topology, nodes = config.topology, _live_nodes(config)
    devices = f"{_ranks_per_node(config)} free {_device_resource(config)}(s)"
    need = f"a replica needs {devices} on each of {topology.num_nodes} node(s)"
    if topology.has_dedicated_draft:
        need += f" and {topology.attn_dp_size} x {topology.draft_tp_size} for its draft"
    if topology.min_replicas > 1:
        need += f", for {topology.min_replicas} replicas over --nnodes {config.settings.nnodes}"
    supply = (f"{n.address} with {n.num_free:g} of {n.num_devices:g} free" for n in nodes)
    return f"{need}, but the cluster has {len(nodes)} node(s): {', '.join(supply)}"


def _device_resource(config: EngineConfig) -> str:
    return "GPU" if config.device == "cuda" else "CPU"


def _ranks_per_node(config: EngineConfig) -> int:
    return config.topology.tp_size // config.topology.num_nodes


def _live_nodes(config: EngineConfig) -> list[_Node]:
    resource, available, nodes = _device_resource(config), available_resources_per_node(), []
    for node in ray.nodes():
        if node["Alive"]:
            node_id, total = node["NodeID"], node["Resources"]
            ranks = (n for n in range(config.settings.nnodes) if node_rank_resource(n) in total)
            counts = available.get(node_id, total).get(resource, 0), total.get(resource, 0)
            nodes.append(_Node(next(ranks, 0), node["NodeManagerAddress"], node_id, *counts))
    return sorted(nodes)
