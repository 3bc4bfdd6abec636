"""The settings for speculative decoding: the drafter, its tree and its ranks."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from outrider.configs.drafter_registry import NONE, find_algorithm
from outrider.configs.flag_values import Count
from outrider.configs.settings.base import FlagGroup


class SpeculativeSettings(FlagGroup):
    model_config = ConfigDict(title="speculative decoding")

    speculative_algorithm: str | None = Field(
        None,
        description="DFLASH, DSPARK, EAGLE, EAGLE3, NEXTN, STANDALONE, NGRAM or NONE "
        "(default: detected)",
    )
    speculative_draft_model_path: str | None = Field(
        None, min_length=1, description="draft head or smaller model: a folder or a repository"
    )
    speculative_draft_model_revision: str | None = Field(
        None, description="branch, tag or commit of the draft's repository"
    )
    speculative_token_map: str | None = Field(
        None, min_length=1, description="FR-Spec's frequent-token list: a file, or REPOSITORY/FILE"
    )
    speculative_draft_rope_theta: float | None = Field(
        None, gt=1, allow_inf_nan=False, description="override the draft model's RoPE base"
    )
    speculative_draft_window_size: int | None = Field(
        None, ge=128, description="the most tokens that the draft model attends to (default: all)"
    )
    speculative_ngram_merge: Literal["on", "off"] = Field(
        "on", description="add an n-gram (prompt lookup) branch to a draft model's tree"
    )
    speculative_suffix_cache_size: Count = Field(
        0, ge=0, description="tokens of earlier requests' outputs that n-gram branches draft from"
    )
    speculative_num_steps: int | None = Field(
        None, ge=0, description="depth of the draft tree (default: self-tuning)"
    )
    speculative_eagle_topk: int | None = Field(None, ge=1, description="draft tree's top-k")
    speculative_num_draft_tokens: int | None = Field(
        None, ge=1, description="tree nodes verified per step, including the root"
    )
    speculative_node_budget: bool = Field(
        False, description="let self-tuning give a step's nodes to the requests that gain most"
    )
    speculative_draft_placement: Literal["colocated", "dedicated"] = Field(
        "colocated", description="run the draft model on the target's ranks, or on its own"
    )
    speculative_draft_tp_size: int | None = Field(
        None, ge=1, description="tensor-parallel size of a dedicated draft model (default: 1)"
    )
    speculative_simulated_accept_length: float | None = Field(
        None, ge=1, le=64, description="with --load-format dummy: tokens that every step accepts"
    )

    @property
    def shape_flags(self) -> tuple[int | None, int | None, int | None]:
        """The tree shape as given: depth, top-k and size."""
        depth, topk = self.speculative_num_steps, self.speculative_eagle_topk
        return depth, topk, self.speculative_num_draft_tokens

    @field_validator("speculative_algorithm")
    @classmethod
    def _resolve_algorithm(cls, name: str | None) -> str | None:
        if name is None or name.upper() == NONE:
            return name and NONE
        return find_algorithm(name).name

    @field_validator("speculative_ngram_merge", mode="before")
    @classmethod
    def _accept_boolean(cls, value: Any) -> Any:
        return ("off", "on")[value] if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_revision(self) -> Self:
        revision = self.speculative_draft_model_revision
        if revision not in (None, "main") and not self.speculative_draft_model_path:
            raise ValueError(
                "--speculative-draft-model-revision is not supported without "
                "--speculative-draft-model-path: --revision is the target's"
            )
        return self
