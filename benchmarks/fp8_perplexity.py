"""What FP8 weights and FP8 KV do to SmolLM2's perplexity on Spec-Bench's news articles.

From the repository root: python benchmarks/fp8_perplexity.py question.jsonl
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from outrider.configs.engine import resolve
from outrider.configs.settings import DEFAULT_MODEL, Settings
from outrider.kernels.attention.metadata import AttentionMetadata, PageTable
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.distributed.groups import Groups
from outrider.workers.model_loader import detect_hardware, load_models

LENGTH = 256  # from the start of each article


@torch.inference_mode()
def perplexity(texts: list[list[int]], flags: dict[str, Any]) -> float:
    config = resolve(Settings(speculative_algorithm="NONE", **flags), detect_hardware())
    model, device = load_models(config, Groups(), LENGTH).target, torch.device(config.device)
    loss = 0.0
    zero = torch.zeros(1, dtype=torch.int32, device=device)
    for text in texts:
        tokens = zero.new_tensor(text)
        one_page, cu_seqlens = PageTable(zero[None], LENGTH), zero.new_tensor([0, len(text)])
        batch = ForwardBatch.locate(
            len(text), AttentionMetadata(one_page, zero, cu_seqlens, zero, len(text))
        )
        caches = {kind: each.temporary_view(batch) for kind, each in model.cache_layouts.items()}
        logits = model.lm_head.logits(model(tokens, caches)[0])
        loss += F.cross_entropy(logits[:-1].float(), tokens[1:].long(), reduction="sum").item()
    return math.exp(loss / sum(len(text) - 1 for text in texts))


if __name__ == "__main__":
    questions = map(json.loads, Path(sys.argv[1]).read_text().splitlines())
    articles = [each["turns"][0] for each in questions if each["category"] == "summarization"]
    texts = [
        ids[:LENGTH] for ids in AutoTokenizer.from_pretrained(DEFAULT_MODEL)(articles).input_ids
    ]
    exact = perplexity(texts, {})
    print(f"{len(texts)} articles, {sum(map(len, texts)):,} tokens: perplexity {exact:.3f}")
    for flag in ("quantization", "kv_cache_dtype"):
        rounded = perplexity(texts, {flag: "fp8"})
        print(f"{flag}=fp8: {rounded:.3f}, {rounded / exact - 1:+.2%}")
