"""One rank's copy of the drafter, and its training.

A batch is split over all ranks and their gradients are added, so any number of ranks takes the same
steps.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torch.optim import Optimizer

from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError
from outrider.configs.speculative.trainable import head_config
from outrider.configs.training import TrainingSettings
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.messages import TrainingSample
from outrider.workers.out_of_memory import explain_oom
from outrider.workers.training.block import TrainableBlockDrafter, block_aux_layers, block_config
from outrider.workers.training.data import pick
from outrider.workers.training.drafter import Guesses, TrainableDrafter
from outrider.workers.training.eagle3 import TrainableHead
from outrider.workers.training.export import drafter_files
from outrider.workers.training.loss import EvalResult, summed_loss
from outrider.workers.training.muon import Muon
from outrider.workers.training.saved_drafter import SavedDrafter
from outrider.workers.training.target import FrozenTarget, TrainBatch
from outrider.workers.training.vocabulary import guess_rows, replace_least_used

_REMEDY = "lower --batch-tokens or --draft-vocab-size, or raise --tp-size"
_SAVED_REMEDY = "lower --batch-tokens, or raise --tp-size"
_ORIGIN_KEY = "origin:checksum"  # in a saved state, where only weights have no colon
_DIVERGED_WEIGHT = 1e4
_TABLE_RATE_SCALE = 4

Sample = TypeVar("Sample", bound=TrainingSample)


class Trainer(Generic[Sample]):
    def __init__(
        self,
        head: TrainableDrafter,
        frozen: FrozenTarget,
        own_batch: Callable[[FrozenTarget, Sequence[Sample]], TrainBatch | None],
        world: Group,
        remedy: str,
        origin: SavedDrafter | None = None,  # that `head` was loaded from
    ) -> None:
        """`own_batch` labels this rank's part of a batch. `remedy` is for one that is too large."""
        self._head, self._frozen_target, self._world, self._remedy = head, frozen, world, remedy
        self._own_batch, self._origin = own_batch, origin
        sizes = [parameter.numel() for parameter in head.parameters()]
        self._gradients = head.feature_scale.new_zeros(sum(sizes))  # one all-reduce for all
        for parameter, own in zip(head.parameters(), self._gradients.split(sizes), strict=True):
            parameter.grad = own.view_as(parameter)
        matrices, tables = head.hidden_matrices(), head.token_tables()
        others = [p for p in head.parameters() if all(p is not own for own in matrices + tables)]
        adamw = torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
        if tables:
            adamw.add_param_group({"params": tables, "lr_scale": _TABLE_RATE_SCALE})
        self._optimizers = [Muon(matrices, weight_decay=0.1), adamw]

    @staticmethod
    def of_new_drafter(
        config: EngineConfig,
        target_groups: Groups,  # the ranks that hold one copy of the target
        world: Group,
        settings: TrainingSettings,
        vocabulary: Sequence[int],  # the target's id for each of the draft's
    ) -> "Trainer[TrainingSample]":
        eagle3, is_eagle3 = (
            head_config(config.model, len(vocabulary)),
            settings.algorithm == "EAGLE3",
        )
        aux_layers = eagle3.aux_layers if is_eagle3 else block_aux_layers(config.model.num_layers)
        tokens = torch.tensor(vocabulary, device=config.device)
        frozen = FrozenTarget.load(config, target_groups, aux_layers, tokens)
        remedy = "lower --draft-vocab-size, or raise --tp-size"
        with torch.random.fork_rng(devices=[]), explain_oom("the head", remedy):
            torch.manual_seed(settings.seed)
            head: TrainableDrafter = (
                TrainableHead(eagle3)
                if is_eagle3
                else TrainableBlockDrafter(block_config(config.model, settings, frozen), frozen)
            )
            return Trainer(head.to(config.device), frozen, partial(_prefill, world), world, _REMEDY)

    @staticmethod
    def of_saved_drafter(
        config: EngineConfig, target_groups: Groups, world: Group
    ) -> "Trainer[TrainingSample]":
        """Starts from `config.draft`."""
        saved = SavedDrafter(config)
        frozen = FrozenTarget.load(config, target_groups, saved.config.aux_layers, saved.vocabulary)
        with explain_oom("the head", "free it, or raise --tp-size"):
            head = saved.load(frozen)
            return Trainer(head, frozen, partial(_prefill, world), world, _SAVED_REMEDY, saved)

    @torch.no_grad()
    def initialize(self, samples: Sequence[Sample], is_new: bool = True) -> None:
        """Scales the features by their size in `samples`. A new drafter starts from the target."""
        head = self._head
        squares = torch.zeros_like(head.feature_scale)
        with explain_oom("a training step", self._remedy):
            if batch := self._label(samples):
                features = pick(batch.features, batch.text.windows[batch.text.is_answer])
                squares += features.float().square().sum(0)
        mean = self._world.all_reduce(squares) / sum(s.answer_length for s in samples)
        scale = mean.nan_to_num(1, posinf=1).add(1e-8).rsqrt()
        if is_new:
            head.start_from(self._frozen_target)
        else:
            head.fc.weight *= head.feature_scale / scale  # so that it computes the same
        head.feature_scale.copy_(scale)

    def train_steps(self, steps: Sequence[tuple[Sequence[Sample], float]]) -> list[float]:
        """Takes a step for each batch and learning rate. Returns the losses."""
        with explain_oom("a training step", self._remedy):
            losses = [self._step(*step) for step in steps]
        return self._world.all_reduce(torch.stack(losses)).tolist()

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Sequence[Sample]]) -> EvalResult:
        """Evaluates this rank's part of each batch."""
        labelled = filter(None, map(self._label, batches))
        with explain_oom("the held-out conversations", self._remedy):
            result = EvalResult.total(
                [EvalResult.of(_guess(self._head, batch, None), batch) for batch in labelled]
            )
        # Huge weights overflow a norm, whose output of zeros then has a loss that looks harmless.
        is_healthy = all(p.abs().max() < _DIVERGED_WEIGHT for p in self._head.parameters())
        return result if is_healthy else replace(result, loss=math.inf)

    @torch.no_grad()
    def compare(
        self, samples: Sequence[Sample], other: TrainableDrafter, others: FrozenTarget
    ) -> tuple[EvalResult, EvalResult]:
        """Evaluates this drafter and `other`, on this rank's part of `samples`.

        `others` labels them in the vocabulary of `other`, so a token that either lacks is a miss.
        """

        def result(head: TrainableDrafter, batch: TrainBatch | None) -> EvalResult:
            own = [EvalResult.of(_guess(head, batch, None), batch)] if batch else []
            return EvalResult.total(own)

        with explain_oom("the held-out texts", self._remedy):
            first = result(self._head, batch := self._label(samples))
            if not others.vocabulary.equal(self._frozen_target.vocabulary):
                batch = self._own_batch(others, samples)
            return first, result(other, batch)

    def fit_vocabulary(self, token_uses: np.ndarray) -> None:
        """An EAGLE-3 head takes in the tokens that the data uses more than its own."""
        if isinstance(self._head, TrainableHead):
            vocabulary = replace_least_used(self._frozen_target.vocabulary, token_uses)
            with explain_oom("the draft vocabulary", "free it, or raise --tp-size"):
                self.change_vocabulary(vocabulary)

    @torch.no_grad()
    def change_vocabulary(self, vocabulary: Tensor) -> None:
        """The tokens that an EAGLE-3 head keeps take their rows and moments to their new ids."""
        assert isinstance(self._head, TrainableHead)
        frozen, weight = self._frozen_target, self._head.lm_head.weight
        sources = frozen.draft_ids[vocabulary]  # [draft_vocab_size]: -1 for a new token
        is_kept = (sources >= 0)[:, None]
        rows = frozen.unsharded.lm_head.rows
        guessed = guess_rows(weight, rows(frozen.vocabulary), rows(vocabulary))
        weight.copy_(weight[sources].where(is_kept, guessed))
        for optimizer in self._optimizers:
            for moment in optimizer.state.get(weight, {}).values():
                if moment.shape == weight.shape:
                    moment.copy_(moment[sources] * is_kept)
        frozen.set_vocabulary(vocabulary)

    def forget_moments(self) -> None:
        for optimizer in self._optimizers:
            optimizer.state.clear()

    def state(self) -> bytes | None:
        """The weights and optimizer moments, from rank 0 only: the others hold the same."""
        if self._world.rank > 0:
            return None
        tensors = dict(self._head.state_dict())
        for name, parameter in self._head.named_parameters():
            for optimizer in self._optimizers:
                moments = optimizer.state.get(parameter, {})
                tensors |= {f"{name}:{key}": value for key, value in moments.items()}
        if self._origin:
            tensors[_ORIGIN_KEY] = torch.tensor(self._origin.checksum)
        return save({name: tensor.cpu() for name, tensor in tensors.items()})

    def restore(self, state: bytes) -> None:
        # Checked on the host, so that a fault of the device is never blamed on the file.
        try:
            tensors = load(state)
        except SafetensorError as error:
            raise ConfigError(f"the checkpoint's state is damaged: {error}") from None
        if self._origin and tensors.get(_ORIGIN_KEY) != self._origin.checksum:
            raise ConfigError(
                "the config or vocabulary of --speculative-draft-model-path has changed since this "
                "run began: restore it to resume, or delete the checkpoint folder to start again"
            )
        weights = {name: x for name, x in tensors.items() if ":" not in name}
        if misfits := _shapes(weights) ^ _shapes(self._head.state_dict()):
            raise ConfigError(f"the checkpoint's {min(misfits)[0]} does not fit this model")
        self._head.load_state_dict(weights)
        with explain_oom("the optimizers", "free it, or raise --tp-size"):
            for optimizer in self._optimizers:
                self._restore_moments(optimizer, tensors)

    def export(self) -> dict[str, bytes]:
        if self._world.rank > 0:
            return {}
        files = self._origin.files if self._origin else drafter_files
        return files(self._head, self._frozen_target.vocabulary.cpu())

    def _restore_moments(self, optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> None:
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in self._head.named_parameters():
            if parameter in trained:
                optimizer.state[parameter] = {
                    key.partition(":")[2]: x.to(parameter.device, copy=True)
                    for key, x in tensors.items()
                    if key.startswith(f"{name}:")
                }

    def _step(self, samples: Sequence[Sample], learning_rate: float) -> Tensor:
        loss = self._gradients.new_zeros(())
        if batch := self._label(samples):
            num_tokens = sum(sample.answer_length for sample in samples)
            # The choice comes from the whole batch, so that it is the same for any number of ranks.
            loss = summed_loss(_guess(self._head, batch, choice=num_tokens), batch) / num_tokens
            loss.backward()
        norm = self._gradients.copy_(self._world.all_reduce(self._gradients)).norm()
        self._gradients.div_(norm.clamp(min=1)).nan_to_num_(0)  # one bad text must not ruin it
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("lr_scale", 1)
            optimizer.step()
        self._gradients.zero_()
        return loss.detach()

    def _label(self, samples: Sequence[Sample]) -> TrainBatch | None:
        return self._own_batch(self._frozen_target, samples)


def _prefill(
    world: Group, frozen: FrozenTarget, samples: Sequence[TrainingSample]
) -> TrainBatch | None:
    """Runs the target on this rank's part of `samples`."""
    ranks = range(first := world.rank - frozen.group.rank, first + frozen.group.size)
    return frozen([samples[rank :: world.size] for rank in ranks])


def _guess(head: TrainableDrafter, batch: TrainBatch, choice: int | None) -> Guesses:
    is_half = batch.features.dtype != torch.float32
    with torch.autocast(batch.features.device.type, torch.bfloat16, enabled=is_half):
        return head.guess(batch, choice)


def _shapes(tensors: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in tensors.items()}
