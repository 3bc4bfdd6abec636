"""One rank: it takes plans, and launches steps without waiting for them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..configs.engine import EngineConfig
from . import memory
from .graphs import (
    MAX_GRAPH_CHUNK_TOKENS,
    StepGraph,
    capture,
    compile_kernels,
    graph_sizes,
    run_idle,
    warm_up_sizes,
)
from .group import Group
from .inputs import StepInputs, StepSize, pack
from .loading import load_models
from .messages import StepPlan, StepResult
from .pool import KVPool
from .rows import Rows, stage
from .step import Step


@dataclass(frozen=True)
class LaunchedStep:
    plan: StepPlan
    size: StepSize
    output: Tensor  # on the host, once `copied` has passed
    copied: torch.cuda.Event | None

    def is_done(self) -> bool:
        return self.copied is None or self.copied.query()

    def result(self) -> StepResult:
        if self.copied is not None:
            self.copied.synchronize()
        values, num_trees = self.output.tolist(), self.size.num_trees
        end_of_runs = num_trees * (1 + self.size.shape.max_run)
        starts = range(num_trees, end_of_runs, self.size.shape.max_run)
        lengths = values[: len(self.plan.tree_rows)]
        runs = [values[start : start + n] for start, n in zip(starts, lengths, strict=False)]
        return StepResult(self.plan.step, runs, values[end_of_runs:][: len(self.plan.chunks)])


class Worker:
    @torch.inference_mode()
    def __init__(self, config: EngineConfig, group: Group) -> None:
        self.device = device = torch.device(config.device)
        page_size, menu = config.settings.page_size, config.menu
        total_bytes = memory.free_bytes(device)
        # The scratch row needs indices too, for as many tokens as a step can be padded with.
        longest = max(config.context_length, config.chunked_prefill_size, MAX_GRAPH_CHUNK_TOKENS)
        max_index = longest + menu.lookahead
        target, drafter, weight_bytes = load_models(config, group, max_index)
        rows = Rows(config.max_running_requests, max_index, page_size, menu.largest.size, device)

        def step_with(num_pages: int) -> Step:
            num_slots = (num_pages + 1) * page_size
            draft_kv = drafter.kv_layout.allocate(num_slots, device) if drafter else None
            pool = KVPool(target.kv_layout.allocate(num_slots, device), draft_kv)
            return Step(target, drafter, rows, pool)

        sizes = []
        if device.type == "cuda" and not config.settings.disable_cuda_graph:
            sizes = graph_sizes(menu, config.chunked_prefill_size)
            few = [s for s in sizes if s.num_trees in (1, 4, 32) and s.num_chunk_tokens in (0, 128)]
            compile_kernels(step_with(0), few)
        work_bytes = memory.working_bytes(config, step_with(0), sizes)
        slot_bytes = sum(model.kv_layout.bytes_per_slot for model in (target, drafter) if model)
        self.capacity = memory.fit_pool(config, total_bytes, weight_bytes, work_bytes, slot_bytes)
        with memory.explain_shortage("the KV pool and the graphs", "lower --mem-fraction-static"):
            self.step = step_with(self.capacity.num_pages)
            graphs = _capture_and_warm_up(self.step, sizes, config) if sizes else []
        self.graphs = {
            shape: [g for g in graphs if g.size.shape == shape] for shape in menu.max_rows
        }
        self._drafted_size = 1  # of the trees that the rows hold

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> LaunchedStep:
        rows = self.step.rows
        rows.join(plan.joins)
        rows.grant(plan.grants)
        if plan.shape.size > self._drafted_size:
            rows.prune(self._drafted_size)
        self._drafted_size = plan.shape.size

        size = StepSize.of(plan)
        graph = next((graph for graph in self.graphs[plan.shape] if graph.size.holds(size)), None)
        size = graph.size if graph else size
        values = pack(plan.tree_rows, plan.chunks, size, rows.scratch)
        packed = stage(values, torch.int32, self.device)
        if graph:
            output = graph(packed)
        else:
            output = self.step(StepInputs.unpack(packed.to(self.device, non_blocking=True), size))

        copied = None
        if output.is_cuda:
            output, copied = output.to("cpu", non_blocking=True), torch.cuda.Event()
            copied.record()
        return LaunchedStep(plan, size, output, copied)


def _capture_and_warm_up(
    step: Step, sizes: list[StepSize], config: EngineConfig
) -> list[StepGraph]:
    graphs = capture(step, sizes)
    for size in warm_up_sizes(
        config.menu, config.max_running_requests, config.chunked_prefill_size
    ):
        run_idle(step, size)
    return graphs
