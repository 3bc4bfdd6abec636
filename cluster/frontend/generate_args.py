"""The arguments of SGLang's `generate`, where each is one value for all prompts or a list."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.cluster.frontend.meta_info import Collect, generate_result
from outrider.cluster.frontend.output_processor import RequestState
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import ReturnParams, SamplingParams

SamplingParamsLike = SamplingParams | dict[str, Any] | None


@dataclass(frozen=True)
class GenerateArgs:
    inputs: list[tuple[Any, SamplingParams, ReturnParams]]  # the first is a prompt, or a chat
    has_rows: bool  # whether the prompts came as a list

    @classmethod
    def parse(
        cls,
        prompts: Sequence[Any],
        is_batch: bool,
        params: Any,
        return_params: Mapping[str, Any],
    ) -> "GenerateArgs":
        def by_prompt(name: str, value: Any) -> Sequence[Any]:
            if not _is_by_prompt(name, value):
                return [value] * len(prompts)
            if len(value) != len(prompts):
                raise RequestError(f"{len(prompts)} prompts came with {len(value)} {name}")
            return value

        columns = {name: by_prompt(name, value) for name, value in return_params.items()}
        # What all rows share is parsed first, so that its error names none of them.
        if not _is_by_prompt("sampling_params", params):
            params = SamplingParams.parse(params)  # parsing the result again is free
        if not any(_is_by_prompt(*argument) for argument in return_params.items()):
            ReturnParams.parse(return_params)
        inputs = []
        for n, own in enumerate(by_prompt("sampling_params", params)):
            row = {name: column[n] for name, column in columns.items()}
            with _naming_row(n, is_batch):
                inputs.append((prompts[n], SamplingParams.parse(own), ReturnParams.parse(row)))
        return cls(inputs, is_batch)

    @property
    def num_choices(self) -> int:
        return sum(params.n for _, params, _ in self.inputs)

    @property
    def is_batch(self) -> bool:
        """Whether the result is a list."""
        return self.has_rows or self.inputs[0][1].n > 1

    def preprocess(
        self, processor: InputProcessor, chat_options: Mapping[str, Any] | None = None
    ) -> list[RequestState]:
        """With `chat_options`, which are `encode_chat`'s, the prompts are conversations."""
        states = []
        for n, (prompt, params, return_params) in enumerate(self.inputs):
            with _naming_row(n, self.has_rows):
                if chat_options is not None:
                    prompt = processor.encode_chat(prompt, params, **chat_options)
                states += processor.process_choices(prompt, params, return_params)
        return states

    def results(self, states: Iterable[RequestState], collect: Collect = list) -> Any:
        results = (generate_result(state, collect) for state in states)
        return collect(results) if self.is_batch else next(results)


@contextmanager
def _naming_row(index: int, is_batch: bool) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if is_batch:
            error.args = (f"row {index}: {error}",)
        raise


def _is_by_prompt(name: str, value: Any) -> bool:
    """Whether an argument has one value for each prompt, rather than one for all."""
    if not isinstance(value, list | tuple):
        return False
    return name != "token_ids_logprob" or any(isinstance(item, list | tuple) for item in value)


def as_batch(text: Any, input_ids: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a list of several."""
    if (text is None) == (input_ids is None):
        raise RequestError("give either text or input_ids")
    if text is not None:
        is_batch = isinstance(text, list | tuple)
        prompts = list(text) if is_batch else [text]
    else:
        is_list = isinstance(input_ids, list | tuple) and bool(input_ids)
        is_batch = is_list and isinstance(input_ids[0], Iterable | None)
        prompts = list(input_ids) if is_batch else [input_ids]
    for n, prompt in enumerate(prompts):
        with _naming_row(n, is_batch):
            if text is not None and not isinstance(prompt, str):
                raise RequestError("a prompt must be text; give token ids as input_ids")
            if text is None and (isinstance(prompt, str) or not isinstance(prompt, Sized)):
                raise RequestError("input_ids must be a list of token ids, or a list of such lists")
    return prompts, is_batch


def without_arrays(value: Any) -> Any:
    """Turns the arrays and scalars of NumPy, pandas, Arrow and torch into Python's own types."""
    if convert := getattr(value, "tolist", None) or getattr(value, "to_pylist", None):
        value = convert()
    if isinstance(value, dict):
        return {name: without_arrays(item) for name, item in value.items()}
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], int)):
        return list(map(without_arrays, value))  # token ids are spared: they may be millions
    return value
