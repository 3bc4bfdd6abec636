"""The parallel layout: the ranks of one replica, and the number of replicas."""

from dataclasses import dataclass
from math import ceil
from typing import Literal

from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import ModelConfig
from outrider.configs.settings import Settings


@dataclass(frozen=True)
class Topology:
    """Ranks are numbered by attention group: first the target's, then the dedicated drafts'."""

    tp_size: int = 1
    attn_dp_size: int = 1  # DP attention groups, each with its own requests and KV cache
    draft_tp_size: int = 0  # dedicated draft ranks per group; 0 if the draft is colocated
    num_nodes: int = 1  # cluster nodes that one replica's target ranks span
    min_replicas: int = 1
    max_replicas: int = 1
    ep_size: int = 1

    @property
    def attn_tp_size(self) -> int:
        return self.tp_size // self.attn_dp_size

    @property
    def world_size(self) -> int:
        return self.tp_size + self.attn_dp_size * self.draft_tp_size

    @property
    def has_dedicated_draft(self) -> bool:
        return self.draft_tp_size > 0

    def target_ranks(self, group: int) -> range:
        return range(group * self.attn_tp_size, (group + 1) * self.attn_tp_size)

    def draft_ranks(self, group: int) -> range:
        first = self.tp_size + group * self.draft_tp_size
        return range(first, first + self.draft_tp_size)

    def role(self, rank: int) -> Literal["target", "draft"]:
        return "target" if rank < self.tp_size else "draft"

    def group_of(self, rank: int) -> int:
        if rank < self.tp_size:
            return rank // self.attn_tp_size
        return (rank - self.tp_size) // self.draft_tp_size

    @property
    def leaders(self) -> range:
        """The first rank of each group, which reports the results that all its ranks share."""
        return range(0, self.tp_size, self.attn_tp_size)


def plan_topology(settings: Settings, has_draft: bool) -> Topology:
    """The layout that the flags ask for, with the checks that need no checkpoint."""
    attn_dp_size, num_replicas = _split_dp_size(settings)
    tp_size, nnodes = settings.tp_size, settings.nnodes
    if tp_size % attn_dp_size:
        raise ConfigError(
            f"--tp-size {tp_size} cannot be split into {attn_dp_size} attention groups"
        )
    num_nodes = max(nnodes // num_replicas, 1)
    if tp_size % num_nodes or (nnodes > num_replicas and nnodes % num_replicas):
        replicas = f" x {num_replicas} replicas" if num_replicas > 1 else ""
        raise ConfigError(
            f"--tp-size {tp_size}{replicas} cannot be spread evenly over --nnodes {nnodes}"
        )
    max_replicas = settings.max_replicas or num_replicas
    if max_replicas < num_replicas:
        raise ConfigError(f"--max-replicas is {max_replicas}, under --dp-size {num_replicas}")
    if tp_size % settings.ep_size:
        raise ConfigError(f"--ep-size {settings.ep_size} must divide --tp-size {tp_size}")
    draft_tp_size = _draft_tp_size(settings, has_draft, tp_size // attn_dp_size)
    replica_range = (num_replicas, max_replicas)
    return Topology(
        tp_size, attn_dp_size, draft_tp_size, num_nodes, *replica_range, settings.ep_size
    )


def choose_topology(settings: Settings, target: ModelConfig, draft: ModelConfig | None) -> Topology:
    ep_size, num_experts = settings.ep_size, target.moe.num_experts if target.moe else 0
    if ep_size > max(num_experts, 1):
        raise ConfigError(f"--ep-size is {ep_size}, but the model has {num_experts} routed experts")
    topology = plan_topology(settings, draft is not None)
    attn_tp_size, draft_tp_size = topology.attn_tp_size, topology.draft_tp_size
    for name, model, size in (
        ("model", target, attn_tp_size),
        ("draft", draft, draft_tp_size or attn_tp_size),
    ):
        if model and size > model.num_heads:
            raise ConfigError(
                f"the {name}'s {model.num_heads} attention heads cannot be split over {size} ranks"
            )
    if target.recurrent and attn_tp_size > (count := target.recurrent.num_key_heads):
        raise ConfigError(
            f"the {count} key heads of the model's recurrent layers cannot be split over "
            f"{attn_tp_size} ranks: use --enable-dp-attention for smaller attention groups"
        )
    return topology


def require_one_local_replica(settings: Settings) -> None:
    """Refuses a layout that needs Ray. It reads no checkpoint, so call it before any download."""
    if settings.is_on_a_cluster or (settings.max_replicas or _split_dp_size(settings)[1]) > 1:
        raise ConfigError("several nodes or replicas need `outrider serve`")


def max_ranks_per_node(settings: Settings) -> int:
    """The most ranks that one cluster node may have to hold."""
    attn_dp_size, num_replicas = _split_dp_size(settings)
    num_nodes = max(settings.nnodes // num_replicas, 1)
    max_replicas = settings.max_replicas or num_replicas
    num_targets = settings.tp_size // num_nodes * ceil(max_replicas * num_nodes / settings.nnodes)
    if settings.speculative_draft_placement == "colocated":
        return num_targets
    drafts = ceil(max_replicas * attn_dp_size / settings.nnodes)
    return num_targets + drafts * (settings.speculative_draft_tp_size or 1)


def _split_dp_size(settings: Settings) -> tuple[int, int]:
    """Returns (attention groups, replicas). As in SGLang, --dp-size may count either."""
    if not settings.enable_dp_attention:
        return settings.attn_dp_size or 1, settings.dp_size
    if settings.attn_dp_size and settings.dp_size not in (1, settings.attn_dp_size):
        raise ConfigError("with --enable-dp-attention, --dp-size and --attn-dp-size must agree")
    return settings.attn_dp_size or settings.dp_size, 1


def _draft_tp_size(settings: Settings, has_draft: bool, attn_tp_size: int) -> int:
    size = settings.speculative_draft_tp_size
    if settings.speculative_draft_placement == "dedicated":
        if not has_draft:
            raise ConfigError(
                "--speculative-draft-placement dedicated needs a draft model: "
                "NONE, NGRAM and plugins have none to place"
            )
        return size or 1
    if size not in (None, attn_tp_size):
        raise ConfigError(
            f"a colocated draft has the {attn_tp_size} ranks of its attention group: "
            f"--speculative-draft-tp-size {size} needs --speculative-draft-placement dedicated"
        )
    return 0
