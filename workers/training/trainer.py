"""EAGLE-3's multi-step training: the head drafts from its own outputs, as it will when serving."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm import tqdm

from ...configs.draft import Eagle3Config, default_taps
from ...configs.engine import EngineConfig
from ...configs.errors import OutriderError
from ...configs.model import ModelConfig
from ...configs.training import TrainingSettings
from ..group import Groups
from ..loading import load_models
from .data import Conversation, collate, common_tokens, make_batches, padded_length
from .head import TrainableHead, shift
from .teacher import Lesson, Teacher

NUM_DRAFT_STEPS = 5
_STEP_DISCOUNT = 0.8  # a deeper guess matters only if those before it were right
_HELD_OUT_SHARE = 0.01
_WARMUP_SHARE = 0.02
_REPORT_EVERY = 50


@dataclass(frozen=True)
class TrainedHead:
    config: Eagle3Config
    module: TrainableHead
    vocabulary: Tensor  # [draft_vocab_size]: the target's id for each of the draft's
    accuracies: list[float]  # of the first guess at each draft step, on held-out conversations


def head_config(target: ModelConfig, draft_vocab_size: int | None) -> Eagle3Config:
    """One plain Llama layer of the target's size, whatever the target's family."""
    layer = replace(
        target,
        windows=(None,),
        rope={"rope_type": "default", "rope_theta": target.rope["rope_theta"]},
        qkv_bias=False,
        output_bias=False,
        mlp_bias=False,
        qk_norm=False,
        tied_head=False,
    )
    size = min(draft_vocab_size or max(target.vocab_size // 4, 16), target.vocab_size)
    return Eagle3Config(layer, size, default_taps(target.num_layers))


def train_head(
    engine: EngineConfig, conversations: Sequence[Conversation], settings: TrainingSettings
) -> TrainedHead:
    if len(conversations) < 2:
        raise OutriderError("the model wrote fewer than two usable conversations")
    device, rng = torch.device(engine.device), random.Random(settings.seed)
    num_held_out = max(int(len(conversations) * _HELD_OUT_SHARE), 1)
    held_out, studied = conversations[:num_held_out], conversations[num_held_out:]
    batches = [
        batch
        for _ in range(settings.epochs)
        for batch in make_batches(studied, settings.batch_tokens, rng)
    ]

    config = head_config(engine.model, settings.draft_vocab_size)
    vocabulary = common_tokens(studied, engine.model.vocab_size, config.draft_vocab_size)
    longest = padded_length(max(len(c.tokens) for c in conversations))
    target = load_models(engine, Groups(), longest).target
    assert target is not None
    teacher = Teacher(target, config.taps, vocabulary.to(device))
    head = _new_head(config, teacher, teacher(collate(batches[0]).to(device)), settings.seed)

    optimizers = _optimizers(head)
    with tqdm(batches, unit="step") as bar:
        for step, batch in enumerate(bar):
            loss, _ = _study(head, teacher(collate(batch).to(device)))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = settings.learning_rate * _schedule(step, len(batches))
                optimizer.step()
                optimizer.zero_grad()
            if step % _REPORT_EVERY == 0 or step == len(batches) - 1:
                if not loss.isfinite():
                    raise OutriderError("the loss is no longer finite: lower --learning-rate")
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    with torch.no_grad():
        lessons = (
            teacher(collate(batch).to(device))
            for batch in make_batches(held_out, settings.batch_tokens, rng)
        )
        hits, tries = torch.stack([_study(head, lesson)[1] for lesson in lessons]).sum(0)
    return TrainedHead(config, head, vocabulary, (hits / tries.clamp(min=1)).tolist())


@torch.no_grad()
def _new_head(config: Eagle3Config, teacher: Teacher, sample: Lesson, seed: int) -> TrainableHead:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        head = TrainableHead(config).to(sample.features.device)
    # The target's own output head already knows which tokens are alike.
    head.lm_head.weight.copy_(teacher.target.head.weight[teacher.vocabulary])
    head.norm.weight.copy_(teacher.target.norm.weight)
    features = sample.features[sample.writes_answer].float()
    head.feature_scale.copy_(features.square().mean(0).add(1e-8).rsqrt())
    return head


def _optimizers(head: TrainableHead) -> list[torch.optim.Optimizer]:
    matrices = head.hidden_matrices()
    others = [p for p in head.parameters() if all(p is not matrix for matrix in matrices)]
    return [
        torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0, fused=True),
    ]


def _schedule(step: int, num_steps: int) -> float:
    return min((step + 1) / (_WARMUP_SHARE * num_steps), 1 - step / num_steps)


def _study(head: TrainableHead, lesson: Lesson) -> tuple[Tensor, Tensor]:
    """The loss, and the first guess's hits and tries at each draft step: [2, num_steps]."""
    device = lesson.features.device
    with torch.autocast(
        device.type, torch.bfloat16, enabled=lesson.features.dtype != torch.float32
    ):
        all_logits = list(head(lesson.features, lesson.embeddings, NUM_DRAFT_STEPS))

    losses, counts = [], []
    for step, logits in enumerate(all_logits):
        # Position t of this step is to predict what the target does at t + step + 1.
        labels, best, counted = (
            shift(x, step + 1) for x in (lesson.labels, lesson.best, lesson.writes_answer)
        )
        cross_entropy = -(labels * logits.log_softmax(-1)).sum(dtype=torch.float32)
        losses.append(_STEP_DISCOUNT**step * cross_entropy / counted.sum().clamp(min=1))
        counts.append(torch.stack([((logits.argmax(-1) == best) & counted).sum(), counted.sum()]))
    return torch.stack(losses).sum(), torch.stack(counts, dim=1)
