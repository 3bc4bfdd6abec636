"""Offline generation in this process: the server's scheduler and step, without Ray."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Self

from tqdm import tqdm

from ..configs.engine import resolve
from ..configs.errors import OutriderError, RequestError
from ..configs.sampling import SamplingParams
from ..configs.settings import Settings
from ..workers.group import Group
from ..workers.loading import detect_hardware
from ..workers.worker import LaunchedStep, Worker
from .completion import Completion, Intake
from .requests import Output
from .scheduler import Limits, Scheduler
from .tokenizer import Message, Tokenizer

Params = SamplingParams | dict[str, Any] | None


class Engine:
    """Takes the flags of `outrider serve` as keywords, as in `Engine(model_path=..., dtype=...)`.

    One thread may use it at a time.
    """

    def __init__(self, **settings: Any) -> None:
        self._config = config = resolve(Settings.parse(settings), detect_hardware())
        tokenizer = Tokenizer(config.folder, config.settings.trust_remote_code)
        worker = Worker(config, Group())
        self._worker: Worker | None = worker
        self._intake = Intake(config, tokenizer, worker.capacity.max_length)
        self._scheduler = Scheduler(Limits.of(config, worker.capacity.num_pages), config.shape)
        self._launched: deque[LaunchedStep] = deque()

    @property
    def has_chat_template(self) -> bool:
        return self._intake.tokenizer.has_chat_template

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Params | Sequence[Params] = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        progress: bool = False,
    ) -> Any:
        """A dict like `/generate`'s for one prompt, or a list of them for a list of prompts."""
        prompts: Any = input_ids if prompt is None else prompt
        if (prompt is None) == (input_ids is None):
            raise RequestError("give either prompt or input_ids")
        is_single = isinstance(prompts, str) or (
            prompt is None and not (len(prompts) and isinstance(prompts[0], Sequence))
        )
        results = self._complete([prompts] if is_single else prompts, sampling_params, progress)
        return results[0] if is_single else results

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params | Sequence[Params] = None,
        *,
        progress: bool = False,
    ) -> Any:
        """The same for one conversation or a list of them, through the model's chat template."""
        is_single = bool(messages) and isinstance(messages[0], dict)
        conversations: Any = [messages] if is_single else messages
        prompts = [self._intake.tokenizer.encode_chat(list(turns)) for turns in conversations]
        results = self._complete(prompts, sampling_params, progress)
        return results[0] if is_single else results

    def shutdown(self) -> None:
        """Lets go of the weights and the KV pool."""
        self._launched.clear()
        self._worker = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _complete(
        self, prompts: Sequence[Any], params: Params | Sequence[Params], progress: bool
    ) -> list[dict[str, Any]]:
        if not isinstance(params, Sequence):
            params = [SamplingParams.parse(params)] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"{len(prompts)} prompts came with {len(params)} sampling_params")
        completions = [
            self._intake.open(prompt, SamplingParams.parse(own))
            for prompt, own in zip(prompts, params, strict=True)
        ]
        with tqdm(total=len(completions), unit="prompt", disable=not progress) as bar:
            for _ in self._run(completions):
                bar.update()
        return [completion.to_dict() for completion in completions]

    def _run(self, completions: Sequence[Completion]) -> Iterator[Completion]:
        """Yields each completion as it finishes."""
        if self._worker is None:
            raise OutriderError("this engine has been shut down")
        unfinished = {completion.request.id: completion for completion in completions}
        for completion in completions:
            self._scheduler.add(completion.request)
        try:
            while not self._scheduler.is_idle:
                for output in self._advance(self._worker):
                    completion = unfinished[output.id]
                    completion.extend(output)
                    if completion.finish_reason and not output.finish_reason:
                        self._scheduler.abort(output.id)
                    if completion.finish_reason:
                        yield completion
        except BaseException:
            # Ctrl-C can land between a plan and its launch. A fresh start keeps us usable.
            self._scheduler = Scheduler(self._scheduler.limits, self._config.shape)
            self._launched.clear()
            raise

    def _advance(self, worker: Worker) -> list[Output]:
        while plan := self._scheduler.schedule():
            self._launched.append(worker.launch(plan))
        return self._scheduler.commit(self._launched.popleft().result())
