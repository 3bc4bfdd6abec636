"""OpenAI's responses, whole or as a stream's chunks. A whole choice is built like a chunk's."""

import codecs
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from outrider.cluster.api.chat.reply import ChatReply
from outrider.cluster.api.http.body import Json
from outrider.cluster.api.http.streaming import Writer
from outrider.cluster.api.openai.logprobs import chat_logprobs, token_text
from outrider.cluster.api.openai.protocol import ChatBody, CompletionBody, OpenAIBody
from outrider.cluster.frontend.meta_info import prompt_logprobs
from outrider.cluster.frontend.output_processor import RequestState, TokenWithLogprobs
from outrider.configs.errors import RequestError
from outrider.workers.messages import TokenLogprobs


@dataclass
class ChoiceStream:
    """One choice, and how much of it has been sent."""

    index: int
    state: RequestState
    is_first_chunk: bool = True
    num_tokens: int = 0  # at the last chunk
    num_steps: int = 0
    text_offset: int = 0  # of the next token, for a completion's logprobs
    decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )

    def new_logprobs(self, with_prompt: bool = False) -> list[TokenWithLogprobs]:
        """The tokens whose logprobs have not been sent."""
        start = 0 if with_prompt else len(self.state.request.prompt) + self.num_tokens
        return self.state.tokens_with_logprobs(start)


class OpenAIWriter(Writer):
    whole_object: str
    chunk_object: str

    def __init__(self, body: OpenAIBody, states: list[RequestState], model: str) -> None:
        super().__init__(states)
        self.body = body
        self._header = {"id": states[0].id, "created": int(time.time()), "model": model}
        self._streams = [ChoiceStream(index, state) for index, state in enumerate(states)]
        self._has_started = False

    def whole(self) -> Json:
        choices = (self._choice(stream, stream.state.text) for stream in self._streams)
        whole = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return self._header | self._first_fields() | whole

    def events(self, index: int, text: str) -> Iterator[Json]:
        state, body = self.states[index], self.body
        counts_tokens = state.return_params.return_logprob or body.return_token_ids
        if text or state.finish_reason or counts_tokens or body.return_runs:
            choice = self._choice(self._streams[index], text)
            usage = {"usage": self._usage()} if body.stream_options.continuous_usage_stats else {}
            yield self._chunk([choice]) | usage

    def last_events(self) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            yield self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        first, self._has_started = {} if self._has_started else self._first_fields(), True
        return self._header | first | {"object": self.chunk_object, "choices": choices}

    def _first_fields(self) -> Json:
        """The keys of a whole response that only a stream's first chunk has."""
        return self.notices()

    def _prompt_fields(self, state: RequestState) -> Json:
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = state.request.prompt
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(state)
        return fields

    def _content(self, stream: ChoiceStream, text: str) -> Json:
        """The fields of a choice that differ between the routes."""
        raise NotImplementedError

    def _choice(self, stream: ChoiceStream, text: str) -> Json:
        state = stream.state
        if state.failure:
            raise RequestError(state.failure)
        choice = {"index": stream.index, "logprobs": None, "finish_reason": state.finish_reason}
        fields = self._content(stream, text)
        if self.body.return_runs:
            start, stream.num_steps = stream.num_steps, state.num_steps
            steps = zip(state.step_texts[start:], state.accept_lengths[start:], strict=True)
            fields["runs"] = [{"text": text, "tokens": count} for text, count in steps]
        if self.body.return_token_ids:
            fields["token_ids"] = state.tokens[stream.num_tokens :]
        stream.is_first_chunk, stream.num_tokens = False, len(state.tokens)
        return choice | fields

    def _usage(self) -> Json:
        states = self.states
        by_prompt = states[:: self.body.n]  # a prompt counts once, however many choices
        num_prompt = sum(len(state.request.prompt) for state in by_prompt)
        num_output = sum(len(state.tokens) for state in states)
        details = {"reasoning_tokens": sum(s.num_reasoning_tokens for s in states)}
        if self.body.prediction:
            details |= {
                "accepted_prediction_tokens": sum(s.num_accepted_prediction_tokens for s in states),
                "rejected_prediction_tokens": sum(s.num_rejected_prediction_tokens for s in states),
            }
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_output,
            "total_tokens": num_prompt + num_output,
            "prompt_tokens_details": {"cached_tokens": sum(s.num_cached_tokens for s in by_prompt)},
            "completion_tokens_details": details,
        }


