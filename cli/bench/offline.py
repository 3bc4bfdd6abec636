"""Offline throughput: the prompts run through an engine in this process."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from outrider.cli.bench.prompts import BenchPrompt
from outrider.cli.bench.runs import plan_runs
from outrider.cli.bench.timing import Row, Timing, result_row, summarize
from outrider.cluster.core.gc_freeze import frozen_heap
from outrider.cluster.core.inproc_client import InprocClient
from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.configs.bench import BenchSettings
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError, RequestError
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.workload import KINDS
from outrider.workers.profiling.roofline import memory_in_use


def bench_locally(
    config: EngineConfig, prompts: Sequence[BenchPrompt], settings: BenchSettings
) -> Iterator[Row]:
    _check_workloads_fit(settings, config.context_length, "the model's context")
    client = InprocClient(config)
    _check_workloads_fit(settings, client.input_processor.max_length, "the KV cache")
    encoded = encode_all(client.input_processor, prompts)
    answer(client, encoded[:1] or [[0]], 1, settings)  # warms up
    is_simulated = bool(settings.speculative_simulated_accept_length)
    for run in plan_runs(encoded, settings, range(config.model.vocab_size)):
        client.reset()  # so that no run hits the prefix cache of an earlier one
        if run.primer:
            answer(client, [run.primer], 1, run.settings)
        before = client.core.coordinator.counts()
        timings = answer(client, run.prompts, run.concurrency, run.settings)
        after = client.core.coordinator.counts()
        tokens = after.num_output_tokens - before.num_output_tokens
        steps = after.num_verify_steps - before.num_verify_steps
        summary, memory = summarize(run.concurrency, timings), memory_in_use(config)
        tokens_a_step = tokens / steps if steps else None
        yield result_row("Outrider", run.kind, summary, tokens_a_step, is_simulated, memory)
    if settings.with_transformers:
        timings = _answer_with_transformers(config, encoded, settings)
        yield result_row("transformers", None, summarize(1, timings))


def _check_workloads_fit(settings: BenchSettings, max_length: int, limit: str) -> None:
    for kind, _ in settings.workloads or ():
        if (length := KINDS[kind].length) > max_length:
            raise ConfigError(
                f"a request of the {kind} workload has {length} tokens, "
                f"and {limit} holds {max_length}"
            )


def encode_all(input_processor: InputProcessor, prompts: Sequence[BenchPrompt]) -> list[list[int]]:
    tokenizer, encoded = input_processor.tokenizer, []
    for number, prompt in enumerate(prompts, 1):
        try:
            text_or_ids = prompt if isinstance(prompt, str) else tokenizer.encode_chat(prompt)
            encoded.append(input_processor.encode(text_or_ids))
        except RequestError as error:
            raise ConfigError(f"prompt {number} of --prompts: {error}") from None
    return encoded


@frozen_heap()  # as in the server
def answer(
    client: InprocClient, prompts: Sequence[list[int]], concurrency: int, settings: BenchSettings
) -> list[Timing]:
    """Runs the prompts, `concurrency` at a time, and returns each request's timing."""
    shared = settings.model_dump(include=set(SamplingParams.model_fields))
    unsent, timings, num_running = deque(prompts), dict[str, Timing](), 0
    with tqdm(
        total=len(prompts), desc=f"{concurrency} at once", unit="prompt", leave=False, disable=None
    ) as bar:
        while unsent or not client.core.is_idle:
            while unsent and num_running < concurrency:
                params = SamplingParams(**shared, sampling_seed=len(timings))
                state = client.input_processor.process(unsent.popleft(), params)
                timings[state.request.id], num_running = Timing(), num_running + 1
                client.add_request(state)
            for state in client.step():
                timing = timings[state.request.id]
                timing.mark()
                if state.finish_reason:
                    timing.num_tokens, num_running = len(state.tokens), num_running - 1
                    bar.update()
    return list(timings.values())


class _Streamer:
    """Times transformers' `generate`, which calls `put` with the prompt and then each token."""

    def __init__(self) -> None:
        self.timing = Timing(num_tokens=-1)

    def put(self, _: Any) -> None:
        self.timing.num_tokens += 1
        if self.timing.num_tokens:
            self.timing.mark()

    def end(self) -> None:
        pass


def _answer_with_transformers(
    config: EngineConfig, prompts: Sequence[list[int]], settings: BenchSettings
) -> list[Timing]:
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(config.folder, dtype=config.dtype)
    model.to(config.device)
    options: dict[str, Any] = {"max_new_tokens": settings.max_new_tokens, "do_sample": False}
    if settings.temperature:
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
        options |= sampling | {"do_sample": True}
    if settings.ignore_eos:
        options["eos_token_id"] = None

    timings = []
    for prompt in tqdm([prompts[0], *prompts], desc="transformers", unit="prompt", leave=False):
        tokens, streamer = torch.tensor([prompt], device=config.device), _Streamer()
        model.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=streamer, **options)
        timings.append(streamer.timing)
    return timings[1:]  # the first warmed up
