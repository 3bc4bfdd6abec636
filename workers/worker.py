"""The worker: one rank's models and KV cache. It launches each plan without waiting for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.configs.engine import EngineConfig
from outrider.configs.speculative.tree_shape import NO_SPECULATION
from outrider.kernels.dispatch import is_nvidia
from outrider.workers.batch.async_output import LaunchedStep, Readback
from outrider.workers.batch.input_batch import InputBatch, pack
from outrider.workers.batch.request_table import RequestTable, host_tensor
from outrider.workers.control import (
    Command,
    DraftScores,
    FlushCache,
    Pause,
    ReleaseMemory,
    ResumeMemory,
    StartProfile,
    StopProfile,
    TrainingCommand,
)
from outrider.workers.distributed.draft_channel import DraftChannel, FeatureBuffer, TargetChannel
from outrider.workers.distributed.groups import Groups
from outrider.workers.kv_cache import sizing
from outrider.workers.kv_cache.host_pool import HostPool, host_pools, staging_bytes
from outrider.workers.kv_cache.interface import CachePool
from outrider.workers.messages import Capacity, Chunk, DraftCatchUp, Filters, StepPlan, StepSize
from outrider.workers.model_loader import load_models
from outrider.workers.out_of_memory import explain_oom
from outrider.workers.runner import warmup
from outrider.workers.runner.draft_runner import DraftRunner
from outrider.workers.runner.graph_sizes import MAX_GRAPH_CHUNK_TOKENS, graph_sizes
from outrider.workers.runner.host_sampling import HostSampler
from outrider.workers.runner.memory_profile import working_bytes
from outrider.workers.runner.model_runner import (
    AnyRunner,
    DedicatedDraftRunner,
    ModelRunner,
    dummy_run,
)
from outrider.workers.runner.step_graphs import StepGraphs
from outrider.workers.runner.step_timer import StepTimer
from outrider.workers.runner.torch_profiler import TorchProfiler
from outrider.workers.sampling.nan_check import NanCheck
from outrider.workers.sleep.memory_saver import MemorySaver
from outrider.workers.start_up_log import phase
from outrider.workers.training.feature_store import FeatureWriter
from outrider.workers.training.online import OnlineTrainer, new_head_weights
from outrider.workers.weights.updater import WeightUpdater


class Worker:
    @torch.inference_mode()
    def __init__(self, config: EngineConfig, groups: Groups, local_world_size: int = 1) -> None:
        """Every rank of a replica must be built at the same time, since they run steps together."""
        self._config, self.device = config, torch.device(config.device)
        if is_nvidia(self.device) and not config.settings.disable_custom_all_reduce:
            groups = groups.with_symmetric_memory(torch.device("cuda", torch.cuda.current_device()))
        self.groups = groups
        self.step_timer = StepTimer(self.device)
        self._profiler = TorchProfiler(groups.world.rank, self.device)
        self.memory_saver = MemorySaver(config, groups.world, local_world_size)
        free_bytes = sizing.free_bytes(self.device, local_world_size)

        is_first = groups.world.rank == 0
        with phase("Loading the weights", is_first), self.memory_saver.region("weights"):
            models = load_models(config, groups, _num_positions(config), new_head_weights(config))
        self._target, self._drafter, self.weight_bytes, parameters = models
        self.weights = WeightUpdater(config, *parameters, groups.world.rank)
        self._online_trainer = None
        if config.settings.speculative_online_training:
            with phase("Preparing online training", is_first):
                self._online_trainer = OnlineTrainer(config, groups, models)
                with self.memory_saver.region("kv_cache"):
                    self._online_trainer.allocate_store(groups.world, local_world_size)
        self._is_sharded = self._target is not None and groups.attention.size > 1
        self._allocate_request_state()
        sizes = graph_sizes(config, self._is_sharded)
        compiling = "Compiling kernels and sizing the KV cache"
        with phase(compiling if self.device.type == "cuda" else "Sizing the KV cache", is_first):
            self.capacity = self._size_kv_cache(free_bytes, sizes, local_world_size)
        with (
            phase("Compiling and capturing CUDA graphs", is_first and bool(sizes)),
            explain_oom("the KV pool and the graphs", "lower --mem-fraction-static"),
        ):
            torch.cuda.empty_cache()  # another pool could not use what is cached
            with self.memory_saver.region("kv_cache"):
                self.runner = self._build_runner(self.capacity.num_pages)
            self.graphs = StepGraphs(self.runner, sizes, self.memory_saver.new_pool("cuda_graph"))
            self._warm_up(has_graphs=bool(sizes))
        with phase("Allocating the host cache", is_first and bool(self.capacity.num_host_pages)):
            self._host_pools = self._build_host_pools()

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> LaunchedStep:
        with self._profiler.step(plan.step):
            return self._launch(plan)

    @torch.inference_mode()
    def control(self, command: Command) -> str | DraftScores | None:
        """This rank's part of a control call."""
        match command:
            case FlushCache() | Pause():
                pass  # these are the engine core's
            case ReleaseMemory():
                self.memory_saver.release(command.tags)
            case ResumeMemory():
                self.memory_saver.resume(command.tags)
            case StartProfile():
                self._profiler.start(command)
            case StopProfile():
                return self._profiler.stop()
            case _ if isinstance(command, TrainingCommand):
                assert self._online_trainer
                return self._online_trainer.run(command)
            case _:
                return self.weights.run(command)
        return None

    def _launch(self, plan: StepPlan) -> LaunchedStep:
        size = self._choose_size(plan)
        values = pack(plan.tree_rows, plan.chunks, size, self._requests.scratch_row)
        packed, rows = host_tensor(values, torch.int32, self.device), values[: size.num_rows]

        compiled = self._update_requests(plan)
        self._prepare_trees(plan, size, rows)
        with self.step_timer.step():
            output, launched = self._execute(plan, size, packed)

        launched.compiled = compiled
        if self._nan_check:
            launched.nan_counts = Readback.start(self._nan_check.counts.clone())
        if self._channel:
            self._channel.after_step(size, rows, output)
        return launched

    # The stages of start-up.

    def _allocate_request_state(self) -> None:
        """Builds the request table, and the state of each optional feature that this rank has."""
        config, target, max_rows = self._config, self._target, self._config.max_running_requests
        kinds = config.cache_kinds if target else (CacheKind.FULL,)
        page_sizes = {kind: config.page_size_of(kind) for kind in kinds}
        tree_size = config.tree_shapes.width
        self._requests = RequestTable(
            max_rows, _num_positions(config), page_sizes, tree_size, self.device
        )
        self._drafted_size = 1  # tree nodes that the last step drafted for each request
        self._feature_buffer: FeatureBuffer | None = None
        self._channel: TargetChannel | DraftChannel | None = None
        if config.topology.has_dedicated_draft:
            self._feature_buffer = FeatureBuffer(config, _max_chunk_tokens(config), self.device)
            if target:
                self._channel = TargetChannel(self.groups, self._feature_buffer, self._requests)
            else:
                self._channel = DraftChannel(self.groups, self._feature_buffer)
        self._host_sampler = target and HostSampler(config, target.lm_head, self._requests)
        trainer = self._online_trainer
        self._feature_writer = FeatureWriter(trainer.store, self._requests) if trainer else None
        self._nan_check = None
        if target and config.settings.enable_nan_detection:
            self._nan_check = NanCheck(max_rows, self.groups.attention, self.device)

    def _size_kv_cache(
        self, free_bytes: int, sizes: Sequence[StepSize], local_world_size: int
    ) -> Capacity:
        """Measures a step's memory on a runner with no KV pages, and gives the rest to pages."""
        runner = self._build_runner(dict.fromkeys(self._config.cache_kinds, 0))
        if sizes:
            warmup.compile_kernels(runner, sizes)
        work_bytes = working_bytes(self._config, runner, sizes)
        work_bytes += self._requests.predictions.tokens.nbytes
        work_bytes += self._host_sampler.num_bytes if self._host_sampler else 0
        work_bytes += self._online_trainer.num_bytes if self._online_trainer else 0

        page_size = self._config.settings.page_size
        page_bytes = dict.fromkeys(self._config.cache_kinds, 0)
        for kind, layout in self._target.cache_layouts.items() if self._target else ():
            page_bytes[kind] = layout.bytes_per_page(page_size)
        if self._drafter:
            slot_bytes = self._drafter.kv_layout.bytes_per_slot + torch.int32.itemsize  # history
            page_bytes[CacheKind.FULL] += page_size * slot_bytes
        config, world = self._config, self.groups.world
        has_host_cache = config.settings.enable_hierarchical_cache
        work_bytes += staging_bytes(max(page_bytes.values())) if has_host_cache else 0
        num_bytes = (free_bytes, self.weight_bytes, work_bytes)
        capacity = sizing.fit_pools(config, world, *num_bytes, page_bytes)
        if trainer := self._online_trainer:
            capacity = msgspec.structs.replace(capacity, num_feature_pages=trainer.store.num_pages)
        if not has_host_cache:
            return capacity
        pages = (capacity.num_pages, page_bytes)
        on_host = sizing.fit_host_pools(config, world, local_world_size, *pages)
        return msgspec.structs.replace(capacity, num_host_pages=on_host)

    def _build_host_pools(self) -> dict[CacheKind, HostPool]:
        by_page = {kind: pool.by_page() for kind, pool in self._pools.items()}
        if draft_runner := self.runner.draft_runner:
            by_page.setdefault(CacheKind.FULL, []).extend(draft_runner.by_page())
        return host_pools(by_page, self.capacity)

    @property
    def _pools(self) -> Mapping[CacheKind, CachePool]:
        return self.runner.pools if isinstance(self.runner, ModelRunner) else {}

    def _build_runner(self, num_pages: Mapping[CacheKind, int]) -> AnyRunner:
        """Allocates each cache group's pool, with a scratch page, and the runner that uses them."""
        requests, draft, feature_buffer = self._requests, self._config.draft, self._feature_buffer
        page_size, draft_runner = self._config.settings.page_size, None
        num_slots = (num_pages[CacheKind.FULL] + 1) * page_size
        pools: dict[CacheKind, CachePool] = {
            kind: layout.pool(requests.page_tables[kind], num_pages[kind] + 1)
            for kind, layout in (self._target.cache_layouts.items() if self._target else ())
        }
        if draft and self._drafter:
            history = torch.zeros(num_slots, dtype=torch.int32, device=self.device)
            kv = self._drafter.kv_layout.allocate(num_slots, self.device)
            draft_runner = DraftRunner(
                self._drafter, requests, kv, history, draft.can_fall_behind, pools
            )
        if self._target is None:
            assert draft_runner
            assert feature_buffer
            return DedicatedDraftRunner(requests, draft_runner, feature_buffer)
        aux_layers = draft.config.aux_layers if draft and (draft_runner or feature_buffer) else ()
        simulated = self._config.settings.speculative_simulated_accept_length
        optional = (draft_runner, feature_buffer, self._nan_check, simulated)
        returned = tuple(self._config.settings.aux_hidden_state_layers)
        writer = self._feature_writer
        return ModelRunner(self._target, requests, pools, aux_layers, *optional, returned, writer)

    def _warm_up(self, has_graphs: bool) -> None:
        """Runs the work that no graph holds, so that its kernels do not compile while serving."""
        config, draft, tree_shapes = self._config, self._config.draft, self._config.tree_shapes
        if self._target:
            longest = (config.chunked_prefill_size, self.capacity.max_length)
            self._target.plan_long_prefills(getattr(torch, config.dtype), *longest)
        if has_graphs:
            limits = (tree_shapes, config.max_running_requests, config.chunked_prefill_size)
            for size in warmup.eager_sizes(*limits, self._is_sharded):
                dummy_run(self.runner, size)
            if draft and draft.can_fall_behind and not tree_shapes.is_fixed:
                for count, length in warmup.catch_up_sizes(config.chunked_prefill_size):
                    catch_up = DraftCatchUp(self._requests.scratch_row, 0, length, 0)
                    self._catch_up_drafter([catch_up] * count)
        if self.device.type == "cpu" and draft and draft.plugin:
            # A GPU has run steps by now. A plugin's fault must fail the start, and not a request.
            dummy_run(self.runner, StepSize(tree_shapes.largest, 1))

    # The stages of a step.

    def _choose_size(self, plan: StepPlan) -> StepSize:
        """The size to pad to. All ranks choose alike, so their collectives match."""
        sizes = plan.sizes or (plan.size,)
        if size := self.graphs.smallest_for(sizes, plan.needs_host_sampling):
            return size
        size = StepSize.covering(sizes)
        return size if self._is_sharded else replace(size, filters=Filters.ANY)

    def _update_requests(self, plan: StepPlan) -> tuple[str, ...]:
        """Takes in the new requests and pages. Returns the requests whose grammars are ready."""
        self._requests.add_requests(plan.new_requests)
        if self._feature_writer and plan.new_requests:
            self._feature_writer.add_requests(plan.new_requests)
        if plan.excerpts:
            self._requests.set_excerpts(plan.excerpts)
        self._requests.add_pages(plan)
        if plan.new_pages or plan.host_copies:
            self._prepare_pages(plan)
        return self._host_sampler.prepare(plan) if self._host_sampler else ()

    def _prepare_pages(self, plan: StepPlan) -> None:
        """Loads come last, because one may overwrite a state that another request starts from."""
        hosts = self._host_pools
        copies = [(hosts[kind], own) for kind, own in plan.host_copies.items() if kind in hosts]
        for host, own in copies:
            host.offload(own.offloads)
        for kind, pool in self._pools.items():
            pool.prepare(plan.new_pages.get(kind, ()))
        for host, own in copies:
            host.load(own.loads)

    def _prepare_trees(self, plan: StepPlan, size: StepSize, rows: list[int]) -> None:
        """Brings the drafter up to date, and fits the stored trees to this step's tree shape."""
        if plan.catch_ups:
            self._catch_up_drafter(plan.catch_ups)
        if self._channel:
            self._channel.before_step(size, rows)
        if plan.shape.width > self._drafted_size:
            self._requests.pad_trees_from(self._drafted_size)
        self._drafted_size = plan.shape.width
        if plan.undrafted_rows:
            self._requests.cut_to_roots(plan.undrafted_rows)

    def _execute(
        self, plan: StepPlan, size: StepSize, packed: Tensor
    ) -> tuple[Tensor, LaunchedStep]:
        """Returns the runner's output on the device, and the handle for reading it on the host."""
        if self._host_sampler and plan.needs_host_sampling:
            return self._host_sampler.run(plan, size, self.graphs.split_step(size, packed))
        output = self.graphs.run(size, packed)
        return output, LaunchedStep(plan, size, Readback.start(output))

    def _catch_up_drafter(self, catch_ups: Sequence[DraftCatchUp]) -> None:
        if self.runner.draft_runner is None:
            return
        chunks = [Chunk(c.row, c.start, [c.first_token] * c.length, 0) for c in catch_ups]
        size = StepSize.of(NO_SPECULATION, 0, chunks)
        values = pack([], chunks, size, self._requests.scratch_row)
        packed = host_tensor(values, torch.int32, self.device)
        self.runner.draft_runner.catch_up(InputBatch.upload(packed, size, self.device))


def _max_chunk_tokens(config: EngineConfig) -> int:
    """The most prefill tokens in one step, padding included."""
    padded = config.chunked_prefill_size + config.max_running_requests + 1
    return max(padded, MAX_GRAPH_CHUNK_TOKENS)


def _num_positions(config: EngineConfig) -> int:
    """The length of the RoPE and page tables. Padding takes positions too, on the scratch row."""
    longest = max(config.context_length, _max_chunk_tokens(config))
    return longest + config.tree_shapes.inflight_lookahead
