"""A drafter's checkpoint that training starts from. The result keeps that checkpoint's format."""

import zlib

import torch
from safetensors.torch import save
from torch import Tensor

from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError
from outrider.configs.speculative.block_config import BlockConfig
from outrider.configs.speculative.draft_config import DraftConfig, Eagle3Config
from outrider.workers.drafters.block.drafter import UNUSED_TENSORS
from outrider.workers.drafters.checkpoint import read_vocabulary
from outrider.workers.model_loader import open_weights
from outrider.workers.training.block import TrainableBlockDrafter
from outrider.workers.training.drafter import TrainableDrafter
from outrider.workers.training.eagle3 import TrainableHead
from outrider.workers.training.export import OriginalTensors
from outrider.workers.training.target import FrozenTarget


def trainable_module(config: DraftConfig, frozen: FrozenTarget) -> TrainableDrafter:
    """With random weights, on the target's device. `why_untrainable` must have no objection."""
    if isinstance(config, BlockConfig):
        return TrainableBlockDrafter(config, frozen).to(frozen.vocabulary.device)
    assert isinstance(config, Eagle3Config)
    return TrainableHead(config).to(frozen.vocabulary.device)


class SavedDrafter:
    def __init__(self, config: EngineConfig) -> None:
        assert config.draft
        assert config.draft.folder
        own, folder = config.draft.config, config.draft.folder
        assert isinstance(own, Eagle3Config | BlockConfig)
        self.config, self._config_file = own, (folder / "config.json").read_bytes()
        self._folder, self._weights = folder, (weights := open_weights(config, folder))
        for prefix in UNUSED_TENSORS if isinstance(own, BlockConfig) else ("t2d",):
            weights.skip(prefix)
        size, target_size = own.draft_vocab_size, config.model.vocab_size
        self.vocabulary = torch.arange(size, device=weights.device)
        if isinstance(own, Eagle3Config) and (size < target_size or "d2t" in weights):
            self.vocabulary = read_vocabulary(weights, size, target_size).long()
        # Of all that a resumed run still takes from it. The weights come from the run's state.
        self.checksum = zlib.crc32(self._config_file + self.vocabulary.cpu().numpy().tobytes())

    def load(self, frozen: FrozenTarget) -> TrainableDrafter:
        """Refuses any other tensor, such as a bias, since training would ignore its effect."""
        module = trainable_module(self.config, frozen)
        module.require_unquantized(self._weights)
        try:
            module.load(self._weights)
            self._weights.check_all_read()
        except ConfigError as error:
            raise ConfigError(
                f"train-draft starts only from a drafter with the tensors that it writes: {error}"
            ) from None
        self._original = OriginalTensors(self._folder, module)
        return module

    def files(self, module: TrainableDrafter, vocabulary: Tensor) -> dict[str, bytes]:
        """The checkpoint with `module`'s weights."""
        _, trained = module.checkpoint(vocabulary)
        return {
            "model.safetensors": save(self._original.updated(trained), metadata={"format": "pt"}),
            "config.json": self._config_file,
        }
