"""A rank's part in online training: it trains a copy of its drafter, and swaps that copy in.

The ranks split each batch and add their gradients, as in `train-draft`. A batch comes from the
feature store, so the target's layers never run for it.
"""

import copy
import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError
from outrider.configs.models.schema import read_fields
from outrider.configs.speculative.draft_config import Eagle3Config
from outrider.configs.speculative.feature_store import store_page_range
from outrider.workers import control
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.drafters.block.drafter import BlockDrafter
from outrider.workers.drafters.checkpoint import read_vocabulary
from outrider.workers.drafters.eagle3 import Eagle3
from outrider.workers.kv_cache.sizing import GIB, memory_bytes
from outrider.workers.messages import RecordedText
from outrider.workers.model_loader import Models, open_weights
from outrider.workers.out_of_memory import explain_oom
from outrider.workers.training.data import collate
from outrider.workers.training.eagle3 import TrainableHead, vocabulary_maps
from outrider.workers.training.feature_store import FeatureStore
from outrider.workers.training.online_dir import OnlineTrainingDir
from outrider.workers.training.saved_drafter import trainable_module
from outrider.workers.training.target import FrozenTarget, TrainBatch
from outrider.workers.training.trainer import Trainer
from outrider.workers.training.vocabulary import TokenCounts
from outrider.workers.weights.checkpoint import NamedTensors
from outrider.workers.weights.source import Weights

logger = logging.getLogger(__name__)

_REMEDY = "lower --speculative-online-training-batch-tokens"
_BYTES_PER_WEIGHT = 20  # two copies, a gradient and up to two moments, in float32
_WARMUP_STEPS, _DECAY_STEPS = 10, 30
_FIRST_RATE, _LAST_RATE = 2e-3, 2e-4  # a new head's falls to the rate that a trained one keeps
_RATE_TOKENS = 256  # the batch that those rates are for
_VOCABULARY_EVERY = 8  # steps
_USUAL_ANSWER = 128  # tokens


def new_head_weights(config: EngineConfig) -> Weights | None:
    """Random weights, for a server that starts with no draft head."""
    if not (config.draft and config.draft.is_new):
        return None
    head = config.draft.config
    assert isinstance(head, Eagle3Config)
    _, tensors = TrainableHead(head).checkpoint(torch.arange(head.draft_vocab_size))
    return _as_weights(tensors, config)


