"""Builds training conversations, from `--data` records or from the target alone.

Without data, the Magpie method (Xu et al. 2024) is used: given its chat template up to the user's
turn, a chat model generates a user message. It then answers it, so the head learns its own style.
"""

import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from outrider.cluster.frontend.chat_messages import Message
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.ipc.messages import EngineCoreRequest
from outrider.cluster.training.checkpoint.corpus import CorpusCounts
from outrider.cluster.training.data.seed_prompts import (
    DOCUMENT_TASKS,
    OPENERS,
    UNFINISHED_DOCUMENT_TASKS,
)
from outrider.configs.errors import RequestError
from outrider.workers.messages import SamplerParams, TrainingSample

_MAX_QUESTION_TOKENS = 160
_ANSWER_TEMPERATURES = (0.0, 0.0, 0.7, 1.0)  # the head will draft for all of these
_OPENER_SHARE = 0.7  # left alone, a model asks the same few kinds of question
_FOLLOW_UP_SHARE = 0.15
_DOCUMENT_SHARE = 0.25
_WHOLE_TASK_SHARE = 0.7  # of the tasks on documents
_ANSWERS_IN_A_DOCUMENT = (1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 6, 12)
_PLACEHOLDER = "\x00text\x00"


@dataclass(frozen=True)
class TargetGenerator:
    """Generates text with the target model, in batches."""

    generate: Callable[[list[EngineCoreRequest]], list[list[int]]]
    tokenizer: Tokenizer
    vocab_size: int
    eos_token_ids: frozenset[int]
    max_length: int
    max_answer_tokens: int

    def continuations(
        self,
        prompts: Sequence[list[int]],
        temperatures: Sequence[float],
        max_tokens: int,
        rng: random.Random,
    ) -> list[list[int]]:
        """Continues each prompt, which must be under `max_length`, at one of `temperatures`."""
        requests = [
            EngineCoreRequest(
                str(index),
                prompt,
                SamplerParams(rng.getrandbits(63), rng.choice(temperatures)),
                min(len(prompt) + max_tokens, self.max_length),
                self.eos_token_ids,
            )
            for index, prompt in enumerate(prompts)
        ]
        return self.generate(requests) if requests else []

    def encode(self, text: str) -> list[int]:
        """Tokenizes a text from `render_record`. A chat template adds its own special tokens."""
        is_bare = not self.tokenizer.has_chat_template
        return self.tokenizer.encode(text, add_special_tokens=is_bare) if text else []

    def can_answer(self, prompt: list[int]) -> bool:
        return 0 < len(prompt) < self.max_length - 1

    def answer(self, prompts: Iterable[list[int]], rng: random.Random) -> list[TrainingSample]:
        """Generates an answer to each prompt that leaves room for one."""
        usable = [prompt for prompt in prompts if self.can_answer(prompt)]
        answers = self.continuations(usable, _ANSWER_TEMPERATURES, self.max_answer_tokens, rng)
        return [TrainingSample(p + a, len(p)) for p, a in zip(usable, answers, strict=True)]


def render_record(tokenizer: Tokenizer, messages: list[Message]) -> tuple[str, str | None]:
    """Returns a record's prompt text and, if it ends with an answer, its whole text."""
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        return "", None
    is_answered = roles[-1] == "assistant"
    end = roles.index("assistant", roles.index("user")) if is_answered else len(roles)
    if not tokenizer.has_chat_template:
        texts = ["\n\n".join(m["content"] for m in part) for part in (messages[:end], messages)]
        return texts[0], texts[1] if is_answered else None
    whole = tokenizer.render_chat(messages, add_generation_prompt=False) if is_answered else None
    return tokenizer.render_chat(messages[:end]), whole


def tokenize_records(
    target: TargetGenerator, records: Iterable[list[Message]], num_prompts: int
) -> tuple[list[TrainingSample], list[list[int]], CorpusCounts]:
    """Returns the records that have an answer, and the prompts that still need one.

    Reading stops after `num_prompts` such prompts. With 0, they are all skipped instead.
    Anyone's answer is usable, because the labels are the target's logits.
    """
    answered, prompts, counts = [], [], CorpusCounts()
    for messages in records:
        counts.num_asked += 1
        prompt, whole = render_record(target.tokenizer, messages)
        if not prompt:
            counts.num_empty += 1
        elif whole is not None:
            if start := target.encode(prompt):
                tokens = target.encode(whole)[: target.max_length]
                answered.append(TrainingSample(tokens, len(start)))
        elif not num_prompts:
            counts.num_skipped += 1
        elif target.can_answer(start := target.encode(prompt)):
            prompts.append(start)
            counts.num_written += 1
            if counts.num_written == num_prompts:
                break
    return answered, prompts, counts


