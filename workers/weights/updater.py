"""A rank's part in a weight update, which is a two-phase commit.

Staging gets the new tensors and reads every shard of them once, as a check, but writes nothing.
Only when all ranks of all replicas have staged them does a commit load them in place.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch

from outrider.configs.checkpoint.hub import read_json
from outrider.configs.checkpoint.weight_files import weight_files
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import OutriderError, RequestError
from outrider.configs.models.model_config import read_model_config, text_fields
from outrider.workers import control
from outrider.workers.distributed.update_group import UpdateGroup
from outrider.workers.weights.checkpoint import Checkpoint, NamedTensors, open_tensors
from outrider.workers.weights.parameters import Parameters

# Each tensor's format is checked as it is read, and the others do not change what a layer computes.
_MAY_DIFFER = {"fp8", "four_bit", "dtype", "max_position_embeddings", "num_mtp_layers"}


class _Staged(NamedTuple):
    weights: NamedTensors
    models: list[Parameters]


@contextmanager
def _refusing() -> Iterator[None]:
    """Staging writes nothing, so whatever a bad path or tensor raises need not end the replica."""
    try:
        yield
    except OutriderError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise RequestError(f"the weights cannot be read: {cause}") from None


class WeightUpdater:
    def __init__(
        self, config: EngineConfig, target: Parameters, draft: Parameters | None, rank: int
    ) -> None:
        self._config, self._target, self._draft, self._rank = config, target, draft, rank
        self._device, self._dtype = torch.device(config.device), getattr(torch, config.dtype)
        self._fields = text_fields(read_json(config.folder / "config.json"))
        self._groups: dict[str, UpdateGroup] = {}
        self._staged: _Staged | None = None
        self.missing: set[str] = set()  # the target's tensors that must arrive before it can serve

    def run(self, command: control.WeightCommand) -> str | None:
        match command:
            case control.JoinGroup():
                self._leave(command.name)
                timeout = self._config.watchdog_timeout
                self._groups[command.name] = UpdateGroup(command, self._rank, self._device, timeout)
            case control.LeaveGroup():
                self._leave(command.name)
            case control.StageFolder():
                return self._stage_folder(Path(command.path), command.selector)
            case control.StageBroadcast():
                self._stage_tensors(self._receive(command), command.selector)
            case control.StageTensors(str(path)):
                self._stage_tensors(open_tensors(Path(path)), command.selector)
            case control.StageTensors(dict(tensors)):
                self._stage_tensors(tensors, command.selector)
            case control.Commit():
                self._commit()
            case control.Discard():
                self._staged = None
                if command.invalidates:
                    self.missing = set(self._target.shapes)
        return None

    def _leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def _receive(self, command: control.StageBroadcast) -> dict[str, Any]:
        """Even tensors that will be refused are received, or the trainer would wait for ever."""
        if command.group not in self._groups:
            raise RequestError(f"it is not in the group {command.group}: form the group again")
        try:
            return self._groups[command.group].receive(command.tensors)
        except OutriderError:
            self._leave(command.group)
            if command.selector != "draft":  # earlier calls may have brought part of this update
                self.missing = set(self._target.shapes)
            raise

    @_refusing()
    def _stage_folder(self, folder: Path, selector: control.Selector) -> str:
        """Returns a fingerprint of the files, which changes if they are written again."""
        if not (folder / "config.json").is_file():
            raise RequestError(f"{folder} is not a folder with a config.json")
        weights = Checkpoint(folder, self._device, self._dtype)
        if selector != "draft":
            own = self._config.model
            new = read_model_config(folder, self._config.settings.hf_overrides)
            for name in (field.name for field in fields(own) if field.name not in _MAY_DIFFER):
                if getattr(own, name) != getattr(new, name):
                    raise RequestError(f"{folder} is another model: its {name} differs")
        model = self._draft if selector == "draft" else self._target
        if model and (lacking := model.shapes.keys() - weights.names):
            raise RequestError(f"{folder} lacks the tensor {min(lacking)}")
        self._stage(weights, selector)
        files = [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in weight_files(folder)]
        return hashlib.sha256(repr(sorted(files)).encode()).hexdigest()

    @_refusing()
    def _stage_tensors(self, tensors: dict[str, Any], selector: control.Selector) -> None:
        weights = NamedTensors(tensors, self._fields, "the update", self._device, self._dtype)
        self._stage(weights, selector)

    def _stage(self, weights: NamedTensors, selector: control.Selector) -> None:
        draft, ignored = self._config.draft, list[str]()
        models = [] if selector == "draft" else [self._target]
        if selector == "draft" and not (draft and draft.config.model):
            raise RequestError("the selector is draft, but no drafter with weights is loaded")
        if selector == "draft" and self._config.settings.speculative_online_training:
            raise RequestError("the selector is draft, but online training owns the drafter")
        has_mtp = selector == "all" and draft and draft.tensor_in_target
        if self._draft and (selector == "draft" or has_mtp):
            models.append(self._draft)
            ignored.append("t2d")  # which only repeats d2t
        if self._config.model.tie_word_embeddings:
            ignored.append("lm_head.weight")  # a trainer's state dict repeats the embedding as this
        for model in models:
            model.check(weights)
        for prefix in models[0].ignored_prefixes if models else ("",):
            weights.skip(prefix)
        weights.check_all_read(*ignored)
        self._staged = _Staged(weights, models)

    def _commit(self) -> None:
        if not self._staged:
            return
        (weights, models), self._staged = self._staged, None
        try:
            for model in models:
                model.load(weights)
        except OutriderError as error:  # it is too late for a refusal: the replica has to go
            raise RuntimeError(f"the weights changed while they were loaded: {error}") from None
        for model in filter(None, (self._target, self._draft)):
            model.refresh()
        if self._target in models:
            self.missing -= weights.names