class OnlineTrainer:
    @torch.inference_mode(False)
    def __init__(self, config: EngineConfig, groups: Groups, models: Models) -> None:
        (target, drafter, _, (_, parameters)), draft = models, config.draft
        assert target
        assert draft
        assert parameters
        assert isinstance(drafter, Eagle3 | BlockDrafter)
        self._config, self._parameters = config, parameters
        self._device = torch.device(config.device)
        self._group_index = config.topology.group_of(groups.world.rank)
        self.store = FeatureStore(config)
        own_batch = partial(_read_batch, self.store, self._group_index, groups.attention)
        self._is_untrained, self._num_steps = draft.is_new, 0
        self._token_counts = TokenCounts(config.model.vocab_size)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            num_other_bytes = torch.cuda.memory_reserved()

        with explain_oom("online training", "free it, or raise --tp-size"):
            vocabulary = torch.arange(drafter.lm_head.vocab_size, device=self._device)
            self._frozen = FrozenTarget(target, draft.config.aux_layers, vocabulary)
            self._candidate = trainable_module(draft.config, self._frozen)
            # It has the weights that are served, to compare the candidate with.
            self._served = trainable_module(draft.config, self._frozen)
            self._served_frozen = self._frozen  # which labels in that one's vocabulary
            self._trainer = Trainer(self._candidate, self._frozen, own_batch, groups.world, _REMEDY)
        if unknown := (parameters.shapes.keys() - {"d2t"}) ^ self._candidate.tensors().keys():
            raise ConfigError(
                "--speculative-online-training takes a drafter with the tensors that train-draft "
                f"writes, and {draft.folder} differs in {min(unknown)}"
            )
        if draft.folder:
            self._candidate.require_unquantized(open_weights(config, draft.folder))
        if self._device.type == "cuda":
            self._take_largest_step()
            self._own_bytes = torch.cuda.max_memory_reserved() - num_other_bytes
        else:
            self._own_bytes = _BYTES_PER_WEIGHT * sum(map(Tensor.numel, self._served.parameters()))

        self._dir = None
        if (path := config.settings.speculative_online_training_dir) and not groups.world.rank:
            self._dir = OnlineTrainingDir(
                Path(path), self._served, self._config_fields(draft.folder), draft.folder
            )
        self._start_from(draft.folder, groups)

    @property
    def num_bytes(self) -> int:
        return self._own_bytes + self.store.num_bytes

    def allocate_store(self, world: Group, local_world_size: int) -> None:
        """Gives the feature store what the trainer leaves of the share, if it can use that much."""
        config, page_bytes = self._config, self.store.num_bytes  # of the scratch page
        settings, total = config.settings, memory_bytes(self._device, local_world_size)
        share, page_size = settings.speculative_online_training_memory_share, settings.page_size
        least, most = store_page_range(config.online_training_limits[1], page_size)
        fitting = (int(share * total) - self.num_bytes) // page_bytes
        # Page numbers are shared, so the rank with the least room decides.
        if (num_pages := world.minimum(min(fitting, most), self._device)) < least:
            needed = share * total + (least - num_pages) * page_bytes
            raise ConfigError(
                f"online training needs {needed / GIB:.2f} of {total / GIB:.2f} GiB: raise "
                f"--speculative-online-training-memory-share from {share} to at least "
                f"{math.ceil(100 * needed / total) / 100}, or {_REMEDY}"
            )
        with explain_oom("the feature store", "lower --speculative-online-training-memory-share"):
            self.store.allocate(num_pages)
        if not world.rank:
            logger.info(
                "Online training takes %.1f%% of each rank's memory: %.2f GiB to train, and %.2f "
                "GiB for the features of %d tokens",
                100 * self.num_bytes / total,
                self._own_bytes / GIB,
                self.store.num_bytes / GIB,
                num_pages * page_size,
            )

    @torch.inference_mode(False)
    def run(self, command: control.TrainingCommand) -> control.DraftScores | None:
        match command:
            case control.StartTraining():
                self._trainer.initialize(command.texts, self._is_untrained)
            case control.TrainDraft():
                self._refresh_vocabulary(command.texts)
                self._num_steps += 1
                self._trainer.train_steps([(command.texts, self._learning_rate(command.texts))])
            case control.CompareDrafts():
                new, old = self._trainer.compare(command.texts, self._served, self._served_frozen)
                return control.DraftScores(new.num_tokens, old.num_steps, new.num_steps)
            case control.SwapDraft():
                self._swap()
                if self._dir:
                    self._dir.save(self._checkpoint_tensors())
        return None

    @property
    def _has_own_vocabulary(self) -> bool:
        return isinstance(self._candidate, TrainableHead) and "d2t" in self._parameters.shapes

    def _learning_rate(self, texts: Sequence[RecordedText]) -> float:
        first = _FIRST_RATE if self._is_untrained else _LAST_RATE
        rate = max(first * min(_DECAY_STEPS / self._num_steps, 1) ** 0.5, _LAST_RATE)
        # A larger batch has less noise, so it can take a longer step, up to train-draft's.
        scale = max(sum(text.answer_length for text in texts) / _RATE_TOKENS, 1) ** 0.5
        rate = max(rate, min(rate * scale, _FIRST_RATE))
        return rate * min(self._num_steps / _WARMUP_STEPS, 1)

    def _take_largest_step(self) -> None:
        """Compiles the kernels and shows the peak of memory. It changes no weight."""
        num_output, length = self._config.online_training_limits

        def blank(size: int, prompt_length: int) -> RecordedText:
            return RecordedText([0] * size, prompt_length, [0] * (size - 1), self._group_index)

        longest = blank(length, length - num_output)
        # Many short texts take other kernels, and compiling those would use up minutes' share.
        short = min(num_output, _USUAL_ANSWER)
        usual = blank(short + short // 2 + 1, short // 2 + 1)
        for samples in ([longest], [usual] * (num_output // short)):
            self._trainer.train_steps([(samples, 0.0)])
            self._trainer.compare(samples, self._served, self._served_frozen)
        if self._has_own_vocabulary:
            self._trainer.change_vocabulary(self._frozen.vocabulary)
        self._trainer.forget_moments()

    def _config_fields(self, folder: Path | None) -> dict:
        if not folder:
            return self._candidate.checkpoint(self._frozen.vocabulary.cpu())[0]
        fields = read_fields(folder / "config.json")
        if theta := self._config.settings.speculative_draft_rope_theta:
            for part in (fields, fields.get("rope_parameters") or {}):
                part["rope_theta"] = theta
        return fields

    @torch.no_grad()
    def _start_from(self, folder: Path | None, groups: Groups) -> None:
        """Every rank takes rank 0's weights, since only it reads the saved ones."""
        vocabulary, is_resumed = self._frozen.vocabulary, bool(self._dir and self._dir.has_weights)
        if source := self._dir.path if self._dir and is_resumed else folder:
            self._candidate.load(weights := open_weights(self._config, source))
            if "d2t" in weights:
                sizes = (len(vocabulary), self._config.model.vocab_size)
                vocabulary = read_vocabulary(weights, *sizes).long()
        if is_resumed:
            logger.info("Online training resumes from %s", source)
        if not groups.world.minimum(int(not is_resumed), self._device):
            self._is_untrained = False
        if groups.world.size > 1:
            for tensor in (*self._candidate.state_dict().values(), vocabulary):
                groups.world.start_broadcast(tensor, 0).wait()
        self._frozen.set_vocabulary(vocabulary)
        self._swap()

    def _refresh_vocabulary(self, texts: Sequence[RecordedText]) -> None:
        """A head can never draft a token that it lacks, however long it trains."""
        if not self._has_own_vocabulary:
            return
        self._token_counts.add(texts)
        if self._num_steps % _VOCABULARY_EVERY == 0:
            with explain_oom("the draft vocabulary", _REMEDY):
                self._trainer.change_vocabulary(self._token_counts.choose(self._frozen.vocabulary))

    def _swap(self) -> None:
        self._served_frozen = copy.copy(self._frozen)
        self._served.load_state_dict(self._candidate.state_dict())
        weights = _as_weights(self._served.tensors() | self._vocabulary_maps(), self._config)
        with torch.inference_mode():
            self._parameters.load(weights)
            self._parameters.refresh()

    def _checkpoint_tensors(self) -> dict[str, Tensor]:
        tensors = {name: x.to("cpu", torch.bfloat16) for name, x in self._served.tensors().items()}
        return tensors | self._vocabulary_maps()

    def _vocabulary_maps(self) -> dict[str, Tensor]:
        if "d2t" not in self._parameters.shapes:
            return {}
        return vocabulary_maps(self._frozen.vocabulary.cpu(), self._config.model.vocab_size)


def _read_batch(
    store: FeatureStore,
    group_index: int,
    group: Group,
    frozen: FrozenTarget,
    texts: Sequence[RecordedText],
) -> TrainBatch | None:
    """This rank's part of a batch. The ranks of an attention group split the texts it served."""
    served = [text for text in texts if text.group == group_index]
    if not (own := served[group.rank :: group.size]):
        return None
    return frozen.label(collate(own, store.hidden.device), *store.read(own))


def _as_weights(tensors: dict[str, Tensor], config: EngineConfig) -> Weights:
    dtype = getattr(torch, config.dtype)
    return NamedTensors(tensors, {}, "the trained drafter", torch.device(config.device), dtype)
