"""Which file builds each family's layers. A family that is not listed is built as Llama is."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from outrider.workers.layers.load_context import LoadContext
from outrider.workers.models import (
    apertus,
    bailing,
    gemma,
    gemma4,
    gpt_oss,
    llama,
    minimax,
    nemotron,
    qwen_next,
)
from outrider.workers.models.layer import Epilogues, Layer, MTPLayer


class Builders(NamedTuple):
    layers: Callable[[LoadContext, int], Sequence[Layer]]
    mtp_layer: Callable[[LoadContext, int, int], MTPLayer] = llama.mtp_layer
    epilogues: Callable[[LoadContext], Epilogues] | None = None


_QWEN_NEXT = Builders(qwen_next.layers, qwen_next.mtp_layer)
_BUILDERS = {
    "apertus": Builders(apertus.layers),
    "bailing_moe": Builders(bailing.layers, bailing.mtp_layer),
    "gemma3_text": Builders(gemma.layers),
    "gemma4_text": Builders(gemma4.layers, epilogues=gemma4.Epilogues),
    "gpt_oss": Builders(gpt_oss.layers),
    "minimax_m2": Builders(minimax.layers),
    "nemotron_h": Builders(nemotron.layers, nemotron.mtp_layer),
    "qwen3_5_moe_text": _QWEN_NEXT,
    "qwen3_5_text": _QWEN_NEXT,
    "qwen3_next": _QWEN_NEXT,
}


def builders_of(family: str) -> Builders:
    return _BUILDERS.get(family, Builders(llama.layers))
