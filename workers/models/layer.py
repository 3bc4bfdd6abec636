"""The layers that a model family composes from mixers, MLPs and norms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.layers.linear import Linear
from outrider.workers.layers.mixer import Mixer
from outrider.workers.layers.mlp import FeedForward
from outrider.workers.layers.norm import Norm, RMSNorm


@dataclass(frozen=True)
class MixerLayer:
    """A pre-norm mixer alone. The caller applies `input_norm`, as it does for every layer.

    That norm adds the previous layer's output to the residual, so a layer returns the two apart.
    """

    input_norm: Norm
    mixer: Mixer

    def __call__(
        self, x: Tensor, residual: Tensor, forward_batch: ForwardBatch, cache: Any
    ) -> tuple[Tensor, Tensor]:
        return self.post_mixer(self.mixer(x, forward_batch, cache), residual)

    def post_mixer(self, mixed: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return mixed, residual


@dataclass(frozen=True)
class DecoderLayer(MixerLayer):
    """A mixer and then an MLP."""

    mlp_norm: RMSNorm
    mlp: FeedForward

    def post_mixer(self, mixed: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.mlp_norm(mixed, residual)
        return self.mlp(x), residual


@dataclass(frozen=True)
class MLPLayer:
    """A pre-norm MLP alone, which caches nothing."""

    input_norm: RMSNorm
    mlp: FeedForward


Layer = MixerLayer | MLPLayer
# From a batch's tokens and embeddings, to a function that changes the output of the layer at an
# index. That output includes the residual.
Epilogues = Callable[[Tensor, Tensor], Callable[[int, Tensor], Tensor]]


class MTPLayer(NamedTuple):
    """A multi-token prediction layer. workers/drafters/mtp.py runs it."""

    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    projection: Linear  # from those two norms' outputs, side by side
    layer: DecoderLayer
    output_norm: RMSNorm
