"""Trains an EAGLE-1 head and a token map for the default model, which has no published ones.

It follows the EAGLE paper: one draft step, which learns the next hidden state and its distribution.
On a GPU, from the repository root: python benchmarks/eagle_head.py FOLDER
"""

import math
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoConfig, LlamaModel

from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.training.data.generation import generate_corpus
from outrider.cluster.training.run import TrainingRun, open_output_dir
from outrider.cluster.training.worker import TrainingWorker
from outrider.configs.engine import resolve
from outrider.configs.speculative.draft_config import FINAL_HIDDEN
from outrider.configs.training import TrainingSettings
from outrider.kernels.speculative.distillation import loss_terms
from outrider.workers.distributed.groups import Groups
from outrider.workers.model_loader import detect_hardware
from outrider.workers.training.data import pick
from outrider.workers.training.loss import ARGMAX_WEIGHT
from outrider.workers.training.target import FrozenTarget, TrainBatch
from outrider.workers.training.vocabulary import most_used

NUM_STEPS, BATCH_TOKENS, LEARNING_RATE = 1200, 8192, 3e-3


def loss_of(head: LlamaModel, batch: TrainBatch, target_head: torch.Tensor) -> torch.Tensor:
    text, features = batch.text, batch.features
    joined = pick(torch.cat([batch.embeddings.roll(-1, 0), features], dim=1), text.contexts)
    hidden = head(inputs_embeds=head.fc(joined), use_cache=False).last_hidden_state
    hidden = hidden.take_along_dim(text.window_positions[:, :-1, None].long(), dim=1)
    distance = F.smooth_l1_loss(hidden, pick(features, text.windows[:, 1:]), reduction="none")
    terms = loss_terms(F.linear(hidden, target_head), batch.labels[:, 1:], batch.best[:, 1:])
    losses = distance.mean(-1) + terms.cross_entropy.lerp(-terms.logprob, ARGMAX_WEIGHT)
    return (losses * text.is_answer[:, 1:]).sum() / text.is_answer.sum()


def main(output: Path, **flags: int) -> None:
    settings = TrainingSettings(output=str(output), **flags)
    folder = open_output_dir(settings)
    config = TrainingRun(settings, resolve(settings.for_engine(), detect_hardware()), folder).config
    writer, tokenizer = TrainingWorker(config, Groups()), Tokenizer(config.folder, False)
    corpus = generate_corpus(writer, config, settings, tokenizer, folder, math.inf)
    width, vocab_size = config.model.hidden_size, config.model.vocab_size
    vocabulary = torch.arange(vocab_size, device=config.device)
    frozen = FrozenTarget.load(config, Groups(), (FINAL_HIDDEN,), vocabulary)

    layout = AutoConfig.from_pretrained(config.folder, num_hidden_layers=1)
    head = LlamaModel(layout).float()
    head.embed_tokens = head.norm = head.layers[0].input_layernorm = torch.nn.Identity()
    head.fc = torch.nn.Linear(2 * width, width, bias=False)
    matrices = [p for p in head.to(config.device).parameters() if p.ndim == 2]
    optimizer = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a new plan for every length
    for step, batch in enumerate(islice(corpus.batches(BATCH_TOKENS, 0, 0), NUM_STEPS)):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 30, 1 - step / NUM_STEPS)
        with torch.autocast(config.device, torch.bfloat16, enabled=config.dtype != "float32"):
            loss = loss_of(head, frozen([batch]), frozen.target.lm_head.weight)
        loss.backward()
        optimizer.step()
        head.zero_grad()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    layout.save_pretrained(output)
    save_file({n: x.bfloat16() for n, x in head.state_dict().items()}, output / "model.safetensors")
    torch.save(most_used(corpus.token_uses(vocab_size), vocab_size // 4), output / "frequent.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
