"""What a scheduler chose for one step. It is kept until the step's result is committed."""

from dataclasses import dataclass, field

from outrider.cluster.scheduler.request import RunningRequest
from outrider.configs.speculative.tree_shape import TreeShape
from outrider.workers.messages import Chunk, DraftCatchUp, Filters, NewRequest, StepSize


@dataclass(slots=True)
class ScheduledBatch:
    step: int
    shape: TreeShape
    decodes: list[RunningRequest] = field(default_factory=list)  # each verifies one tree
    prefills: dict[RunningRequest, Chunk] = field(default_factory=dict)
    new_requests: list[NewRequest] = field(default_factory=list)
    catch_ups: tuple[DraftCatchUp, ...] = ()
    filters: Filters = Filters.NONE  # that cover every running request
    needs_host_sampling: bool = False
    undrafted_rows: tuple[int, ...] = ()  # of decodes that asked for no speculation
    # Rows whose trees say nothing about the drafter: those, and the ones drafted from stale KV.
    unmeasured_rows: set[int] = field(default_factory=set)

    @property
    def is_empty(self) -> bool:
        return not (self.decodes or self.prefills)

    @property
    def size(self) -> StepSize:
        return StepSize.of(self.shape, len(self.decodes), self.prefills.values(), self.filters)