class CompletionWriter(OpenAIWriter):
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def _content(self, stream: ChoiceStream, text: str) -> Json:
        state, echo = stream.state, None
        fields = self._prompt_fields(state) if stream.is_first_chunk else {}
        if self.body.echo and stream.is_first_chunk:
            prompt = self.body.prompt[stream.index // self.body.n]
            is_whole = isinstance(prompt, str) and not self.body.truncate_prompt_tokens
            echo = str(prompt) if is_whole else state.tokenizer.decode(state.request.prompt)
            text = echo + text
        if state.return_params.return_logprob:
            fields["logprobs"] = _completion_logprobs(stream, echo)
        return {"text": text} | fields


class ChatWriter(OpenAIWriter):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, replies: list[ChatReply], model: str) -> None:
        super().__init__(body, [reply.state for reply in replies], model)
        self._replies = replies

    def events(self, index: int, text: str) -> Iterator[Json]:
        # OpenAI's client takes the order in which choices first appear for their indices.
        if len(self._streams) > 1 and self._streams[0].is_first_chunk:
            for number, stream in enumerate(self._streams):
                stream.is_first_chunk, delta = False, {"role": "assistant", "content": ""}
                choice = {"index": number, "delta": delta, "logprobs": None, "finish_reason": None}
                yield self._chunk([choice])
        yield from super().events(index, text)

    def _first_fields(self) -> Json:
        return self.notices() | self._prompt_fields(self.states[0])

    def _content(self, stream: ChoiceStream, text: str) -> Json:
        reply = self._replies[stream.index]
        message: Json = {"role": "assistant"} if stream.is_first_chunk else {}
        content: Json = {"delta" if self.body.stream else "message": message}
        message |= self._message(reply, text)
        content["finish_reason"] = reply.finish_reason
        if stream.state.return_params.return_logprob:
            logprobs = chat_logprobs(stream.state.tokenizer, stream.new_logprobs())
            content["logprobs"] = {"content": logprobs, "refusal": None}
        return content

    def _message(self, reply: ChatReply, text: str) -> Json:
        """Gathers the events of new text into a message's content, reasoning and tool calls."""
        texts, number = {"reasoning": "", "content": ""}, reply.num_calls - 1
        calls: dict[int, Json] = {}
        for kind, part, delta in reply.feed(text):
            if part.kind != "call":
                texts[part.kind] += delta
            elif kind == "start":
                function, number = {"name": part.name, "arguments": ""}, number + 1
                calls[number] = {"id": part.call_id, "type": "function", "function": function}
            elif kind == "delta":
                call = calls.setdefault(number, {"function": {"arguments": ""}})
                call["function"]["arguments"] += delta
        fields: Json = {"content": texts["content"] or (None if reply.num_calls else "")}
        if texts["reasoning"]:
            fields["reasoning_content"] = texts["reasoning"]
        if calls:
            fields["tool_calls"] = [
                call | {"index": n} if self.body.stream else call for n, call in calls.items()
            ]
        return fields


def _completion_logprobs(stream: ChoiceStream, echo: str | None) -> Json:
    state, tokens = stream.state, stream.new_logprobs(with_prompt=echo is not None)
    token_bytes, offsets = state.tokenizer.token_bytes, []
    for position, (token, _) in enumerate(tokens):
        offsets.append(offset := stream.text_offset)
        data = state.output_bytes(token)
        if echo is not None and position < len(state.request.prompt):
            data = token_bytes(token)
            nearby = echo[offset : offset + len(data) + 1]
            if token in state.tokenizer.special_ids and data.decode(errors="replace") not in nearby:
                data = b""  # the tokenizer added it, and the text does not have it
        stream.text_offset += len(stream.decoder.decode(data))

    def top(token: int, logprobs: TokenLogprobs) -> dict[str, float]:
        # As in OpenAI's, the chosen token is listed too. Of two with one text, the likelier stays.
        by_text: dict[str, float] = {}
        for other, logprob in [*logprobs.top, (token, logprobs.logprob)]:
            by_text.setdefault(token_text(token_bytes(other)), logprob)
        return by_text

    return {
        "tokens": [token_text(token_bytes(token)) for token, _ in tokens],
        "token_logprobs": [logprobs and logprobs.logprob for _, logprobs in tokens],
        "top_logprobs": (logprobs and top(token, logprobs) for token, logprobs in tokens),
        "text_offset": offsets,
    }
