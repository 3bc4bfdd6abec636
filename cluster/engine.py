"""`Engine`: offline generation from Python, with the server's engine core and without Ray."""

import gc
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any, Self, get_args

import torch
from msgspec.structs import replace
from tqdm import tqdm

from outrider.cluster.core.inproc_client import InprocClient
from outrider.cluster.core.inproc_weights import update_from_tensors, update_weights
from outrider.cluster.frontend.chat_messages import Message
from outrider.cluster.frontend.generate_args import (
    GenerateArgs,
    SamplingParamsLike,
    as_batch,
    without_arrays,
)
from outrider.cluster.frontend.meta_info import generate_result
from outrider.cluster.frontend.output_processor import RequestState
from outrider.configs.engine import resolve
from outrider.configs.errors import OutriderError, RequestError
from outrider.configs.settings import Settings
from outrider.configs.topology import require_one_local_replica
from outrider.workers import control
from outrider.workers.model_loader import detect_hardware


class Engine:
    """Takes the flags of `outrider serve` as keywords, as in `Engine(model_path=..., dtype=...)`.

    One thread may use it at a time.
    """

    def __init__(self, **settings: Any) -> None:
        parsed = Settings.parse(settings)
        require_one_local_replica(parsed)
        self._open_client: InprocClient | None = InprocClient(resolve(parsed, detect_hardware()))
        self._num_batches = 0  # that have started

    @property
    def _client(self) -> InprocClient:
        if self._open_client is None:
            raise OutriderError("this engine has been shut down")
        return self._open_client

    @property
    def has_chat_template(self) -> bool:
        return self._client.input_processor.tokenizer.has_chat_template

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: SamplingParamsLike | Sequence[SamplingParamsLike] = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        progress: bool = False,
        stream: bool = False,
        **return_params: Any,
    ) -> Any:
        """Returns a dict like `/generate`'s for one prompt, or a list of them for several.

        With `stream`, it returns an iterator, which gives a choice's dict each time that it grows.
        `return_params` is `return_logprob` and the like. Any list may be a NumPy array.
        """
        shape: Sequence[int] = getattr(input_ids, "shape", ())
        if prompt is None and len(shape) == 2 and not shape[0]:
            prompt, input_ids = [], None  # as a list, no rows would look like one empty prompt
        prompts = as_batch(*map(without_arrays, (prompt, input_ids)))
        args = GenerateArgs.parse(*prompts, *map(without_arrays, (sampling_params, return_params)))
        return self._answer(args, None, progress, stream)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParamsLike | Sequence[SamplingParamsLike] = None,
        *,
        progress: bool = False,
        stream: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **return_params: Any,
    ) -> Any:
        """Like `generate`, for one conversation or several, through the model's chat template."""
        if not isinstance(chat_template_kwargs, dict | None):
            raise RequestError("chat_template_kwargs must be one dict, for all the conversations")
        tools = without_arrays(tools)
        if not isinstance(tools, list | None) or not all(isinstance(t, dict) for t in tools or ()):
            raise RequestError("tools must be one list of dicts, for all the conversations")
        options = {
            "tools": tools,
            "template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        chats = without_arrays(messages)
        is_batch = isinstance(chats, list) and (
            not chats or any(isinstance(c, list) for c in chats)
        )
        params = map(without_arrays, (sampling_params, return_params))
        args = GenerateArgs.parse(chats if is_batch else [chats], is_batch, *params)
        return self._answer(args, without_arrays(options), progress, stream)

    @property
    def weight_version(self) -> str:
        return self._client.core.status.version.name

    def flush_cache(self) -> None:
        self._between_batches().control(control.FlushCache())

    def train_draft(self, seconds: float = math.inf) -> dict[str, float]:
        """Gives online training idle time, or all that it can use. Returns its figures so far."""
        client, deadline = self._between_batches(), time.monotonic() + seconds
        if not (training := client.core.training):
            raise RequestError("train_draft needs speculative_online_training=True")
        client.settle()
        while client.core.can_train_draft and time.monotonic() < deadline:
            client.core.train_draft()
        return training.planner.stats.as_json()

    def pause_generation(self) -> None:
        """Brackets an update of several calls, so that a broken one leaves no mixture to serve."""
        client = self._between_batches()
        if client.paused_version is None:
            client.paused_version = client.core.status.version.number

    def continue_generation(self) -> None:
        self._client.paused_version = None

    def update_weight_version(self, new_version: str) -> None:
        """Renames the weights' version."""
        client = self._between_batches()
        client.control(control.Commit(replace(client.core.status.version, name=str(new_version))))

    def update_weights_from_tensor(
        self,
        named_tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
        *,
        weight_version: str | None = None,
        selector: control.Selector = "all",
    ) -> None:
        """Loads some or all tensors in place. They are whole, and have a checkpoint's names."""
        arguments = (dict(named_tensors), _checked(selector), weight_version)
        update_from_tensors(self._between_batches(), *arguments)

    def update_weights_from_disk(
        self,
        model_path: str | PathLike[str],
        *,
        weight_version: str | None = None,
        selector: control.Selector = "all",
    ) -> None:
        stage = control.StageFolder(str(model_path), _checked(selector))
        update_weights(self._between_batches(), stage, weight_version)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str = "nccl",
    ) -> None:
        """Joins the process group of a trainer, which is its rank 0."""
        if backend not in ("nccl", "gloo"):
            raise RequestError("backend must be nccl or gloo")
        if not 0 < rank_offset <= world_size - (count := self._client.config.topology.world_size):
            raise RequestError(f"world_size must be at least rank_offset plus {count} ranks")
        place = (master_address, master_port, rank_offset, world_size)
        self._between_batches().control(control.JoinGroup(*place, group_name, backend))

    def destroy_weights_update_group(self, group_name: str = "weight_update_group") -> None:
        self._between_batches().control(control.LeaveGroup(group_name))

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[torch.dtype | str],
        shapes: Sequence[Sequence[int]],
        group_name: str = "weight_update_group",
        *,
        weight_version: str | None = None,
        selector: control.Selector = "all",
    ) -> None:
        """Receives one broadcast from the trainer for each name, and loads the tensors in place."""
        tensors = [
            control.TensorSpec(name, str(dtype).removeprefix("torch."), list(shape))
            for name, dtype, shape in zip(names, dtypes, shapes, strict=True)
        ]
        for spec in tensors:
            if not isinstance(getattr(torch, spec.dtype, None), torch.dtype):
                raise RequestError(f"{spec.dtype} is not a dtype of torch")
        stage = control.StageBroadcast(group_name, tensors, _checked(selector))
        update_weights(self._between_batches(), stage, weight_version)

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Frees the GPU memory of `weights`, `kv_cache` and `cuda_graph`, or of those in `tags`."""
        self._between_batches().control(control.ReleaseMemory(control.memory_tags(tags)))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._between_batches().control(control.ResumeMemory(control.memory_tags(tags)))

    def shutdown(self) -> None:
        """Frees the weights and the KV cache, and ends any ranks' processes."""
        self._open_client = None
        gc.collect()  # a drafter is in a reference cycle, and holds its target
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _between_batches(self) -> InprocClient:
        """Ends a stream that has not been read to its end."""
        self._num_batches += 1
        return self._client

    def _answer(
        self, args: GenerateArgs, chat_options: dict[str, Any] | None, progress: bool, stream: bool
    ) -> Any:
        states = args.preprocess(self._client.input_processor, chat_options)
        grown = self._run(states, progress)
        if stream:
            indices = {state: {"index": n} for n, state in enumerate(states) if args.is_batch}
            return (generate_result(state) | indices.get(state, {}) for state in grown)
        for _ in grown:
            pass
        return args.results(states)

    def _run(self, states: list[RequestState], progress: bool) -> Iterator[RequestState]:
        """Yields a request whenever a step adds to it."""
        self._num_batches = number = self._num_batches + 1
        with self._resetting_on_error():
            self._client.abort_all()  # a stream may not have been read to its end
            for state in states:
                self._client.add_request(state)
        with tqdm(total=len(states), unit="prompt", disable=not progress) as bar:
            while not self._client.core.is_idle:
                with self._resetting_on_error():
                    grown = self._client.step()
                bar.update(sum(bool(state.finish_reason) for state in grown))
                yield from grown
                if self._num_batches != number:
                    break
        if not all(state.finish_reason for state in states):
            raise OutriderError("this stream was ended by a later call to the engine")

    @contextmanager
    def _resetting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._client.reset()  # Ctrl-C can land between a plan and its launch
            raise


def _checked(selector: control.Selector) -> control.Selector:
    if selector not in (choices := get_args(control.Selector)):
        raise RequestError(f"selector must be one of {', '.join(choices)}")
    return selector
