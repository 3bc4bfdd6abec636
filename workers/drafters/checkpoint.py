"""Loading that drafters share: draft heads, borrowed embeddings and token maps."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from outrider.configs.errors import ConfigError
from outrider.configs.speculative.tree_shape import MAX_TOPK
from outrider.kernels.dispatch import supports_fp8
from outrider.workers.drafters.base import Setup
from outrider.workers.layers.embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
    load_embedding,
    load_lm_head,
)
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.weights.random_weights import RandomWeights
from outrider.workers.weights.source import Weights


def draft_context(setup: Setup) -> LoadContext:
    assert setup.draft.config.model is not None
    assert setup.weights is not None
    return LoadContext(
        setup.draft.config.model,
        setup.weights,
        setup.groups,
        max_window=setup.draft.window,
        parameters=setup.parameters,
    )


def draft_head_context(setup: Setup, *first_layer_names: str) -> tuple[LoadContext, list[str]]:
    """Returns a draft head's load context, and its layers' names.

    Where its tensors and its config disagree on biases or QK norms, the tensors win.
    """
    context = draft_context(setup)
    weights, config = context.weights, context.config
    found = (n for n in first_layer_names if weights.has_prefix(f"{n}."))
    first = next(found, first_layer_names[0])
    if weights.has_prefix("midlayer.") and not weights.has_prefix("layers."):
        # Trainers that use this name build one layer, even if num_hidden_layers is the target's.
        config = replace(config, windows=config.windows[:1])
    config = replace(
        config,
        mlp_bias=f"{first}.mlp.down_proj.bias" in weights,
        qkv_bias=f"{first}.self_attn.q_proj.bias" in weights,
        output_bias=f"{first}.self_attn.o_proj.bias" in weights,
        qk_norm=config.qk_norm or f"{first}.self_attn.q_norm.weight" in weights,
    )
    names = [first, *(f"layers.{index}" for index in range(1, config.num_layers))]
    return replace(context, config=config), names


def load_or_borrow_embedding(setup: Setup, context: LoadContext) -> VocabParallelEmbedding:
    if "embed_tokens.weight" in context.weights or context.config.hidden_size != setup.hidden_size:
        return load_embedding(context, setup.vocab_size)
    return setup.target.embed_tokens


def load_draft_lm_head(setup: Setup, context: LoadContext, size: int) -> ParallelLMHead:
    """A draft's own LM head, over `size` of the target's tokens, or else the target's."""
    weights, tokens = context.weights, None
    if size != setup.vocab_size or "d2t" in weights:
        tokens = own = read_vocabulary(weights, size, setup.vocab_size)
        context.parameters.add(
            "d2t",
            (size,),
            lambda new: partial(own.copy_, read_vocabulary(new, size, setup.vocab_size)),
        )
    fits_targets = (size, context.config.hidden_size) == (setup.vocab_size, setup.hidden_size)
    if fits_targets and "lm_head.weight" not in weights:
        return setup.target.lm_head
    return load_lm_head(context, size, tokens)


def read_vocabulary(weights: Weights, size: int, target_size: int) -> Tensor:
    """[size] int32: the target's id for each draft token."""
    tokens = torch.arange(size, device=weights.device)
    if not isinstance(weights, RandomWeights):
        tokens += _read_d2t(weights, size)
    if not 0 <= tokens.min() <= tokens.max() < target_size or len(tokens.unique()) < size:
        raise ConfigError("the draft's d2t must hold offsets to distinct tokens of the target")
    return tokens.int()


def _read_d2t(weights: Weights, size: int) -> Tensor:
    """[size]: the offset from each draft token id to the target's id for that token."""
    offsets = weights.read("d2t", (size,), dtype=torch.int64)
    try:
        weights.read("d2t", (size,), slice(0))  # without a dtype, only floats are read
    except ConfigError:
        return offsets
    # A cast of the whole checkpoint rounds them, to tokens that are still distinct and in range.
    raise ConfigError("the draft's d2t must hold integers, and holds floats")


def cheapest(lm_head: ParallelLMHead, setup: Setup) -> ParallelLMHead:
    """The LM head can be most of a draft pass. Rounding it changes a few guesses, and no output."""
    return lm_head.in_fp8() if setup.dtype.itemsize == 2 and supports_fp8(setup.device) else lm_head


def restrict_vocab(lm_head: ParallelLMHead, setup: Setup) -> ParallelLMHead:
    """Keeps only the token map's tokens, if there is one, and only tokens that the target has."""
    limit = min(lm_head.vocab_size, setup.vocab_size)
    if setup.draft.token_map:
        return lm_head.subset(read_token_map(setup.draft.token_map, limit).to(setup.device))
    return (
        lm_head
        if lm_head.vocab_size == limit
        else lm_head.subset(torch.arange(limit, device=setup.device))
    )


def read_token_map(path: str, vocab_size: int) -> Tensor:
    """FR-Spec's list of frequent tokens. Repeats are dropped, since siblings must differ."""
    try:
        tokens = torch.as_tensor(torch.load(path, map_location="cpu", weights_only=True))
    except Exception:  # each way to fail has a type of its own
        tokens = None
    if tokens is None or tokens.ndim != 1 or tokens.dtype not in (torch.int32, torch.int64):
        raise ConfigError(
            f"--speculative-token-map {path} is not a `torch.save`d list of token ids"
        )
    tokens = tokens.unique()
    if len(tokens) < MAX_TOPK or tokens[0] < 0 or tokens[-1] >= vocab_size:
        raise ConfigError(
            f"--speculative-token-map {path} must hold {MAX_TOPK} or more ids under {vocab_size}"
        )
    return tokens
