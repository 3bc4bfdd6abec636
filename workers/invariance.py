"""At start-up, one text is computed in every way that serving would, and the bits must agree.

That they do rests on how a GPU's matrix units add and on what Triton makes of the kernels. Neither
is promised by its makers.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..configs.errors import ConfigError
from ..kernels.paging import PageTable, Segments
from .batch import Batch, even_starts
from .models.decoder import Decoder

_MAX_PAGE = 256
_PROMPT, _PATH = 126, 4  # the path crosses into another tile of keys
# Each node of the path but the last has a sibling that is stored before it.
_NODES_ON_PATH = [0, 2, 4, 5]
_ANCESTORS = [0b1, 0b11, 0b101, 0b1101, 0b10101, 0b110101]


def check_invariance(target: Decoder, page_size: int, crowd: int = 256) -> None:
    """`crowd` rows are enough for attention to give each of them a single program."""
    for way, logits, expected in compute_in_every_way(target, min(page_size, _MAX_PAGE), crowd):
        # Every rank has its own shard of the logits, and all must stop together.
        if not target.head.group.minimum(
            int(logits.nan_to_num().equal(expected.nan_to_num())), logits.device
        ):
            raise ConfigError(
                "--enable-deterministic-inference cannot keep its promise with this GPU and this "
                f"Triton: {way} gives other bits than a whole prompt"
            )


def compute_in_every_way(
    target: Decoder, page_size: int, crowd: int
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each way, the logits that it gave, and those that it should have."""
    device, num_pages = target.head.weight.device, -(-(_PROMPT + len(_ANCESTORS)) // page_size)
    kv = target.kv_layout.allocate(num_pages * page_size, device)
    table = PageTable(torch.arange(num_pages, dtype=torch.int32, device=device)[None], page_size)
    text = torch.arange(_PROMPT + _PATH, device=device) * 7919 % target.head.size

    def run(tokens: Tensor, start: int, ancestors: list[int] | None, copies: int = 1) -> Tensor:
        """The copies share their pages, and write the same there."""
        rows = torch.zeros(copies, dtype=torch.int32, device=device)
        masks = torch.tensor(ancestors * copies, device=device) if ancestors else None
        runs = Segments(
            table, rows, even_starts(rows, len(tokens)), rows + start, len(tokens), masks
        )
        hidden, _ = target(tokens.repeat(copies), Batch.locate(copies * len(tokens), runs), kv)
        return target.head.logits(hidden)[-len(tokens) :]

    whole = run(text, 0, None)
    for start, end in ((0, 17), (17, 64), (64, _PROMPT)):
        yield "a chunk of a prompt", run(text[start:end], start, None), whole[start:end]
    for copies in (1, crowd):
        logits = run(text[_PROMPT : _PROMPT + 1], _PROMPT, [1], copies)
        yield f"a plain step of {copies} rows", logits, whole[_PROMPT : _PROMPT + 1]
    nodes = text[: len(_ANCESTORS)].clone()
    nodes[_NODES_ON_PATH] = text[_PROMPT:]
    yield "a tree", run(nodes, _PROMPT, _ANCESTORS)[_NODES_ON_PATH], whole[_PROMPT:]