class Synthesizer:
    """Has the target generate both sides: questions, follow-ups, and tasks on its own answers."""

    def __init__(self, target: TargetGenerator) -> None:
        self._target, tokenizer = target, target.tokenizer
        # The template's text around a user message. A base model has none.
        self._before_user, self._after_user, self._before_follow_up = "", "", ""
        if tokenizer.has_chat_template:
            turns = [
                {"role": role, "content": _PLACEHOLDER} for role in ("user", "assistant", "user")
            ]
            pieces = tokenizer.render_chat(turns[:1]).split(_PLACEHOLDER)
            self._before_user, self._after_user = pieces[0], pieces[-1]
            with suppress(RequestError, IndexError):  # the template may allow only one turn
                self._before_follow_up = tokenizer.render_chat(turns).split(_PLACEHOLDER)[-2]

    def synthesize(self, count: int, rng: random.Random) -> list[TrainingSample]:
        """Generates up to `count` conversations."""
        num_follow_ups, num_documents = int(count * _FOLLOW_UP_SHARE), int(count * _DOCUMENT_SHARE)
        openers = [self._opener(rng) for _ in range(count - num_follow_ups - num_documents)]
        starts = [self._start_user_turn(opener, rng) for opener in openers]
        first = self._target.answer(self._finish_user_turns(starts, rng), rng)
        if not first:
            return []

        separator = self._encode(self._before_follow_up)
        earlier = rng.choices(first, k=num_follow_ups)
        unfinished = [
            self._without_eos(conversation.tokens) + separator for conversation in earlier
        ]
        prompts = []
        for _ in range(num_documents):
            document = self._document(first, rng)
            is_whole = rng.random() < _WHOLE_TASK_SHARE
            task = rng.choice(DOCUMENT_TASKS if is_whole else UNFINISHED_DOCUMENT_TASKS)
            before, after = task.split("{}")
            start = self._start_user_turn(before, rng) + document + self._encode(after)
            if is_whole:
                prompts.append(start + self._encode(self._after_user))
            else:
                unfinished.append(start)
        return first + self._target.answer(prompts + self._finish_user_turns(unfinished, rng), rng)

    def _finish_user_turns(self, starts: list[list[int]], rng: random.Random) -> list[list[int]]:
        """Has the target finish each user message, and returns the distinct prompts."""
        target, ending = self._target, self._encode(self._after_user)
        starts = [start for start in starts if len(start) < target.max_length]
        limit = min(_MAX_QUESTION_TOKENS, target.max_length // 4)
        rests = target.continuations(starts, (0.8, 1.0), limit, rng)
        turns = (start + self._without_eos(rest) for start, rest in zip(starts, rests, strict=True))
        return [[*prompt, *ending] for prompt in dict.fromkeys(map(tuple, turns))]

    def _opener(self, rng: random.Random) -> str:
        return rng.choice(OPENERS) if rng.random() < _OPENER_SHARE else ""

    def _start_user_turn(self, text: str, rng: random.Random) -> list[int]:
        is_bare = not self._target.tokenizer.has_chat_template
        tokens = self._encode(self._before_user + text, add_special_tokens=is_bare)
        return tokens or [rng.randrange(self._target.vocab_size)]

    def _document(self, sources: list[TrainingSample], rng: random.Random) -> list[int]:
        """Joins a few of the target's answers into a text for a task to refer to."""
        tokens: list[int] = []
        for source in rng.choices(sources, k=rng.choice(_ANSWERS_IN_A_DOCUMENT)):
            tokens += self._encode("\n\n" if tokens else "")
            tokens += self._without_eos(source.tokens[source.prompt_length :])
        return tokens[: self._target.max_length * 3 // 4]

    def _without_eos(self, tokens: list[int]) -> list[int]:
        return tokens[:-1] if tokens[-1] in self._target.eos_token_ids else tokens

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        tokenizer = self._target.tokenizer
        if not tokenizer.has_vocabulary:
            return []
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
