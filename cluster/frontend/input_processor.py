"""Tokenizes and validates requests, so that nothing wrong with one can reach a batch."""

import hashlib
import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from outrider.cluster.frontend.output_processor import DEFAULT_RETURN_PARAMS, RequestState
from outrider.cluster.frontend.parsers.reasoning import ReasoningState, reasoning_state_after
from outrider.cluster.frontend.prompt_encoder import LengthLimit, Prompt, PromptEncoder
from outrider.cluster.frontend.reasoning_tokens import thinking_budget
from outrider.cluster.frontend.structured_output.grammar import GrammarBuilder, ToolCallConstraint
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.ipc.messages import EngineCoreRequest, ThinkingBudget
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import ReturnParams, SamplingParams
from outrider.configs.text.reasoning_formats import ReasoningFormat
from outrider.workers.messages import MAX_PREDICTION, LogitsParams, LogprobParams, SamplerParams

_MIN_TEMPERATURE = 1e-6  # anything colder is greedy, and would overflow when divided by
_MAX_RETURNED = 2**24  # logprobs and hidden-state values, for one prompt
_PACKED_PER_VALUE = 8  # so many values in base64 take about the room of one in JSON
_MAX_PREDICTED_CHARACTERS = 16 * MAX_PREDICTION
_DEFAULT_LOGITS_PARAMS = LogitsParams()


@dataclass(frozen=True)
class OutputFormat:
    """What a chat's output will be parsed for, which its grammar and its text must allow."""

    reasoning: ReasoningState
    stops_spare_reasoning: bool = False
    tool_constraint: ToolCallConstraint | None = None
    tag_ids: frozenset[int] = frozenset()  # special tokens that the parser must see


