"""Lets requests that arrive together compute a shared prefix once: the first does, and others wait.

Waiting costs two steps, and then the prefix cache has the pages, which the requests also share.
"""

from collections.abc import Iterable

from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.request import RunningRequest, SequenceState

_MIN_SHARED_TOKENS = 128


def should_wait_for_prefix(
    sequence: SequenceState, prefilling: Iterable[RunningRequest], config: SchedulerConfig
) -> bool:
    """Whether one of `prefilling` is about to cache a good part of the sequence's prompt.

    It runs in every step, so it compares only their first tokens and the next that the other will
    cache. A wrong guess only makes the sequence wait for a prompt that came before it.
    """
    size = config.pages_for(_MIN_SHARED_TOKENS) * config.page_size + 1  # as in a page's hash
    usable, tokens = sequence.max_cached_tokens + 1, sequence.tokens
    if not config.enable_prefix_cache or usable < size:
        return False
    for other in prefilling:
        if other.priority > sequence.request.priority:
            continue  # other prompts may overtake it for any length of time
        start, theirs = other.num_cached_pages * config.page_size, other.sequence.tokens
        will_cache = other.may_cache and start + size <= min(other.prefill_end, usable)
        parts = (slice(size), slice(start, start + size))
        is_visible = other.sequence.request.cache_salt == sequence.request.cache_salt
        if will_cache and is_visible and all(theirs[part] == tokens[part] for part in parts):
            return True
    return False
