"""The settings that lay out ranks, replicas and cluster nodes."""

from typing import Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from outrider.configs.settings.base import FlagGroup


class ParallelSettings(FlagGroup):
    model_config = ConfigDict(title="parallelism and nodes")

    tp_size: int = Field(1, ge=1, le=1024, description="tensor-parallel size")
    dp_size: int = Field(1, ge=1, le=1024, description="data-parallel size: the number of replicas")
    ep_size: int = Field(1, ge=1, le=1024, description="expert-parallel size")
    nnodes: int = Field(1, ge=1, le=1024, description="number of cluster nodes")
    ray_address: str | None = Field(
        None, min_length=1, description="use a running Ray cluster: HOST:PORT, or auto"
    )
    dist_init_addr: str | None = Field(
        None, description="HOST:PORT of node 0, which the other nodes connect to"
    )
    node_rank: int = Field(0, ge=0, description="index of this node, from 0")
    dist_timeout: float = Field(
        120, gt=0, le=86_400, description="seconds to wait at start-up for nodes, GPUs and ranks"
    )

    @property
    def is_on_a_cluster(self) -> bool:
        return bool(self.ray_address or self.dist_init_addr)

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if self.ray_address and (self.dist_init_addr or self.node_rank):
            raise ValueError("give either --ray-address, or --dist-init-addr and --node-rank")
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank {self.node_rank} must be under --nnodes {self.nnodes}")
        if self.nnodes > 1 and not self.is_on_a_cluster:
            raise ValueError(
                f"--nnodes {self.nnodes} needs --ray-address, or --dist-init-addr and --node-rank"
            )
        return self

    @field_validator("dist_init_addr", "ray_address")
    @classmethod
    def _check_address(cls, address: str | None, field: ValidationInfo) -> str | None:
        if address is not None and (field.field_name, address) != ("ray_address", "auto"):
            split_address(address)
        return address


class ReplicaSettings(FlagGroup):
    """Those that training does not take."""

    model_config = ConfigDict(title="parallelism and nodes")

    enable_dp_attention: bool = Field(False, description="DP attention over --dp-size groups")
    attn_dp_size: int | None = Field(None, ge=1, description="DP attention groups per replica")
    disable_custom_all_reduce: bool = Field(
        False, description="all-reduce with NCCL, even between the GPUs of one node"
    )
    max_replicas: int | None = Field(
        None, ge=1, le=1024, description="autoscale up to this many replicas while requests queue"
    )
    watchdog_timeout: float | None = Field(
        None, gt=0, description="step timeout in seconds (default: 60 on a GPU, 300 on a CPU)"
    )


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError("must be HOST:PORT, as in 10.0.0.1:5000")
    return host.strip("[]"), int(port)
