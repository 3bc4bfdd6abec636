"""A request's result as SGLang's `/generate` gives it: the text, the tokens and `meta_info`."""

import base64
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from outrider.cluster.frontend.output_processor import RequestState, TokenWithLogprobs

# Makes the arrays that have an item for each token: `list`, or `iter` to build them on demand.
Collect = Callable[[Iterable[Any]], Iterable[Any]]


def generate_result(state: RequestState, collect: Collect = list) -> dict[str, Any]:
    reasons = {
        "stop": {"type": "stop", "matched": state.matched_stop},
        "length": {"type": "length", "length": len(state.tokens)},
        "abort": {"type": "abort", "message": state.failure or "Aborted"},
    }
    return {
        "text": state.text,
        "output_ids": list(state.tokens),
        "meta_info": {
            "id": state.id,
            "finish_reason": state.finish_reason and reasons[state.finish_reason],
            "prompt_tokens": len(state.request.prompt),
            "completion_tokens": len(state.tokens),
            "reasoning_tokens": state.num_reasoning_tokens,
            "cached_tokens": state.num_cached_tokens,
            "spec_verify_ct": state.num_verify_steps,
            "spec_accept_length": len(state.tokens) / max(state.num_verify_steps, 1),
            "spec_accept_token_num": state.num_accepted_drafts,
            "spec_draft_token_num": state.num_drafts,
            "spec_accept_rate": state.num_accepted_drafts / max(state.num_drafts, 1),
            "weight_version": state.weight_version,
            **_prediction_counts(state),
            **_packed_fields(state),
            **({"not_enforced": list(state.not_enforced)} if state.not_enforced else {}),
            **_optional_fields(state, collect),
        },
    }


def prompt_logprobs(state: RequestState) -> Iterator[dict[str, Any] | None]:
    """As in vLLM: for each prompt token but the first, its logprob and the top ones, by id."""

    def item(token: int, logprob: float, rank: int) -> tuple[str, dict[str, Any]]:
        text = state.tokenizer.decode([token])
        return str(token), {"logprob": logprob, "rank": rank, "decoded_token": text}

    tokens = state.tokens_with_logprobs(0, state.return_params.prompt_logprobs)
    for token, logprobs in tokens[: len(state.request.prompt)]:
        if logprobs:
            top = (item(*pair, rank) for rank, pair in enumerate(logprobs.top, 1))
            yield dict([item(token, logprobs.logprob, logprobs.rank), *top])
        else:
            yield None


def _prediction_counts(state: RequestState) -> dict[str, int]:
    if not state.request.prediction:
        return {}
    return {
        "accepted_prediction_tokens": state.num_accepted_prediction_tokens,
        "rejected_prediction_tokens": state.num_rejected_prediction_tokens,
    }


def _packed_fields(state: RequestState) -> dict[str, str]:
    """Raw arrays in base64, with a row for each token but the last. They come at the end."""
    params, asked, fields = state.return_params, state.request.logprob_params, {}
    if not (asked and state.finish_reason):
        return {}
    positions = state.logprobs[: len(state.request.prompt) + len(state.tokens) - 1 - asked.start]
    if params.return_aux_hidden_states:
        fields["aux_hidden_states"] = [position.aux_hidden for position in positions]
    if params.return_routed_experts:
        wanted = positions[params.routed_experts_start_len - asked.start :]
        fields["routed_experts"] = [position.routed_experts for position in wanted]
    return {name: base64.b64encode(b"".join(rows)).decode() for name, rows in fields.items()}


def _optional_fields(state: RequestState, collect: Collect) -> dict[str, Any]:
    """Logprobs and hidden states. The prompt's come at the end, or a stream would repeat them."""
    params, num_prompt = state.return_params, len(state.request.prompt)
    fields: dict[str, Any] = {}
    if params.return_logprob:
        fields |= _logprob_fields("output", state, state.tokens_with_logprobs(num_prompt))
    if params.return_logprob and state.finish_reason:
        start = num_prompt - 1 if params.logprob_start_len < 0 else params.logprob_start_len
        tokens = state.tokens_with_logprobs(start)[: num_prompt - start]
        tokens[:1] = [(token, None) for token, _ in tokens[:1]]  # SGLang gives the first none
        fields |= _logprob_fields("input", state, tokens)
    if params.prompt_logprobs is not None and state.finish_reason:
        fields["prompt_logprobs"] = prompt_logprobs(state)
    if params.return_hidden_states and state.finish_reason:
        positions = state.logprobs[: num_prompt + max(len(state.tokens) - 1, 0)]
        of_prompt, of_output = (
            (array("f", position.hidden).tolist() for position in part)
            for part in (positions[:num_prompt], positions[num_prompt:])
        )
        fields["hidden_states"] = chain([collect(of_prompt)], of_output)
    return {name: collect(items) for name, items in fields.items()}


def _logprob_fields(
    side: str, state: RequestState, tokens: list[TokenWithLogprobs]
) -> dict[str, Any]:
    params = state.return_params

    def item(token: int, logprob: float | None) -> list[Any]:
        text = state.tokenizer.decode([token]) if params.return_text_in_logprobs else None
        return [logprob, token, text]

    fields: dict[str, Any] = {
        f"{side}_token_logprobs": (item(token, lp.logprob if lp else None) for token, lp in tokens)
    }
    if params.top_logprobs_num:
        fields[f"{side}_top_logprobs"] = (lp and [item(*p) for p in lp.top] for _, lp in tokens)
    if token_ids := params.token_ids_logprob:
        fields[f"{side}_token_ids_logprobs"] = (
            lp and list(map(item, token_ids, array("f", lp.asked_logprobs))) for _, lp in tokens
        )
    return fields
