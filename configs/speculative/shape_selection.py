"""Chooses an engine's tree shapes: the one that the flags fix, or a set for self-tuning."""

import logging
from dataclasses import replace

from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import ModelConfig
from outrider.configs.settings import Settings
from outrider.configs.speculative.block_config import BlockConfig
from outrider.configs.speculative.resolve import Draft
from outrider.configs.speculative.tree_shape import (
    BLOCK_SHAPES,
    BUDGET_SHAPES,
    DEEP_BUDGET_SHAPES,
    MAX_TREE_SLOTS,
    NGRAM_SHAPES,
    NO_SPECULATION,
    TUNING_SHAPES,
    TreeShape,
    TreeShapeSet,
)

logger = logging.getLogger(__name__)

# The most tree nodes in a self-tuned batch. Well below this, steps are already compute-bound.
MAX_TUNED_NODES = {"cuda": 2048, "cpu": 64}
_MAX_RECURRENT_NODES = 512  # each keeps its updates in every layer, which take megabytes
_DEFAULT_SHAPE = TreeShape(5, 4, 16)
_MAX_NGRAM_DEPTH = 24  # draft catch-up processes this many tokens per request, accepted or not


def choose_tree_shapes(
    settings: Settings, model: ModelConfig, draft: Draft | None, device: str, max_rows: int
) -> TreeShapeSet:
    if draft is None:
        return TreeShapeSet({NO_SPECULATION: max_rows})
    is_ngram, max_depth = draft.algorithm == "NGRAM", _max_depth(model, draft)
    shapes: tuple[TreeShape, ...] = NGRAM_SHAPES if is_ngram else TUNING_SHAPES
    if isinstance(block := draft.config, BlockConfig):
        max_depth = min(max_depth, block.num_guesses)
        fixed = fixed_block_shape(settings, max_depth, block.block_size)
        shapes = tuple(_cut(shape, max_depth, block.block_size) for shape in BLOCK_SHAPES)
    else:
        is_fixed = settings.shape_flags != (None, None, None)
        fixed = fixed_shape(settings, is_ngram, max_depth) if is_fixed else None
    if settings.speculative_node_budget:
        if fixed or model.recurrent or settings.speculative_draft_placement == "dedicated":
            raise ConfigError(
                "--speculative-node-budget is not supported with a fixed tree shape, "
                "recurrent layers or a dedicated draft, whose trees all have one size"
            )
        is_deep = is_ngram or isinstance(block, BlockConfig)
        shapes += tuple(
            replace(shape, depth=min(shape.depth, max_depth))
            for shape in (DEEP_BUDGET_SHAPES if is_deep else BUDGET_SHAPES)
        )
    if fixed:
        if fixed.depth > max_depth:
            raise ConfigError("--speculative-num-steps must be under the model's sliding_window")
        return TreeShapeSet({for_drafter(fixed, settings, model, draft): max_rows})
    max_nodes = max_tuned_nodes(model, device)
    limits = {
        for_drafter(shape, settings, model, draft): max_nodes // shape.size
        for shape in shapes
        if shape.depth <= max_depth
    }
    return TreeShapeSet(
        {s: min(rows, max_rows) for s, rows in limits.items()} | {NO_SPECULATION: max_rows}
    )


def max_tuned_nodes(model: ModelConfig, device: str) -> int:
    most = MAX_TUNED_NODES[device]
    return min(most, _MAX_RECURRENT_NODES) if model.recurrent else most


def for_drafter(
    shape: TreeShape, settings: Settings, model: ModelConfig, draft: Draft | None
) -> TreeShape:
    """Fits a shape to the drafter, with room for its block and the n-gram branch if it has them."""
    if draft and isinstance(block := draft.config, BlockConfig):
        depth, block_size = min(shape.depth, block.num_guesses), block.block_size
    else:
        depth, block_size = shape.depth, 0
    fitted = TreeShape.fit(depth, shape.topk, shape.width, block_size)
    is_merged = draft and draft.config.model and settings.speculative_ngram_merge == "on"
    width = shape.max_size if is_merged and depth else fitted.size
    if shape.max_size and shape.size < width:  # or else a budget has nothing to trade
        fitted = replace(fitted, size=shape.size, max_size=width)
    if not (draft and is_merged):
        return fitted
    return replace(
        fitted, ngram_depth=min(fitted.width - 1, _MAX_NGRAM_DEPTH, _max_depth(model, draft))
    )


def _max_depth(model: ModelConfig, draft: Draft) -> int:
    """The deepest tree allowed: attention assumes a node's ancestors are in its sliding window."""
    windows = model.windows + (draft.config.model.windows if draft.config.model else ())
    return min([MAX_TREE_SLOTS, *filter(None, windows)]) - 1


def fixed_shape(
    settings: Settings, is_ngram: bool, max_depth: int = MAX_TREE_SLOTS - 1
) -> TreeShape:
    """The shape that the flags give, with a default for each that is left out."""
    depth, topk, size = settings.shape_flags
    topk, max_size = topk or _DEFAULT_SHAPE.topk, size or _DEFAULT_SHAPE.size
    if depth is None and is_ngram:  # depth is free, so go as deep as fits
        fitting = max(MAX_TREE_SLOTS // topk, 1)  # 0 would hide a top-k that is too large
        depth = min(max_size - 1, fitting, max_depth)
    shape = TreeShape.fit(_DEFAULT_SHAPE.depth if depth is None else depth, topk, max_size)
    if size not in (None, shape.size):
        logger.warning("This depth and top-k give trees of %d nodes, not %d", shape.size, size)
    return shape


def fixed_block_shape(settings: Settings, max_depth: int, block_size: int) -> TreeShape | None:
    """The same for a block drafter. None if the flags leave the shape to self-tuning.

    SGLang counts a block as one step, so there only the number of draft tokens says how deep it is.
    """
    depth, topk, size = settings.shape_flags
    if depth in (None, 1) and topk in (None, 1):
        if size is None:
            return None
        depth, topk = size - 1, 1
    if depth is not None and depth > max_depth:
        logger.warning("This drafter guesses %d tokens ahead, not %d", max_depth, depth)
    wanted = TreeShape(
        max_depth if depth is None else depth,
        topk or _DEFAULT_SHAPE.topk,
        size or _DEFAULT_SHAPE.size,
    )
    return _cut(wanted, max_depth, block_size)


def _cut(shape: TreeShape, max_depth: int, block_size: int) -> TreeShape:
    return TreeShape.fit(min(shape.depth, max_depth), shape.topk, shape.size, block_size)
