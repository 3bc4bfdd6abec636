"""KV cache sizing: how many pages fit beside the weights, the graphs and the largest step."""

import logging
from collections.abc import Mapping
from functools import partial

import psutil
import torch

from outrider.configs.cache_kind import CacheKind, num_reserved_states
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError
from outrider.configs.speculative.tree_shape import MAX_IN_FLIGHT
from outrider.workers.distributed.groups import Group
from outrider.workers.messages import Capacity

logger = logging.getLogger(__name__)

GIB = 2**30
_MAX_POOL_TOKENS = 2**24
_MAX_HOST_PAGES = 2**30
# A CPU's memory is shared with everything else, and the prefix cache would fill all it was given.
_DEFAULT_CPU_POOL_BYTES = GIB
_MIN_TYPICAL_TOKENS = 1024  # of a request, for dividing memory between the two KV pools


def memory_bytes(device: torch.device, local_world_size: int) -> int:
    """All of a rank's memory. Ranks on CPUs share their cluster node's."""
    if device.type == "cpu":
        return psutil.virtual_memory().total // local_world_size
    return torch.cuda.mem_get_info(device)[1]


def free_bytes(device: torch.device, local_world_size: int) -> int:
    """The part of `memory_bytes` that a rank may still use."""
    if device.type == "cpu":
        return psutil.virtual_memory().available // local_world_size
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def fit_pools(
    config: EngineConfig,
    world: Group,
    total_bytes: int,
    weight_bytes: int,
    work_bytes: int,
    page_bytes: Mapping[CacheKind, int],  # of one page of each cache group
) -> Capacity:
    """Sizes every pool, so that a request of `max_length` has room for its trees as well."""
    settings, lookahead = config.settings, config.tree_shapes.inflight_lookahead
    page_size, fraction = settings.page_size, settings.mem_fraction_static
    full, windowed = page_bytes[CacheKind.FULL], page_bytes.get(CacheKind.SLIDING_WINDOW, 0)
    token_bytes = max((full + windowed) // page_size, 1)
    fixed_bytes = weight_bytes + work_bytes + sum(page_bytes.values())  # with the scratch pages
    spare_bytes = int(fraction * total_bytes) - fixed_bytes

    max_tokens = min(settings.max_total_tokens or _MAX_POOL_TOKENS, _MAX_POOL_TOKENS)
    if _has_default_cpu_pools(config):
        default_tokens = max(_DEFAULT_CPU_POOL_BYTES // token_bytes, config.context_length)
        max_tokens = min(default_tokens, max_tokens)
    own = {}
    if CacheKind.RECURRENT in page_bytes:
        state_bytes = max(page_bytes[CacheKind.RECURRENT], 1)  # a dedicated draft has no states
        own[CacheKind.RECURRENT] = _num_states(config, spare_bytes, state_bytes, max_tokens, full)
        spare_bytes -= own[CacheKind.RECURRENT] * page_bytes[CacheKind.RECURRENT]
    own[CacheKind.FULL], own[CacheKind.SLIDING_WINDOW] = _split_kv_pools(
        config, spare_bytes, full, windowed, max_tokens
    )
    # Page numbers are shared, so the rank with the least room decides.
    num_pages = {kind: world.minimum(own[kind], torch.device(config.device)) for kind in page_bytes}

    max_length = num_pages[CacheKind.FULL] * page_size - lookahead
    max_length = min(max_length, max_tokens, config.context_length)
    if max_length < 2 or min(num_pages.values()) < 1:
        needed = fixed_bytes + (config.context_length + lookahead) * token_bytes
        needed += page_bytes.get(CacheKind.RECURRENT, 0) * (settings.max_mamba_cache_size or 1)
        remedy = how_to_shrink_steps(config)
        if settings.speculative_online_training:  # which is counted with the largest step
            remedy += ", or --speculative-online-training-memory-share"
        raise ConfigError(
            f"no room for KV: --mem-fraction-static {fraction} allows "
            f"{fraction * total_bytes / GIB:.2f} of {total_bytes / GIB:.2f} GiB, the weights take "
            f"{weight_bytes / GIB:.2f} and the largest step {work_bytes / GIB:.2f}. "
            f"One full context would fit in {needed / GIB:.2f} GiB. "
            f"Raise that flag, or {remedy}"
        )
    if max_length < config.context_length and world.rank == 0:
        logger.warning("The KV pool limits a request to %d tokens", max_length)
    if (num_states := num_pages.get(CacheKind.RECURRENT)) and world.rank == 0:
        most = num_states - num_reserved_states(num_states, not settings.disable_radix_cache)
        if most < config.max_running_requests:
            logger.warning("The pool of recurrent states limits a batch to %d requests", most)
    return Capacity(num_pages, max_length)


def fit_host_pools(
    config: EngineConfig,
    world: Group,
    local_world_size: int,
    num_pages: Mapping[CacheKind, int],
    page_bytes: Mapping[CacheKind, int],
) -> dict[CacheKind, int]:
    """Each group's pages in host memory, in the proportions of those on the device."""
    settings, device = config.settings, torch.device(config.device)
    device_bytes = max(sum(num_pages[kind] * page_bytes[kind] for kind in num_pages), 1)
    ratio = settings.hicache_size * 1e9 / device_bytes or settings.hicache_ratio
    own = {kind: min(int(ratio * count), _MAX_HOST_PAGES) for kind, count in num_pages.items()}
    counts = {kind: world.minimum(count, device) for kind, count in own.items()}
    needed = sum(counts[kind] * page_bytes[kind] for kind in counts)
    available = psutil.virtual_memory().available // local_world_size
    # A collective, so that no rank allocates before all have looked.
    if not world.minimum(int(needed <= available), device):
        raise ConfigError(
            f"the host cache does not fit every node: a rank would take {needed / 1e9:.1f} GB, and "
            f"has {available / 1e9:.1f} here. Lower --hicache-size or --hicache-ratio"
        )
    return counts


def _has_default_cpu_pools(config: EngineConfig) -> bool:
    settings = config.settings
    is_sized = settings.max_total_tokens or "mem_fraction_static" in settings.model_fields_set
    return config.device == "cpu" and not is_sized


def _num_states(
    config: EngineConfig, room: int, state_bytes: int, max_tokens: int, kv_page_bytes: int
) -> int:
    """The recurrent group's slots: its share of `room`, and whatever the KV pool has no use for."""
    settings, max_running = config.settings, config.max_running_requests
    if settings.max_mamba_cache_size:
        return -(-settings.max_mamba_cache_size // config.topology.attn_dp_size)
    share = int(room * settings.mamba_full_memory_ratio / (1 + settings.mamba_full_memory_ratio))
    most_kv_bytes = _pages_for(config, max_tokens) * kv_page_bytes
    count = max(max(share, room - most_kv_bytes) // state_bytes, min(room // state_bytes, 1))
    if _has_default_cpu_pools(config):
        count = min(count, max(_DEFAULT_CPU_POOL_BYTES // state_bytes, max_running))
    # A snapshot is of use only while the KV before it is cached too.
    return min(count, 2 * max_running + max_tokens // config.page_size_of(CacheKind.RECURRENT))


def _pages_for(config: EngineConfig, num_tokens: int) -> int:
    return -(-(num_tokens + config.tree_shapes.inflight_lookahead) // config.settings.page_size)


def _split_kv_pools(
    config: EngineConfig, room: int, main: int, windowed: int, max_tokens: int
) -> tuple[int, int]:
    """Returns the pages of the main pool and of the sliding-window pool.

    They share `room` bytes, and a page takes `main` or `windowed` bytes.
    """
    pages_for = partial(_pages_for, config)
    most, evenly = pages_for(max_tokens), room // max(main + windowed, 1)
    if not config.window:
        return min(most, evenly), 0
    # What one request needs: its window, which may straddle a page, and its chunks in flight.
    least = pages_for(config.window + MAX_IN_FLIGHT * config.chunked_prefill_size) + 1
    if evenly <= least:
        return (min(most, evenly),) * 2
    ratio, main = config.settings.swa_full_tokens_ratio, max(main, 1)
    # By default, the split is right for requests of two windows' length, unless that is very short.
    default_ratio = config.window / max(2 * config.window, _MIN_TYPICAL_TOKENS)
    num_pages = int(room / (main + (ratio or default_ratio) * windowed))
    # Where nearly every layer has a window, long requests cost the main pool almost nothing.
    num_pages = max(num_pages, pages_for(config.context_length), room // 10 // main)
    num_pages = min(num_pages, most, (room - least * windowed) // main)
    wanted = max(int(ratio * num_pages), least) if ratio else num_pages
    fitting = (room - num_pages * main) // windowed if windowed else num_pages
    return num_pages, min(wanted, num_pages, fitting)


def how_to_shrink_steps(config: EngineConfig) -> str:
    flags = config.effective_settings()
    return (
        f"lower --max-running-requests (now {flags['max_running_requests']}), "
        f"--speculative-num-draft-tokens (now {config.tree_shapes.largest.size}) "
        f"or --chunked-prefill-size (now {flags['chunked_prefill_size']})"
    )
