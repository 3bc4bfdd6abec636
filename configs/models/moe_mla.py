"""The dimensions of mixture-of-experts (MoE) and multi-head latent attention (MLA) layers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """A mixture of experts, which replaces the MLP in some layers."""

    layers: tuple[int, ...]  # the indices of those layers
    num_experts: int
    top_k: int  # experts per token
    intermediate_size: int  # the intermediate size of one routed expert
    shared_intermediate_size: int = 0  # that of all shared experts together
    has_shared_gate: bool = False  # a sigmoid of the token scales the shared expert's output
    latent_size: int | None = None  # if routed experts work on a smaller projection of the token
    # False: softmax scores, and a group is ranked by its best expert. True (DeepSeek-V3): sigmoid
    # scores, a bias that affects the choice but not the weights, and groups ranked by their top 2.
    is_biased_sigmoid: bool = False
    num_groups: int = 1
    topk_groups: int = 1  # a token's experts are chosen from this many groups
    renormalize: bool = False  # renormalize the top-k weights to sum to 1
    routed_scaling_factor: float = 1.0  # then multiply them by this
    clamped_swiglu: tuple[float, float] | None = None  # gpt-oss's alpha and limit; implies biases

    def __post_init__(self) -> None:
        if not self.num_experts:
            raise ValueError("num_experts must be a number")
        group_size, rest = divmod(self.num_experts, self.num_groups)
        if rest or self.topk_groups > self.num_groups:
            raise ValueError("n_group must divide the experts, and be topk_group or more")
        if self.is_biased_sigmoid and group_size < 2:
            raise ValueError("n_group must leave two experts or more in a group")
        if not 0 < self.top_k <= self.topk_groups * group_size:
            raise ValueError(f"num_experts_per_tok must be 1 to {self.topk_groups * group_size}")

    @property
    def active_intermediate_size(self) -> int:
        """That of all the experts that one token uses."""
        return self.top_k * self.intermediate_size + self.shared_intermediate_size


@dataclass(frozen=True, kw_only=True)
class MLAConfig:
    """MLA: all heads derive their keys and values from one cached latent vector per token."""

    kv_lora_rank: int  # the latent vector's size
    q_lora_rank: int | None  # None if the query projection is not low-rank
    v_head_dim: int
    is_interleaved: bool  # RoPE rotates adjacent pairs (GPT-J style), not the two halves (NeoX)
