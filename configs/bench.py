"""The settings of `outrider bench`, on top of the engine's."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt

from outrider.configs.sampling_params import Temperature, TopP
from outrider.configs.settings import Settings
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShape
from outrider.configs.workload import STANDARD, Workload


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _as_shapes(value: Any) -> Any:
    shapes = []
    for word in value.split() if isinstance(value, str) else value:
        numbers = str(word).strip("()").split(",")
        if word != "plain" and not (
            len(numbers) == 3 and all(n.isdecimal() and int(n) for n in numbers)
        ):
            raise ValueError(f"{word!r} is neither plain nor a shape such as 5,4,8")
        shapes.append(NO_SPECULATION if word == "plain" else TreeShape(*map(int, numbers)))
    return shapes


def _as_workloads(value: Any) -> Any:
    names = [STANDARD if name == "all" else [name] for name in _as_list(value)]
    return [Workload.parse(name) for group in names for name in group]


Counts = Annotated[list[PositiveInt], BeforeValidator(_as_list), Field(min_length=1)]


class BenchSettings(Settings):
    model_config = ConfigDict(title="benchmark")

    output: str = Field("bench.json", description="results file; a plot is saved beside it")
    concurrency: Counts = Field([1, 8, 64], description="concurrent requests, as in 1,8,64")
    temperature: Temperature = Field(0.0, description="sampling temperature")
    top_p: TopP = Field(1.0, description="top-p (nucleus) sampling threshold")

    prompts: str | None = Field(
        None, min_length=1, description="JSON Lines file; without it, decode steps are timed"
    )
    num_prompts: PositiveInt | None = Field(None, description="use only the first N prompts")
    max_new_tokens: PositiveInt = Field(256, description="maximum output tokens per prompt")
    ignore_eos: bool = Field(False, description="always generate --max-new-tokens tokens")
    workloads: Annotated[list[Workload] | None, BeforeValidator(_as_workloads)] = Field(
        None, min_length=1, description="send random prompts of set sizes: all, or as in chat-16"
    )
    url: str | None = Field(
        None, min_length=1, description="benchmark the OpenAI-compatible server at this URL"
    )
    with_transformers: bool = Field(False, description="also time transformers' generate()")

    shapes: Annotated[list[TreeShape] | None, BeforeValidator(_as_shapes)] = Field(
        None,
        description="tree shapes to time (steps,top-k,draft tokens), as in 'plain 3,1,4 5,4,8'",
    )
    prompt_length: PositiveInt = Field(128, description="prompt tokens before the timed steps")
    num_steps: PositiveInt = Field(256, description="decode steps per measurement")
    repeats: PositiveInt = Field(3, description="measurements; the median is reported")

    def for_engine(self) -> Settings:
        given = self.model_dump(include=set(Settings.model_fields), exclude_unset=True)
        return Settings.parse(given)
