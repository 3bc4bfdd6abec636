"""A launched step, and the asynchronous copy of its result to the host."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from outrider.workers.batch.step_output import packed_sizes
from outrider.workers.messages import StepPlan, StepResult, StepSize, TokenLogprobs

_NAN_FAILURE = (
    "the model computed NaN or infinity for this request; "
    "the weights may be damaged, or float16 too narrow for them"
)


@dataclass(frozen=True)
class Readback:
    """A device-to-host copy that blocks only in `wait`."""

    values: Tensor  # on the host; valid once `copied` has passed
    copied: torch.cuda.Event | None

    @classmethod
    def start(cls, values: Tensor) -> "Readback":
        if not values.is_cuda:
            return cls(values, None)
        values, copied = values.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        return cls(values, copied)

    def wait(self) -> Tensor:
        if self.copied is not None:
            self.copied.synchronize()
        return self.values


@dataclass
class LaunchedStep:
    plan: StepPlan
    size: StepSize
    output: Readback  # the packed `StepOutput`
    read_logprobs: Callable[[], dict[int, list[TokenLogprobs]]] | None = None
    failures: dict[int, str] = field(default_factory=dict)  # by row
    compiled: tuple[str, ...] = ()  # requests whose grammars are ready
    nan_counts: Readback | None = None  # by row

    def is_done(self) -> bool:
        return self.output.copied is None or self.output.copied.query()

    def tokens(self) -> tuple[list[list[int]], list[int]]:
        """Each tree's accepted tokens, and the token after each prefill chunk."""
        values, num_trees = self.output.wait().tolist(), self.size.num_trees
        end_of_trees = num_trees * (1 + self.size.shape.max_accept_length)
        starts = range(num_trees, end_of_trees, self.size.shape.max_accept_length)
        lengths = values[: len(self.plan.tree_rows)]
        accepted = [values[start : start + n] for start, n in zip(starts, lengths, strict=False)]
        return accepted, values[end_of_trees:][: len(self.plan.chunks)]

    def result(self) -> StepResult:
        logprobs = self.read_logprobs() if self.read_logprobs else {}
        failures, plan = self.failures, self.plan
        if self.nan_counts:
            counts = self.nan_counts.wait().tolist()
            rows = plan.tree_rows + [chunk.row for chunk in plan.chunks]
            failures = failures | {row: _NAN_FAILURE for row in rows if counts[row]}
        sizes = []
        if plan.shape.max_size:
            sizes = self.output.wait()[sum(packed_sizes(self.size)) :][
                : len(plan.tree_rows)
            ].tolist()
        return StepResult(plan.step, *self.tokens(), logprobs, failures, self.compiled, sizes)
