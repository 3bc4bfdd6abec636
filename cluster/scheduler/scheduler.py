"""One attention group's scheduler: continuous batching, chunked prefill and preemption.

A step is scheduled before the last one's result is known, so the scheduler has only an upper bound
on each request's length, and reserves pages for that. The KV of rejected tokens is overwritten by
later steps, so nothing is rolled back. Ranks run steps in order, so pages and rows can go to a new
request while a step that still uses them is in flight.
"""

from bisect import insort
from collections.abc import Iterable, Sequence

from outrider.cluster.ipc.messages import EngineCoreOutput, EngineCoreRequest
from outrider.cluster.ipc.stats import SchedulerStats
from outrider.cluster.scheduler.batch import ScheduledBatch
from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.grammar_queue import GrammarQueue
from outrider.cluster.scheduler.kv_cache.manager import KVCacheManager
from outrider.cluster.scheduler.request import FeatureCounts, RunningRequest, SequenceState
from outrider.cluster.scheduler.shared_prefix import should_wait_for_prefix
from outrider.cluster.scheduler.speculation.catch_up import CatchUpPlanner
from outrider.cluster.scheduler.speculation.online_training import TrainingPlanner
from outrider.cluster.scheduler.speculation.tuner import Load
from outrider.cluster.scheduler.suffix_cache import SuffixCache
from outrider.cluster.scheduler.waiting_queue import WaitingQueue
from outrider.configs.cache_kind import CacheKind
from outrider.configs.speculative.tree_shape import MAX_IN_FLIGHT, TreeShape
from outrider.workers.messages import Chunk, Filters, StepPlan, StepResult

