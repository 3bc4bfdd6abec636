"""The settings of `outrider train-draft`. Each field is a flag."""

import math
import os
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from outrider.configs.errors import as_flag
from outrider.configs.settings import CommonSettings, Settings
from outrider.configs.speculative.tree_shape import MAX_TOPK

_LENGTH_MULTIPLE = 16  # of a batch's texts: matrix units want aligned sizes
_DEFAULT_CONVERSATIONS = 30_000
_DEFAULT_EPOCHS = 5
_NEW_RATE, _FURTHER_RATE = 2e-3, 3e-4  # a short run at the first undoes what a drafter has learned
_DEFAULT_BLOCK_LAYERS = 3
_DEFAULT_MARKOV_RANK = 256
_MAX_EPOCHS = 40  # so that a large budget does not overfit a small file
_ALGORITHMS_OF_FLAGS = {
    "draft_vocab_size": ("EAGLE3",),
    "draft_num_layers": ("DSPARK", "DFLASH"),
    "draft_block_size": ("DSPARK", "DFLASH"),
    "markov_rank": ("DSPARK",),
}

Algorithm = Annotated[
    Literal["EAGLE3", "DSPARK", "DFLASH"], BeforeValidator(lambda x: str(x).upper())
]


def padded_length(length: int) -> int:
    return -(-length // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE


class TrainingSettings(CommonSettings):
    model_config = ConfigDict(title="training")

    output: str = Field(min_length=1, description="folder to write the head to, and to resume from")
    algorithm: Algorithm = Field("EAGLE3", description="the kind of drafter to train")
    speculative_draft_model_path: str | None = Field(
        None, min_length=1, description="a drafter to train further (default: start a new one)"
    )
    data: str | None = Field(
        None, min_length=1, description="chat JSON Lines, ShareGPT or prompts (default: generated)"
    )
    minutes: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="time budget for the whole run"
    )
    train_tokens: int | None = Field(None, ge=1, description="training budget, in answer tokens")
    num_conversations: int | None = Field(
        None,
        ge=2,
        description="conversation limit (default: 30,000, or as --data or a budget allows)",
    )
    epochs: int | None = Field(None, ge=1, description="epoch limit (default: 5; 40 with a budget)")
    max_answer_tokens: int = Field(320, ge=4, description="maximum tokens per generated answer")
    max_length: int = Field(4096, ge=16, description="truncate conversations to this many tokens")
    batch_tokens: int = Field(12_288, ge=16, description="answer tokens per step, over all ranks")
    learning_rate: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="peak learning rate (default: 0.002, or 0.0003 to train a drafter further)",
    )
    draft_vocab_size: int | None = Field(
        None, ge=MAX_TOPK, description="the head's vocabulary (default: 1/4 of the model's)"
    )
    draft_num_layers: int | None = Field(
        None, ge=1, le=16, description="layers of a block drafter (default: 3)"
    )
    draft_block_size: int | None = Field(
        None, ge=2, le=32, description="slots of a block (default: 7 for DSPARK, 8 for DFLASH)"
    )
    markov_rank: int | None = Field(
        None, ge=1, le=1024, description="rank of DSPARK's Markov head (default: 256)"
    )
    seed: int = Field(0, ge=0, lt=2**31, description="random seed")
    save_every: float = Field(60, ge=0, description="seconds between checkpoints")
    dp_size: int = Field(1, ge=1, le=1024, description="data-parallel size")

    @field_validator("data")
    @classmethod
    def _expand_home(cls, path: str | None) -> str | None:
        return path and os.path.expanduser(path)

    @property
    def num_ranks(self) -> int:
        return self.tp_size * self.dp_size

    @model_validator(mode="after")
    def _check_spread(self) -> Self:
        if self.num_ranks % self.nnodes:
            raise ValueError(f"{self.num_ranks} ranks cannot be spread over --nnodes {self.nnodes}")
        return self

    @model_validator(mode="after")
    def _check_algorithm(self) -> Self:
        for name, algorithms in _ALGORITHMS_OF_FLAGS.items():
            if getattr(self, name) and self.speculative_draft_model_path:
                raise ValueError(
                    f"{as_flag(name)} is only for a new drafter, "
                    "and --speculative-draft-model-path has its own sizes"
                )
            if getattr(self, name) and self.algorithm not in algorithms:
                raise ValueError(
                    f"{as_flag(name)} is only for --algorithm {' or '.join(algorithms)}"
                )
        return self

    @property
    def peak_learning_rate(self) -> float:
        default = _FURTHER_RATE if self.speculative_draft_model_path else _NEW_RATE
        return self.learning_rate or default

    @property
    def draft_layers(self) -> int:
        return self.draft_num_layers or _DEFAULT_BLOCK_LAYERS

    @property
    def block_length(self) -> int:
        """By default, either kind guesses seven tokens."""
        return self.draft_block_size or (7 if self.algorithm == "DSPARK" else 8)

    @property
    def markov_width(self) -> int:
        return self.markov_rank or _DEFAULT_MARKOV_RANK

    @property
    def _has_budget(self) -> bool:
        return bool(self.minutes or self.train_tokens)

    @property
    def max_conversations(self) -> float:
        is_unlimited = self.data or self._has_budget
        return self.num_conversations or (math.inf if is_unlimited else _DEFAULT_CONVERSATIONS)

    @property
    def max_corpus_tokens(self) -> float:
        """The answer tokens to collect, so that --train-tokens lasts for --epochs passes.

        With --data it lasts for one pass, so that as many of the user's prompts as possible count.
        """
        if not self.train_tokens:
            return math.inf
        if self.data:
            return self.train_tokens
        return self.train_tokens / (self.epochs or _DEFAULT_EPOCHS)

    def max_train_tokens(self, corpus_tokens: int) -> float:
        epochs = self.epochs or (_MAX_EPOCHS if self._has_budget else _DEFAULT_EPOCHS)
        return min(epochs * corpus_tokens, self.train_tokens or math.inf)

    def for_engine(self) -> Settings:
        shared = self.model_dump(include=set(CommonSettings.model_fields))
        if path := self.speculative_draft_model_path:
            return Settings.parse(shared | {"speculative_draft_model_path": path})
        return Settings.parse(shared | {"speculative_algorithm": "NONE"})
