"""A model of a rank, which checks all that it would read from a cache."""

from collections import Counter
from itertools import dropwhile

from outrider.configs.cache_kind import CacheKind
from outrider.workers.messages import (
    SCRATCH_PAGE,
    StepResult,
    StepSize,
)

FULL, WINDOW, RECURRENT = CacheKind
STOP, THINK, END_THINK = 0, 1, 2
BLANKS = frozenset(range(3, 38))  # many, or few outputs would begin to think


def next_token(text, seed):
    return hash((*text, seed % 2)) % 40


def is_out_of_budget(budget, output):
    if budget.start_tokens:
        opening, *output = [*dropwhile(BLANKS.__contains__, output)] or [None]
        if opening != THINK:
            return False
    return len(output) == budget.num_tokens and END_THINK not in output


def solo_run(request):
    text, budget = list(request.prompt), request.thinking_budget
    while len(text) < request.max_length:
        is_forced = budget and is_out_of_budget(budget, text[len(request.prompt) :])
        text.append(END_THINK if is_forced else next_token(text, request.sampling.seed))
        if text[-1] in request.stop_token_ids:
            break
    return text[len(request.prompt) :]


class ModelRank:
    """A slot holds the text that its entry depends on: the prefix and, for the draft, one more."""

    def __init__(self, config, rng):
        self.config, self.rng = config, rng
        self.slots, self.tables, self.seeds, self.texts = {}, {}, {}, {}
        self.filters, self.drafted, self.has_stale_draft = {}, {}, {}
        self.window_slots, self.window_tables = {}, {}
        self.states, self.state_tables, self.num_state_hits = {}, {}, 0
        self.grammars, self.compiling = {}, []
        self.salts, self.slot_salts = {}, {}  # by request id or row, and by slot
        self.host, self.num_loads = {}, Counter()

    def run(self, plan):
        self.shape = plan.shape
        for request_id in plan.finished_grammars:
            del self.grammars[request_id]
        assert not self.grammars.keys() & plan.new_grammars.keys()  # none is sent twice
        self.grammars |= plan.new_grammars
        assert len(self.grammars) <= self.config.max_running_requests + 1
        self.compiling += plan.new_grammars
        num_compiled = self.rng.randrange(2)
        compiled, self.compiling = self.compiling[:num_compiled], self.compiling[num_compiled:]
        for new in plan.new_requests:
            if new.logits_params:
                assert (self.grammars[new.id], new.logits_params.grammar) == (f"of {new.id}", None)
            self.seeds[new.row], self.tables[new.row] = new.sampling.seed, []
            self.texts[new.row], self.filters[new.row] = None, new.sampling.filters
            self.window_tables[new.row], self.salts[new.row] = {}, self.salts[new.id]
        for kind in plan.new_pages.keys() & {FULL, WINDOW}:
            pages = (page for new_pages in plan.new_pages[kind] for page in new_pages.pages)
            assert all(SCRATCH_PAGE < page <= self.config.num_pages[kind] for page in pages)
        for new_pages in plan.new_pages.get(WINDOW, ()):
            self.window_tables[new_pages.row].update(enumerate(new_pages.pages, new_pages.start))
        for new_pages in plan.new_pages.get(FULL, ()):
            assert new_pages.start == len(self.tables[new_pages.row])
            self.tables[new_pages.row] += new_pages.pages
        for kind, copies in plan.host_copies.items():
            for host_page, page in copies.offloads.items():
                assert 0 <= host_page < self.config.num_host_pages[kind]
                self.host[kind, host_page] = [
                    cache.get(key) for cache, key in self._entries(kind, page)
                ]
        for new_pages in plan.new_pages.get(RECURRENT, ()):
            assert all(0 <= slot <= self.config.num_pages[RECURRENT] for slot in new_pages.pages)
            table = self.state_tables.setdefault(
                new_pages.row, {}
            )  # it keeps older requests' slots
            table.update(enumerate(new_pages.pages, new_pages.start))
            if new_pages.copy_of:
                self.states[new_pages.pages[0]] = self.states[new_pages.copy_of]
                self.num_state_hits += 1
        for kind, copies in plan.host_copies.items():
            self.num_loads[f"{kind} from the host"] += len(copies.loads)
            for page, host_page in copies.loads.items():
                saved = zip(self._entries(kind, page), self.host[kind, host_page], strict=True)
                for (cache, key), value in saved:
                    cache[key] = value
        rows = plan.tree_rows + [chunk.row for chunk in plan.chunks]
        assert len(set(rows)) == len(rows)
        assert max(rows, default=0) < self.config.max_running_requests
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.config.chunked_prefill_size

        assert all(StepSize.covering(plan.sizes).holds(size) for size in plan.sizes)
        assert not plan.sizes or plan.size in plan.sizes
        assert all(self.filters[row] <= plan.filters for row in rows)

        self.stale_rows = {row for row in plan.tree_rows if self.has_stale_draft[row]}
        assert (
            sum(catch_up.length for catch_up in plan.catch_ups) <= self.config.chunked_prefill_size
        )
        for catch_up in plan.catch_ups:
            assert self.slots[self._slot(catch_up.row, catch_up.start)][-2] == catch_up.first_token
            self._draft(catch_up.row, catch_up.start, catch_up.length)
        accepted = [self._decode(row) for row in plan.tree_rows]
        chunk_tokens = [self._prefill(chunk) for chunk in plan.chunks]
        result = StepResult(plan.step, accepted, chunk_tokens, compiled_grammars=tuple(compiled))
        for row in rows:
            text = self.texts[row]
            for index in range(len(text) - 1):
                assert self.slots[self._slot(row, index)] == text[: index + 2]
                assert self.slot_salts[self._slot(row, index)] == self.salts[row]
            self.has_stale_draft[row] = not self._is_drafted(row, len(text) - 1)
        return result

    def _entries(self, kind, page):
        if kind is RECURRENT:
            return [(self.states, page)]
        caches = (
            [self.slots, self.slot_salts, self.drafted] if kind is FULL else [self.window_slots]
        )
        return [(cache, (page, n)) for cache in caches for n in range(self.config.page_size)]

    def _decode(self, row):
        text, start = self.texts[row], len(self.texts[row])
        for _ in range(self.rng.randint(1, self.shape.max_accept_length)):
            text += (next_token(text, self.seeds[row]),)
        self._write(row, start - 1, text, self.shape.lookahead)
        self._attend_in_window(row, start - 1, text, self.shape.size)
        self._recur(row, start - 1, text[:-1])
        return list(text[start:])

    def _prefill(self, chunk):
        prefix = self.slots[self._slot(chunk.row, chunk.start - 1)] if chunk.start else ()
        assert prefix[chunk.start :] in ((), tuple(chunk.tokens[:1]))
        text = (*prefix[: chunk.start], *chunk.tokens)
        last = (
            next_token(text, self.seeds[chunk.row])
            if chunk.next_token is None
            else chunk.next_token
        )
        self._write(
            chunk.row, chunk.start, (*text, last), len(chunk.tokens) + self.shape.num_draft_slots
        )
        self._attend_in_window(chunk.row, chunk.start, text, len(chunk.tokens))
        self._recur(chunk.row, chunk.start, text)
        return last

    def _recur(self, row, start, text):
        """A state is the text that it has read."""
        if interval := self.config.snapshot_interval:
            table = self.state_tables[row]
            assert table[0] != SCRATCH_PAGE
            assert start == 0 or self.states[table[0]] == text[:start]
            for column in range(start // interval + 1, len(text) // interval + 1):
                self.states[table[column]] = text[: column * interval]
            self.states[table[0]] = text

    def _attend_in_window(self, row, start, text, count):
        if not self.config.window:
            return
        for index in range(max(start - self.config.window + 1, 0), start + count):
            page, offset = divmod(index, self.config.page_size)
            slot = self.window_tables[row][page], offset
            if index >= start:
                self.window_slots[slot] = text[: index + 1] if index < len(text) else None
            else:
                assert self.window_slots[slot] == text[: index + 1]

    def _write(self, row, start, text, lookahead):
        self.texts[row] = text
        for index in range(start, start + lookahead):
            self.slot_salts[self._slot(row, index)] = self.salts[row]
            self.slots[self._slot(row, index)] = (
                text[: index + 2] if index < len(text) - 1 else None
            )

        if self.shape.depth or not self.config.draft_can_fall_behind:
            self._draft(row, start, lookahead)
        else:
            self.drafted |= {self._slot(row, start + n): None for n in range(lookahead)}

    def _draft(self, row, start, length):
        """A draft entry is good only if all before it were when it was written."""
        is_good = self._is_drafted(row, start)
        for slot in (self._slot(row, start + n) for n in range(length)):
            self.drafted[slot] = self.slots.get(slot) if is_good else None

    def _is_drafted(self, row, length):
        slots = (self._slot(row, index) for index in range(length))
        return all(self.drafted.get(slot) == self.slots[slot] for slot in slots)

    def _slot(self, row, index):
        page, offset = divmod(index, self.config.page_size)
        return self.tables[row][page], offset
