"""The start-up check of --enable-deterministic-inference: is the target batch-invariant here?

One text is computed in every way that serving would, and the bits must agree. That rests on how a
GPU's matrix units add and on what Triton makes of the kernels, and neither maker promises it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from outrider.configs.errors import ConfigError
from outrider.kernels.attention.metadata import AttentionMetadata, PageTable
from outrider.workers.batch.forward_batch import ForwardBatch, even_cu_seqlens
from outrider.workers.models.decoder import Decoder

_MAX_PAGE = 256
_PROMPT_LENGTH = 638  # some lanes have two tiles of keys, and the tree's path crosses into another
# Each node of the path but the last has a sibling that is stored before it.
_NODES_ON_PATH = [0, 2, 4, 5]
_ANCESTORS = [0b1, 0b11, 0b101, 0b1101, 0b10101, 0b110101]


def check_batch_invariance(
    target: Decoder, page_size: int, length: int = _PROMPT_LENGTH, large_batch: int = 256
) -> None:
    """`length` is the prompt's. At `large_batch` rows, attention uses its long-prompt kernel."""
    ways = compute_in_every_way(target, min(page_size, _MAX_PAGE), length, large_batch)
    for way, logits, expected in ways:
        is_equal = logits.nan_to_num().equal(expected.nan_to_num())
        # Every rank has its own shard of the logits, and all must stop together.
        if not target.lm_head.group.minimum(int(is_equal), logits.device):
            raise ConfigError(
                "--enable-deterministic-inference cannot keep its promise with this GPU and this "
                f"Triton: {way} gives other bits than a whole prompt"
            )


def compute_in_every_way(
    target: Decoder, page_size: int, length: int, large_batch: int
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields each way's name, its logits, and those of one prefill of the whole text."""
    device, vocab_size = target.lm_head.device, target.lm_head.vocab_size
    num_pages = -(-(length + len(_ANCESTORS)) // page_size)
    table = PageTable(torch.arange(num_pages, dtype=torch.int32, device=device)[None], page_size)
    pools = {kind: layout.pool(table, num_pages) for kind, layout in target.cache_layouts.items()}
    text = torch.arange(length + len(_NODES_ON_PATH), device=device) * 7919 % vocab_size

    def run(tokens: Tensor, start: int, ancestors: list[int] | None, num_rows: int = 1) -> Tensor:
        """Runs `tokens` in each row. The rows share their pages, and write the same there."""
        rows = torch.zeros(num_rows, dtype=torch.int32, device=device)
        masks = torch.tensor(ancestors * num_rows, device=device) if ancestors else None
        cu_seqlens = even_cu_seqlens(rows, len(tokens))
        metadata = AttentionMetadata(table, rows, cu_seqlens, rows + start, len(tokens), masks)
        forward_batch = ForwardBatch.locate(num_rows * len(tokens), metadata)
        caches = {kind: pool.view(forward_batch) for kind, pool in pools.items()}
        hidden, _ = target(tokens.repeat(num_rows), caches)
        return target.lm_head.logits(hidden[-max(len(tokens), large_batch) :])[-len(tokens) :]

    whole = run(text, 0, None)
    chunks = ((0, 17, 1), (17, 64, 1), (64, length, 1), (length - 3, length, large_batch))
    for start, end, num_rows in chunks:
        logits = run(text[start:end], start, None, num_rows)
        yield f"a chunk of a prompt in {num_rows} row(s)", logits, whole[start:end]
    nodes = text[: len(_ANCESTORS)].clone()
    nodes[_NODES_ON_PATH] = text[length:]
    for num_rows in (1, large_batch):
        logits = run(text[length : length + 1], length, [1], num_rows)
        yield f"a plain step of {num_rows} row(s)", logits, whole[length : length + 1]
        logits = run(nodes, length, _ANCESTORS, num_rows)[_NODES_ON_PATH]
        yield f"a tree in {num_rows} row(s)", logits, whole[length:]
