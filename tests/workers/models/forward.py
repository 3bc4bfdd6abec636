"""A forward pass of our decoder, and of transformers' model for the same checkpoint."""

from itertools import pairwise

import torch
from transformers import AutoModelForCausalLM

from outrider.configs.cache_kind import CacheKind
from outrider.configs.models.model_config import read_model_config
from outrider.kernels.attention.metadata import AttentionMetadata, PageTable
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.models.decoder import Decoder
from outrider.workers.weights.checkpoint import Checkpoint
from tests.support import tiny

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOKENS = tiny.prompts(90)[0]


class OneRequest:
    """Runs a decoder on one request of up to 96 tokens, whose pages are shuffled."""

    def __init__(self, model):
        self.model, self.device = model, model.norm.weight.device
        self.table = PageTable(self._int32([[3, 0, 5, 1, 4, 2]]), 16)
        tables = {CacheKind.RECURRENT: PageTable(self._int32([[4, 0]]), 64)}
        self.pools = {
            kind: layout.pool(tables.get(kind, self.table), 6)
            for kind, layout in model.cache_layouts.items()
        }

    def __call__(self, tokens, start, ancestors=None, aux_layers=()):
        count, ancestors = len(tokens), None if ancestors is None else ancestors.to(self.device)
        fields = map(self._int32, ([0], [0, count], [start]))
        batch = ForwardBatch.locate(count, AttentionMetadata(self.table, *fields, count, ancestors))
        self.caches = {kind: pool.view(batch) for kind, pool in self.pools.items()}
        return self.model(self._int32(tokens), self.caches, aux_layers)

    def _int32(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def run(folder, groups, dtype=torch.float32, device=DEVICE, aux_layers=(), ep_size=1):
    context = LoadContext(
        read_model_config(folder), Checkpoint(folder, device, dtype), groups, ep_size
    )
    return run_context(context, aux_layers)


def run_context(context, aux_layers=(), tokens=TOKENS):
    """The logits and aux hidden states, in two chunks."""
    model, groups = Decoder(context, len(tokens)), context.groups
    forward, outputs = OneRequest(model), []
    for start, end in pairwise((0, len(tokens) * 3 // 5 - 1, len(tokens))):
        hidden, aux_hidden_states = forward(tokens[start:end], start, aux_layers=aux_layers)
        logits = groups.attention.gather_columns(
            model.lm_head.logits(hidden), model.lm_head.vocab_size
        )
        outputs.append([logits, *aux_hidden_states])
    return [torch.cat(parts).float().cpu() for parts in zip(*outputs, strict=True)]


@torch.no_grad()
def reference(folder, tokens=TOKENS):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)


def kept_quantized(folder, groups, quantization=None, device=DEVICE):
    """A load context that does not dequantize, as on a GPU."""
    weights = Checkpoint(folder, device, torch.float32)
    weights.keeps_quantized = True
    return LoadContext(read_model_config(folder).quantized(quantization), weights, groups)