# Attending to this many keys takes about as long as the rest of a prompt token's work.
_KEYS_PER_TOKEN = 8192
_BIASES_PER_TOKEN = 256  # a new request's logit biases go to the device with its first chunk
_GRAMMARS_AHEAD = 128  # that the ranks keep compiled, beyond those of a full batch
_NUM_OVERTAKERS = 64  # looked at in a step that waits for pages: a whole queue would take too long
_USUAL_ANSWER_TOKENS = 512  # counted at most, since many clients set no limit


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        suffix_cache: SuffixCache | None = None,
        training: TrainingPlanner | None = None,
        group: int = 0,
    ) -> None:
        self.config, self.suffix_cache, self.training = config, suffix_cache, training
        self._group = group
        self.kv_cache = KVCacheManager(config)
        self.waiting = WaitingQueue()
        # Both are by priority, then oldest first. The last is the first to be preempted.
        self.running: dict[str, RunningRequest] = {}
        self._prefilling: list[RunningRequest] = []  # those whose prompt is not all committed
        self._has_backlog = False  # whether the last step's prompts took all of its budget
        self._grammar_queue = GrammarQueue(config.max_running_requests + _GRAMMARS_AHEAD)
        self._catch_up = CatchUpPlanner(config.page_size, config.chunked_prefill_size)
        self._features = FeatureCounts()
        self._free_rows = list(reversed(range(config.max_running_requests)))
        self._num_preemptions = self._num_output_tokens = 0
        self._num_verify_steps = self._num_verified_tokens = 0

    @property
    def num_requests(self) -> int:
        return len(self._grammar_queue) + len(self.waiting) + len(self.running)

    @property
    def num_speculating(self) -> int:
        return len(self.running) - self._features.no_speculation

    @property
    def load(self) -> Load:
        """With no request running, that of one which is about to start."""
        num_tokens = sum([request.length_bound for request in self.running.values()])
        num_stored = self.kv_cache.counts(CacheKind.FULL).held * self.config.page_size
        num_rows, features = max(len(self.running), 1), self._features
        return Load(num_rows, num_tokens, num_stored, features.host_sampling > 0, features.sampled)

    def counts(self) -> SchedulerStats:
        steps = (self._num_verify_steps, self._num_verified_tokens)
        totals = (self._num_preemptions, self._num_output_tokens, *steps)
        return SchedulerStats(len(self.running), self.num_requests - len(self.running), *totals)

    def add(self, request: EngineCoreRequest) -> None:
        """Queues a request. It must fit the KV cache alone, which `Capacity.max_length` ensures."""
        if request.grammar and (
            displaced := self._grammar_queue.make_room(request.priority, self.running)
        ):
            self.waiting.remove(displaced.request.id)
        queue = self._grammar_queue if request.grammar else self.waiting
        queue.add(SequenceState.of(request))

    def finish(self, request_id: str) -> None:
        """Ends a request, wherever it is. Does nothing if it has ended already."""
        if running := self.running.get(request_id):
            self._stop_running(running)
            request, tokens = running.sequence.request, running.sequence.tokens
            if self.suffix_cache and request.speculates and len(tokens) > len(request.prompt):
                self.suffix_cache.add(request.cache_salt, tokens, len(request.prompt))
        self.waiting.remove(request_id)
        self._grammar_queue.finish(request_id)

    def retract(self) -> None:
        """Puts every running request back in the queue, to be prefilled again."""
        for request in reversed([*self.running.values()]):
            self._requeue(request)

    def skip_grammar_wait(self) -> None:
        """With nothing else to run, a step may as well wait for the grammars to compile."""
        self.waiting.extend(self._grammar_queue.pop_compiling())

    def schedule(self, step: int, shape: TreeShape) -> ScheduledBatch:
        """Chooses the next step's work, which may be none: decodes first, then prefill chunks."""
        batch, num_preemptions = ScheduledBatch(step, shape), self._num_preemptions
        while not (self._schedule_decodes(batch) or batch.decodes):
            pass  # a whole microbatch was preempted, so the next one goes
        self._schedule_prefills(batch, may_admit=self._num_preemptions == num_preemptions)
        batch.filters = max(+self._features.filters, default=Filters.NONE)
        batch.needs_host_sampling = self._features.host_sampling > 0
        if self.config.draft_can_fall_behind:
            batch.catch_ups, batch.unmeasured_rows = self._catch_up.plan(batch)
        if self._features.no_speculation and shape.depth:
            plain = (r.row for r in batch.decodes if not r.sequence.request.speculates)
            batch.undrafted_rows = tuple(plain)
            batch.unmeasured_rows.update(batch.undrafted_rows)
        return batch

    def make_plan(self, batch: ScheduledBatch, all_batches: Sequence[ScheduledBatch]) -> StepPlan:
        """The message for this group's ranks, which must be sent. All groups run the same graph."""
        new_grammars, finished_grammars = self._grammar_queue.take_updates()
        return StepPlan(
            batch.step,
            batch.shape,
            batch.new_requests,
            self.kv_cache.take_new_pages(),
            tree_rows=[request.row for request in batch.decodes],
            chunks=list(batch.prefills.values()),
            filters=batch.filters,
            sizes=tuple(each.size for each in all_batches) if len(all_batches) > 1 else (),
            catch_ups=batch.catch_ups,
            needs_host_sampling=any(each.needs_host_sampling for each in all_batches),
            undrafted_rows=batch.undrafted_rows,
            new_grammars=new_grammars,
            finished_grammars=finished_grammars,
            host_copies=self.kv_cache.take_host_copies(),
            excerpts=self._new_excerpts(batch),
        )

    def commit(self, batch: ScheduledBatch, result: StepResult) -> list[EngineCoreOutput]:
        """Applies a step's result, and returns the new tokens of each request."""
        assert result.step == batch.step
        max_accept_length, outputs = batch.shape.max_accept_length, []
        if result.compiled_grammars:
            self.waiting.extend(self._grammar_queue.pop_compiled(result.compiled_grammars))
        if result.failures or result.logprobs:
            outputs = self._commit_logprobs_and_failures(batch, result)
        sizes = result.tree_sizes or [batch.shape.size] * len(batch.decodes)
        for request, accepted, size in zip(
            batch.decodes, result.accepted_tokens, sizes, strict=True
        ):
            if not request.has_ended:
                request.length_bound -= max_accept_length - len(accepted)
                request.sequence.num_verify_steps += 1
                self._num_verify_steps += 1
                num_drafts = (size - 1) * request.sequence.request.speculates
                outputs.append(self._commit_tokens(request, accepted, num_drafts))
                self._num_verified_tokens += len(outputs[-1].tokens)
        prefills = zip(batch.prefills.items(), result.chunk_tokens, strict=True)
        for (request, chunk), token in prefills:
            if request.has_ended:
                continue
            if chunk.is_last:
                self._prefilling.remove(request)
                outputs.append(self._commit_tokens(request, [token]))
            else:
                self._commit_kv(request, chunk.start + len(chunk.tokens))
        return outputs

    def _new_excerpts(self, batch: ScheduledBatch) -> dict[int, list[int]]:
        """By row. A request's own prediction has the place that they would take."""
        by_row: dict[int, list[int]] = {}
        if not (self.suffix_cache and batch.shape.depth):
            return by_row
        for running in (*batch.decodes, *batch.prefills):
            request, tokens = running.sequence.request, running.sequence.tokens
            if not request.prediction and (
                text := self.suffix_cache.follow(request.cache_salt, tokens, running.excerpts)
            ):
                by_row[running.row] = text
        return by_row

    def _schedule_decodes(self, batch: ScheduledBatch) -> bool:
        """Reserves room for each decoding request's tree. False if it ran out of pages."""
        lookahead, max_accept_length = batch.shape.lookahead, batch.shape.max_accept_length
        ready = [request for request in self.running.values() if request.needs_decode]
        if self.config.uses_microbatches and batch.shape.depth:
            ready = _next_microbatch(ready, batch.step)
        for request in ready:
            if request.has_ended:  # preempted for an earlier one
                continue
            while not self.kv_cache.allocate(request, request.length_bound + lookahead):
                if self._preempt(next(reversed(self.running.values()))) is request:
                    return False
            request.length_bound += max_accept_length
            request.num_outputs_in_flight += 1
            request.last_step = batch.step
            batch.decodes.append(request)
        return True

    def _schedule_prefills(self, batch: ScheduledBatch, may_admit: bool) -> None:
        """Prompts go in order, but short or more urgent ones take half the budget from the first.

        A more urgent one is then the first itself.
        """
        budget = self.config.chunked_prefill_size
        under_way = [request for request in self._prefilling if not request.is_decoding]
        first = next(iter(self.waiting), None) if self._has_backlog else None
        if under_way:
            oldest, first = under_way[0], under_way[0].sequence
            while not self.kv_cache.allocate(oldest, self._chunk_end(batch, oldest, budget)):
                if len(under_way) == 1:
                    return  # it waits for pages, and nothing else may take them
                self._preempt(under_way.pop())  # or each could wait for the other's pages
                may_admit = False
        if first and may_admit:
            share = budget // 2
            budget += self._admit_prompts(batch, self.waiting, share, ahead_of=first) - share
        for request in under_way:
            if (budget := self._schedule_chunk(batch, request, budget)) <= 0:
                break
        if may_admit:
            budget = self._admit_prompts(batch, self.waiting, budget)
        self._has_backlog = budget <= 0
        if may_admit and budget > 0 and self._free_rows and self.waiting:
            self._overtake_for_pages(batch, budget)

    def _overtake_for_pages(self, batch: ScheduledBatch, budget: int) -> None:
        """Short prompts take the pages that are too few for the first one.

        The room that they need may add up to half of its length, so that it does not starve.
        """
        first, share = next(iter(self.waiting)), min(budget, self.config.chunked_prefill_size // 2)
        if first.has_run:
            return  # its stream is paused
        for other in self.waiting.last_peers(first, _NUM_OVERTAKERS):
            room = min(other.request.max_length, len(other.tokens) + _USUAL_ANSWER_TOKENS)
            if first.num_overtaking_tokens + room <= len(first.tokens) // 2:
                share = self._admit_prompts(batch, [other], share, ahead_of=first)
                first.num_overtaking_tokens += room * (other.request.id in self.running)

    def _admit_prompts(
        self,
        batch: ScheduledBatch,
        sequences: Iterable[SequenceState],
        budget: int,
        ahead_of: SequenceState | None = None,
    ) -> int:
        """Starts waiting requests, and returns the budget that is left."""
        num_admitted = len(batch.new_requests)
        for sequence in sequences:
            if budget <= 0 or not self._free_rows:
                break
            if ahead_of and ahead_of.request.priority <= sequence.request.priority:
                num_affordable = budget // _token_cost(batch, len(sequence.tokens))
                # Much shorter than the first, or a batch's own prompts would take this share too.
                num_short = min(num_affordable, len(ahead_of.tokens) // 2)
                if not self.kv_cache.has_all_but(sequence, num_short):
                    continue
            if should_wait_for_prefix(sequence, self._prefilling, self.config):
                continue
            if not (request := self._admit(batch, sequence)):
                break
            budget -= sequence.num_biases // _BIASES_PER_TOKEN
            budget = self._schedule_chunk(batch, request, budget)
        for new_request in batch.new_requests[num_admitted:]:
            self.waiting.remove(new_request.id)
        return max(budget, 0)

    def _schedule_chunk(self, batch: ScheduledBatch, request: RunningRequest, budget: int) -> int:
        """Returns the budget that is left, which is none unless the prompt ends."""
        start, end = request.length_bound, self._chunk_end(batch, request, budget)
        if not self.kv_cache.allocate(request, end):
            return 0
        request.length_bound, request.last_step = end, batch.step
        request.num_outputs_in_flight += request.is_decoding
        tokens = request.sequence.tokens
        next_token = request.sequence.forced_token if request.is_decoding else tokens[end]
        is_forced = request.is_decoding and next_token is not None
        chunk = Chunk(request.row, start, tokens[start:end], next_token, is_forced)
        batch.prefills[request] = chunk
        return budget - (end - start) * _token_cost(batch, start) if request.is_decoding else 0

    def _chunk_end(self, batch: ScheduledBatch, request: RunningRequest, budget: int) -> int:
        start = request.length_bound
        return min(start + max(budget // _token_cost(batch, start), 1), request.prefill_end)

    def _admit(self, batch: ScheduledBatch, sequence: SequenceState) -> RunningRequest | None:
        """Starts a waiting request, if there are enough pages. The caller dequeues it."""
        # Without some room for the others to grow, the new request would be preempted at once.
        headroom = len(self.running) * self.config.pages_for(batch.shape.lookahead)
        if not (request := self.kv_cache.admit(sequence, self._free_rows[-1], headroom)):
            return None
        self._free_rows.pop()
        last = next(reversed(self.running.values()), request)
        self.running[sequence.request.id] = request
        if request.priority < last.priority:
            self.running = dict(sorted(self.running.items(), key=lambda item: item[1].priority))
        insort(self._prefilling, request, key=lambda each: each.priority)
        self._features.add(sequence.request, 1)
        self._catch_up.on_admit(request, self.kv_cache.host.copies.loads)
        if not sequence.has_run:
            sequence.num_cached_tokens = request.length_bound
        pages = self.training.recorder.start(request, self._group) if self.training else None
        batch.new_requests.append(sequence.as_new_request(request.row, feature_pages=pages))
        return request

    def _preempt(self, request: RunningRequest) -> RunningRequest:
        self._requeue(request)
        self._num_preemptions += 1
        return request

    def _requeue(self, request: RunningRequest) -> None:
        self._stop_running(request)
        self.waiting.add(request.sequence, goes_first=True)

    def _stop_running(self, request: RunningRequest) -> None:
        request.has_ended = True
        del self.running[request.sequence.request.id]
        if request in self._prefilling:
            self._prefilling.remove(request)
        self._free_rows.append(request.row)
        self._features.add(request.sequence.request, -1)
        self._catch_up.on_end(request)
        if self.training:
            self.training.recorder.stop(request)
        self.kv_cache.free(request)

    def _commit_tokens(
        self, request: RunningRequest, accepted: list[int], num_drafts: int = 0
    ) -> EngineCoreOutput:
        request.num_outputs_in_flight -= 1
        output = request.sequence.commit(accepted, num_drafts)
        self._num_output_tokens += len(output.tokens)
        self._commit_kv(request, len(request.sequence.tokens) - 1)  # the last token has no KV yet
        if output.finish_reason:
            self.finish(output.id)
        elif request.sequence.forced_token is not None:  # only a prefill can end with one
            self._requeue(request)
        return output

    def _commit_kv(self, request: RunningRequest, num_tokens: int) -> None:
        if cached := self.kv_cache.commit(request, num_tokens):
            self._catch_up.on_cached(request, cached)
            if self.training:
                self.training.recorder.on_cached(request, cached)

    def _commit_logprobs_and_failures(
        self, batch: ScheduledBatch, result: StepResult
    ) -> list[EngineCoreOutput]:
        outputs = []
        for request in (r for r in (*batch.decodes, *batch.prefills) if not r.has_ended):
            request.sequence.logprobs += result.logprobs.get(request.row, [])
            if reason := result.failures.get(request.row):
                outputs.append(request.sequence.fail(reason))
                self.finish(request.sequence.request.id)
        return outputs


def _token_cost(batch: ScheduledBatch, position: int) -> int:
    """Decodes wait for a chunk, so it is shorter deep in a prompt, where tokens cost more."""
    return 1 + position // _KEYS_PER_TOKEN if batch.decodes else 1


def _next_microbatch(ready: list[RunningRequest], step: int) -> list[RunningRequest]:
    """The share of `ready` that has waited longest. Steps in flight are still being drafted."""
    drafted = [request for request in ready if request.last_step <= step - MAX_IN_FLIGHT]
    size = -(-len(ready) // MAX_IN_FLIGHT)
    chosen = set(sorted(drafted or ready, key=lambda request: request.last_step)[:size])
    return [request for request in ready if request in chosen]