class InputProcessor(PromptEncoder):
    def __init__(
        self, config: EngineConfig, tokenizer: Tokenizer, limit: LengthLimit, api_rank: int = 0
    ) -> None:
        super().__init__(config, tokenizer, limit)
        self._eos_token_ids = config.eos_token_ids | tokenizer.eos_token_ids
        seed = config.settings.seed  # which no two API servers may share
        self._seeds = random.Random(None if seed is None else seed + (api_rank << 64))
        self._ids = random.Random()  # uuid would make a system call for each
        self._encode_prediction = lru_cache(1)(self._tokenize_prediction)  # a batch may share one
        self._grammars = GrammarBuilder(
            config.tokenizer_folder, self._vocab_size, config.eos_token_ids, tokenizer
        )

    @property
    def reasoning_format(self) -> ReasoningFormat:
        return self.tokenizer.reasoning_format

    def reasoning_state(self, prompt: Sequence[int]) -> ReasoningState:
        """Reads the prompt's end: a template may open reasoning, or close it to switch it off."""
        return reasoning_state_after(self.tokenizer.decode(prompt[-16:]), self.reasoning_format)

    def process(self, prompt: Prompt, params: SamplingParams) -> RequestState:
        (state,) = self.process_choices(prompt, params)
        return state

    def process_choices(
        self,
        prompt: Prompt,
        params: SamplingParams,
        return_params: ReturnParams = DEFAULT_RETURN_PARAMS,
        output: OutputFormat | None = None,
        is_strict: bool = False,  # refuses a schema that cannot be enforced whole
    ) -> list[RequestState]:
        """Builds one request for each of the `params.n` choices."""
        tokens = self.encode(prompt, params)
        params = params.with_defaults(self._config.sampling_defaults)
        num_new = self.max_length if params.max_new_tokens is None else params.max_new_tokens
        max_length = min(len(tokens) + num_new, self.max_length)
        stops = frozenset(self._check_tokens("stop_token_ids", params.stop_token_ids))
        if not params.ignore_eos:
            stops |= self._eos_token_ids
        output = output or self._raw_output_format(tokens)
        grammar, not_enforced = self._grammars.grammar(
            params, output.tool_constraint, output.reasoning, self.reasoning_format, is_strict
        )
        reasoning = output.reasoning
        is_parsed = reasoning != "off"
        if not (is_parsed or grammar):  # it is counted and limited even where no parser reads it
            reasoning = self.reasoning_state(tokens)
        room = max_length - len(tokens)
        new_request = partial(
            EngineCoreRequest,
            prompt=tokens,
            max_length=max_length,
            stop_token_ids=stops,
            logits_params=self._logits_params(params, len(tokens), stops, grammar),
            logprob_params=self._logprob_params(return_params, len(tokens), max_length, params.n),
            speculates=params.speculative,
            priority=params.priority,
            cache_salt=_hash_salt(params.cache_salt),
            thinking_budget=self._thinking_budget(params, reasoning, is_parsed, room),
            prediction=self._prediction(params),
        )
        requests = (
            new_request(id=self._new_id(), sampling=_sampler_params(choice, self._seeds))
            for choice in params.choices()
        )
        stops_spare_reasoning = output.stops_spare_reasoning and is_parsed
        parsing = (output.tag_ids, reasoning, stops_spare_reasoning, not_enforced)
        return [RequestState(r, params, self.tokenizer, return_params, *parsing) for r in requests]

    def _new_id(self) -> str:
        return f"{self._ids.getrandbits(128):032x}"

    def _thinking_budget(
        self, params: SamplingParams, reasoning: ReasoningState, is_expected: bool, room: int
    ) -> ThinkingBudget | None:
        """None if the output cannot reach it, or if nothing shows that the model thinks."""
        num_tokens = params.thinking_token_budget
        if num_tokens is None or num_tokens >= room or reasoning == "off":
            return None
        budget = thinking_budget(num_tokens, reasoning == "open", self.tokenizer)
        if is_expected and not budget:
            tags = f"{self.reasoning_format.tags[0]} and {self.reasoning_format.end}"
            raise RequestError(f"a thinking budget needs {tags} as tokens")
        return budget

    def _prediction(self, params: SamplingParams) -> tuple[int, ...]:
        """Empty unless an n-gram branch will read it."""
        tokens = self._encode_prediction(params.prediction) if params.prediction else ()
        return tokens if self._config.has_ngram_branch and params.speculative else ()

    def _tokenize_prediction(self, prediction: Prompt) -> tuple[int, ...]:
        if isinstance(prediction, str):
            text = prediction[:_MAX_PREDICTED_CHARACTERS].encode(errors="replace").decode()
            prediction = self.tokenizer.encode(text, add_special_tokens=False)
        return tuple(self._check_tokens("prediction", prediction[:MAX_PREDICTION]))

    def _raw_output_format(self, prompt: Sequence[int]) -> OutputFormat:
        """Only a chat's reasoning is parsed out, so a raw prompt's grammar lets none begin."""
        is_open = self._config.settings.reasoning_parser and self.reasoning_state(prompt) == "open"
        return OutputFormat("open" if is_open else "off")

    def _logits_params(
        self, params: SamplingParams, num_prompt: int, stops: frozenset[int], grammar: str | None
    ) -> LogitsParams | None:
        biased = array("i", self._check_tokens("logit_bias", params.logit_bias)).tobytes()
        biases = array("f", params.logit_bias.values()).tobytes()
        min_length, end_tokens = 0, frozenset[int]()
        if params.min_new_tokens or grammar:
            end_tokens = frozenset(token for token in stops if token < self._vocab_size)
        if params.min_new_tokens:
            if params.max_new_tokens is not None and params.min_new_tokens > params.max_new_tokens:
                raise RequestError(
                    "min_new_tokens (min_tokens) is over max_new_tokens (max_tokens)"
                )
            min_length = min(num_prompt + params.min_new_tokens, self.max_length)
            if len(end_tokens) == self._vocab_size:
                raise RequestError("stop_token_ids leave no token for min_new_tokens (min_tokens)")
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        logits_params = LogitsParams(penalties, biased, biases, min_length, end_tokens, grammar)
        return None if logits_params == _DEFAULT_LOGITS_PARAMS else logits_params

    def _logprob_params(
        self, return_params: ReturnParams, num_prompt: int, max_length: int, num_choices: int
    ) -> LogprobParams | None:
        params, settings, model = return_params, self._config.settings, self._config.model
        scores_prompt = params.prompt_logprobs is not None
        extras = (
            params.return_hidden_states,
            params.return_aux_hidden_states,
            params.return_routed_experts,
        )
        if not (params.return_logprob or scores_prompt or any(extras)):
            return None
        for name in ("logprob_start_len", "routed_experts_start_len"):
            if (value := getattr(params, name)) > num_prompt:
                raise RequestError(f"{name} is {value}, past the prompt's {num_prompt} tokens")
        start, num_top = params.logprob_start_len, params.top_logprobs_num
        start = start if 0 <= start < num_prompt else num_prompt - 1
        if scores_prompt:
            start, num_top = 0, max(num_top, params.prompt_logprobs or 0)
        token_ids = tuple(self._check_tokens("token_ids_logprob", params.token_ids_logprob))
        size = 1 + num_top + len(token_ids)
        if params.return_hidden_states:
            start, size = 0, size + model.hidden_size
        if params.return_aux_hidden_states:
            if not (layers := settings.aux_hidden_state_layers):
                raise RequestError("return_aux_hidden_states needs --aux-hidden-state-layers")
            start, size = 0, size + len(layers) * model.hidden_size // _PACKED_PER_VALUE
        if params.return_routed_experts:
            if not (model.moe and settings.enable_return_routed_experts):
                raise RequestError("return_routed_experts needs --enable-return-routed-experts")
            start = min(start, params.routed_experts_start_len)
            size += model.num_layers * model.moe.top_k // _PACKED_PER_VALUE
        if num_choices * (max_length - start) * size > _MAX_RETURNED:
            raise RequestError(
                f"these logprobs or hidden states could come to over {_MAX_RETURNED} values: "
                "ask for fewer, or lower the limit on tokens"
            )
        return LogprobParams(start, min(num_top, self._vocab_size), token_ids, *extras)


def _hash_salt(salt: str | None) -> bytes:
    """Not the pages' hash function, or a salt could be chosen to stand for another's prefix."""
    return hashlib.sha256(salt.encode()).digest() if salt else b""


def _sampler_params(params: SamplingParams, seeds: random.Random) -> SamplerParams:
    # Every request gets a seed, so that recomputing it after preemption draws the same tokens.
    seed = seeds.getrandbits(63) if params.sampling_seed is None else params.sampling_seed
    seed = (seed + 2**63) % 2**64 - 2**63
    if params.temperature < _MIN_TEMPERATURE or params.top_k == 1 or params.top_p == 0:
        return SamplerParams(seed)
    return SamplerParams(seed, params.temperature, max(params.top_k, 0), params.top_p, params.min_p)
