"""The requests behind each row of results: a prompt file's, or a workload's random tokens."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outrider.configs.bench import BenchSettings
from outrider.configs.workload import KINDS, Workload

_MIN_REQUESTS = 3  # so that a lone stream has a median


class Run(NamedTuple):
    concurrency: int
    prompts: list
    settings: BenchSettings
    kind: str | None = None  # of a workload
    primer: list[int] | None = None  # a prompt that goes first, untimed, to cache a shared prefix


def plan_runs(prompts: Sequence, settings: BenchSettings, token_ids: range) -> Iterator[Run]:
    for workload in settings.workloads or ():
        yield random_run(workload, settings, token_ids)
    for concurrency in settings.concurrency if prompts else ():
        yield Run(concurrency, repeated(prompts, concurrency), settings)


def repeated(prompts: Sequence, concurrency: int) -> list:
    """Repeats the prompts until there are at least four for each concurrent request."""
    return list(prompts) * -(-4 * concurrency // len(prompts))


def random_run(workload: Workload, settings: BenchSettings, token_ids: range) -> Run:
    """The tokens are unseeded, so that a second run cannot hit a server's prefix cache."""
    sizes = KINDS[workload.kind]
    prefix = random.choices(token_ids, k=sizes.num_shared_tokens)
    num_requests = max(workload.num_streams * sizes.requests_per_stream, _MIN_REQUESTS)
    primer, *prompts = (
        prefix + random.choices(token_ids, k=sizes.num_own_tokens) for _ in range(1 + num_requests)
    )
    lengths = {"max_new_tokens": sizes.num_new_tokens, "ignore_eos": True}
    settings = settings.model_copy(update=lengths)
    return Run(workload.num_streams, prompts, settings, workload.kind, primer if prefix else None)
