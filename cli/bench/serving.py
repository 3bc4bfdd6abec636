"""Online throughput: the prompts are streamed from any OpenAI-compatible server.

The client is bare aiohttp, since the `openai` package takes longer over a request than a server.
"""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.request import getproxies

import aiohttp
import msgspec
from tqdm import tqdm

from outrider.cli.bench.prompts import BenchPrompt
from outrider.cli.bench.runs import Run, plan_runs
from outrider.cli.bench.timing import Row, Timing, result_row, summarize
from outrider.cluster.core.gc_freeze import frozen_heap
from outrider.configs.bench import BenchSettings
from outrider.configs.errors import OutriderError

TOKEN_IDS = range(1000, 30_000)  # ordinary tokens in any real vocabulary
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=600)
_WARM_UP_TOKENS = 16


def bench_remotely(
    url: str, prompts: Sequence[BenchPrompt], settings: BenchSettings
) -> Iterator[Row]:
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    for run in plan_runs(prompts, settings, TOKEN_IDS):
        try:
            yield asyncio.run(measure(root, run))
        except OutriderError as error:
            raise OutriderError(f"{url} failed: {error}") from None
        except Exception as error:  # the HTTP library's, or any that a malformed reply causes
            raise OutriderError(f"{url} failed: {type(error).__name__}: {error}") from None


def connect(root: str) -> aiohttp.ClientSession:
    key = os.environ.get("OPENAI_API_KEY", "").strip() or "none"
    return aiohttp.ClientSession(
        f"{root}/",
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
        timeout=_TIMEOUT,
        trust_env=bool(getproxies()),  # it sends every request through two threads
    )


async def measure(root: str, run: Run) -> Row:
    async with connect(root) as session:
        model, *_ = run.settings.served_model_names or [await _first_model(session)]
        warm_up = run.primer or (run.prompts[0][-8:] if run.kind else "Warm up.")
        num_tokens = min(run.settings.max_new_tokens, _WARM_UP_TOKENS)
        brief = run.settings.model_copy(update={"max_new_tokens": num_tokens})
        await _time_request(session, *_request(model, warm_up, 0, brief))
        before = await server_info(session)
        title = f"{run.concurrency} at once"
        with tqdm(
            total=len(run.prompts), desc=title, unit="prompt", leave=False, disable=None
        ) as bar:
            timings = await time_requests(session, model, run, bar.update)
        after = await server_info(session)
    if run.kind and (fewest := min(t.num_tokens for t in timings)) < run.settings.max_new_tokens:
        raise OutriderError(
            f"an answer ended after {fewest} of {run.settings.max_new_tokens} tokens. "
            f"The {run.kind} workload needs a longer context, or a server that takes ignore_eos"
        )
    tokens, steps = (
        after.get(name, 0) - before.get(name, 0)
        for name in ("num_output_tokens", "num_verify_steps")
    )
    summary, tokens_a_step = summarize(run.concurrency, timings), tokens / steps if steps else None
    is_simulated = bool(after.get("speculative_simulated_accept_length"))
    return result_row(root, run.kind, summary, tokens_a_step, is_simulated)


async def time_requests(
    session: aiohttp.ClientSession, model: str, run: Run, on_answer: Callable[[], object] = tuple
) -> list[Timing]:
    """Each of the run's streams sends its next request when the last one ends."""
    requests = [_request(model, p, seed, run.settings) for seed, p in enumerate(run.prompts)]
    unsent, timings = iter(requests), []

    async def send_in_turn() -> None:
        for request in unsent:
            timings.append(await _time_request(session, *request))
            on_answer()

    with frozen_heap():  # a full collection would pass for a pause of the server's
        await asyncio.gather(*(send_in_turn() for _ in range(run.concurrency)))
    return timings


def _request(
    model: str, prompt: BenchPrompt | list[int], seed: int, settings: BenchSettings
) -> tuple[str, bytes]:
    """Returns the route and the body."""
    is_chat = isinstance(prompt[0], dict)
    body = {
        "model": model,
        "messages" if is_chat else "prompt": prompt,
        "max_tokens": settings.max_new_tokens,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
        **({"ignore_eos": True} if settings.ignore_eos else {}),
    }
    return "v1/chat/completions" if is_chat else "v1/completions", msgspec.json.encode(body)


async def _time_request(session: aiohttp.ClientSession, route: str, body: bytes) -> Timing:
    timing, rest = Timing(), b""
    async with session.post(route, data=body) as response:
        await _check(response)
        async for data in response.content.iter_any():  # aiohttp limits the length of a line
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]"):
                    _record(msgspec.json.decode(line.removeprefix(b"data:")), timing)
    if not (timing.num_tokens and timing.arrivals):
        raise OutriderError("a stream ended without its usage, so tokens cannot be counted")
    return timing


def _record(chunk: dict[str, Any], timing: Timing) -> None:
    if "error" in chunk:
        raise OutriderError(chunk["error"])
    for choice in chunk.get("choices") or ():
        # Reasoning and tool calls are tokens too, whatever a server names their fields.
        outputs = [value for name, value in (choice.get("delta") or {}).items() if name != "role"]
        if any(outputs) or choice.get("text") or choice.get("finish_reason"):
            timing.mark()
    if usage := chunk.get("usage"):
        timing.num_tokens = usage["completion_tokens"]


async def _first_model(session: aiohttp.ClientSession) -> str:
    async with session.get("v1/models") as response:
        await _check(response)
        return (await response.json())["data"][0]["id"]


async def server_info(session: aiohttp.ClientSession) -> dict[str, Any]:
    """Only Outrider's has counts of tokens and steps."""
    async with session.get("server_info") as response:
        is_json = response.ok and response.content_type == "application/json"
        return await response.json() if is_json else {}


async def _check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise OutriderError(f"status {response.status}: {(await response.text())[:500]}")
