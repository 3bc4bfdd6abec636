"""MoE routing in one kernel: each token's top-k experts and weights, from the router's logits.

It covers softmax top-k, whose bias is the logits', and DeepSeek's grouped top-k, whose bias affects
only the choice. A gated shared expert is one more route, to the id after the last expert's.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from outrider.configs.models.moe_mla import MoEConfig
from outrider.kernels.dispatch import Op
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

# In place of NaN, which padding may hold: even then a token's experts must exist and differ.
_WORST_SCORE = tl.constexpr(-1e30)


class Routes(NamedTuple):
    """vLLM's topk_ids and topk_weights, best first. Each is [num_tokens, top_k]."""

    experts: Tensor  # int32
    weights: Tensor  # float32


def _select_experts_torch(
    logits: Tensor,  # [num_tokens, num_experts] float32, and one more column for a shared gate
    bias: Tensor | None,  # [num_experts] float32, which `config.is_biased_sigmoid` requires
    config: MoEConfig,
) -> Routes:
    logits, shared_logits = logits.tensor_split([config.num_experts], dim=1)
    if bias is not None and not config.is_biased_sigmoid:
        logits, bias = logits + bias, None
    probs = logits.softmax(1) if bias is None else logits.sigmoid()
    scores = (probs if bias is None else probs + bias).nan_to_num(_WORST_SCORE.value)
    if config.topk_groups < config.num_groups:
        grouped = scores.unflatten(1, (config.num_groups, -1))
        group_scores = grouped.topk(1 if bias is None else 2).values.sum(2)
        losers = group_scores.argsort(dim=1, descending=True, stable=True)[:, config.topk_groups :]
        grouped[torch.arange(len(logits))[:, None], losers] = -torch.inf
    experts = scores.argsort(dim=1, descending=True, stable=True)[:, : config.top_k]
    weights = probs.gather(1, experts)
    if config.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    experts = F.pad(experts, (0, shared_logits.shape[1]), value=config.num_experts)
    weights = torch.cat([weights * config.routed_scaling_factor, shared_logits.sigmoid()], dim=1)
    return Routes(experts.int(), weights)


@triton.jit
def _keep_best_groups(
    scores: tl.tensor,  # [groups, group size]
    BY_BEST_TWO: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> tl.tensor:
    group_scores, best = tl.max(scores, 1, return_indices=True)
    if BY_BEST_TWO:
        is_best = tl.arange(0, scores.shape[1])[None, :] == best[:, None]
        group_scores += tl.max(tl.where(is_best, -float("inf"), scores), 1)
    groups = tl.arange(0, scores.shape[0])
    own, other = group_scores[:, None], group_scores[None, :]
    is_beaten = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
    return tl.where(tl.sum(is_beaten.to(tl.int32), 1)[:, None] < TOP_GROUPS, scores, -float("inf"))


@triton.jit
def _select_experts_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    routed_scaling_factor: float,
    NUM_SHARED: tl.constexpr,  # 0 or 1
    IS_SIGMOID: tl.constexpr,
    NORMALIZES: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    NUM_EXPERTS: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    token = tl.program_id(0).to(tl.int64)
    groups, places = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    exists = (groups < NUM_GROUPS) & (places < GROUP_SIZE)
    ids = tl.where(exists, groups * GROUP_SIZE + places, NUM_EXPERTS)
    logits_ptr += token * (NUM_EXPERTS + NUM_SHARED)
    logits = tl.load(logits_ptr + ids, exists, other=-float("inf"))
    if not IS_SIGMOID:
        if bias_ptr is not None:
            logits += tl.load(bias_ptr + ids, exists, other=0.0)
        max_logit = tl.max(logits)
        total = tl.sum(tl.exp(logits - max_logit))
        scores = tl.exp(logits - max_logit) / total
    else:
        scores = tl.sigmoid(logits) + tl.load(bias_ptr + ids, exists)
    scores = tl.where(scores > _WORST_SCORE, scores, _WORST_SCORE)
    scores = tl.where(exists, scores, -float("inf"))
    if TOP_GROUPS < NUM_GROUPS:
        scores = _keep_best_groups(scores, IS_SIGMOID, TOP_GROUPS)

    choices = tl.arange(0, BLOCK_K)
    experts = tl.zeros([BLOCK_K], tl.int32)
    for choice in tl.static_range(TOP_K):
        best = tl.min(tl.where(scores == tl.max(scores), ids, NUM_EXPERTS))
        experts = tl.where(choices == choice, best, experts)
        scores = tl.where(ids == best, -float("inf"), scores)

    chosen = tl.load(logits_ptr + experts, choices < TOP_K, other=-float("inf"))
    if bias_ptr is not None and not IS_SIGMOID:
        chosen += tl.load(bias_ptr + experts)
    weights = tl.sigmoid(chosen) if IS_SIGMOID else tl.exp(chosen - max_logit) / total
    if NORMALIZES:
        weights /= tl.sum(weights) + 1e-20
    first = token * (TOP_K + NUM_SHARED)
    tl.store(experts_ptr + first + choices, experts, choices < TOP_K)
    tl.store(weights_ptr + first + choices, weights * routed_scaling_factor, choices < TOP_K)
    if NUM_SHARED:
        tl.store(experts_ptr + first + TOP_K, NUM_EXPERTS)
        tl.store(weights_ptr + first + TOP_K, tl.sigmoid(tl.load(logits_ptr + NUM_EXPERTS)))


def _select_experts_triton(logits: Tensor, bias: Tensor | None, config: MoEConfig) -> Routes:
    num_shared, group_size = int(config.has_shared_gate), config.num_experts // config.num_groups
    size = (len(logits), config.top_k + num_shared)
    routes = Routes(logits.new_empty(size, dtype=torch.int32), logits.new_empty(size))
    _select_experts_kernel[(len(logits),)](
        logits,
        bias,
        *routes,
        config.routed_scaling_factor,
        num_shared,
        config.is_biased_sigmoid,
        config.renormalize,
        config.top_k,
        config.topk_groups,
        config.num_groups,
        group_size,
        *map(triton.next_power_of_2, (config.top_k, config.num_groups, group_size)),
        num_warps=1,  # so that the many reductions need no shared memory
        **pdl_options(logits),
    )
    return routes


select_experts = Op(_select_experts_triton, _select_experts_torch)
