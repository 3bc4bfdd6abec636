"""Online throughput: the prompts are streamed from any OpenAI-compatible server."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import openai
from tqdm import tqdm

from outrider.cli.bench.prompts import BenchPrompt
from outrider.cli.bench.timing import Row, Timing, summarize, workload
from outrider.configs.bench import BenchSettings
from outrider.configs.errors import OutriderError


def bench_remotely(
    url: str, prompts: Sequence[BenchPrompt], settings: BenchSettings
) -> Iterator[Row]:
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    for concurrency in settings.concurrency:
        try:
            yield asyncio.run(_run(root, prompts, concurrency, settings))
        except Exception as error:  # the HTTP library's, or any that a malformed reply causes
            raise OutriderError(f"{url} failed: {type(error).__name__}: {error}") from None


async def _run(
    root: str, prompts: Sequence[BenchPrompt], concurrency: int, settings: BenchSettings
) -> Row:
    key = os.environ.get("OPENAI_API_KEY", "").strip() or "none"
    async with openai.AsyncOpenAI(base_url=f"{root}/v1", api_key=key, max_retries=0) as client:
        model, *_ = settings.served_model_names or [(await client.models.list()).data[0].id]
        await _time_request(client, model, "Warm up.", 0, settings)
        work = workload(prompts, concurrency)
        unsent, timings = enumerate(work), []

        async def send_in_turn() -> None:
            for seed, prompt in unsent:
                timings.append(await _time_request(client, model, prompt, seed, settings))
                bar.update()

        before = await _server_counters(client, root)
        with tqdm(
            total=len(work), desc=f"{concurrency} at once", unit="prompt", leave=False
        ) as bar:
            await asyncio.gather(*(send_in_turn() for _ in range(concurrency)))
        after = await _server_counters(client, root)
    tokens, steps = after[0] - before[0], after[1] - before[1]
    return summarize(root, concurrency, timings, tokens / steps if steps else None)


async def _time_request(
    client: openai.AsyncOpenAI, model: str, prompt: BenchPrompt, seed: int, settings: BenchSettings
) -> Timing:
    request: dict[str, Any] = {
        "model": model,
        "max_tokens": settings.max_new_tokens,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
        "extra_body": {"ignore_eos": True} if settings.ignore_eos else None,
    }
    route: Any = client.completions if isinstance(prompt, str) else client.chat.completions
    request["prompt" if isinstance(prompt, str) else "messages"] = prompt

    timing = Timing()
    # Raw lines, because the client's object for each chunk would make it the bottleneck.
    async with route.with_streaming_response.create(**request) as response:
        async for line in response.iter_lines():
            if line.startswith("data:") and not line.endswith("[DONE]"):
                _record(msgspec.json.decode(line.removeprefix("data:")), timing)
    if not timing.num_tokens:
        raise openai.OpenAIError("a stream ended without its usage, so tokens cannot be counted")
    return timing


def _record(chunk: dict[str, Any], timing: Timing) -> None:
    if "error" in chunk:
        raise openai.OpenAIError(chunk["error"])
    for choice in chunk.get("choices") or ():
        # Reasoning and tool calls are tokens too, whatever a server names their fields.
        outputs = [value for name, value in (choice.get("delta") or {}).items() if name != "role"]
        if any(outputs) or choice.get("text") or choice.get("finish_reason"):
            timing.mark()
    if usage := chunk.get("usage"):
        timing.num_tokens = usage["completion_tokens"]


async def _server_counters(client: openai.AsyncOpenAI, root: str) -> tuple[int, int]:
    """Returns the server's output tokens and verify steps so far. Only Outrider reports them."""
    try:
        info: Any = await client.get(f"{root}/server_info", cast_to=object)
        return info["num_output_tokens"], info["num_verify_steps"]
    except (openai.APIStatusError, KeyError, TypeError):
        return 0, 0
