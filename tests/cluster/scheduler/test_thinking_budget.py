"""A thinking budget on a real engine. The scheduler's random traffic covers it further."""

import json

import pytest

from outrider.cluster.frontend.input_processor import OutputFormat
from outrider.cluster.ipc.messages import ThinkingBudget
from outrider.cluster.scheduler.thinking_budget import ThinkingTracker
from outrider.configs.sampling_params import SamplingParams
from tests.support import tiny
from tests.support.engines import GREEDY, SEEDED, client_of, coordinator_of, make_engine, output_ids

THINK, END_THINK = tiny.THINK, tiny.END_THINK
PROMPTS = [[*prompt, THINK] for prompt in tiny.prompts(5, 70, 18, 30)]
BUDGETS = [0, 1, 9, 22]
NEVER_ENDS = {"logit_bias": {END_THINK: -100, tiny.EOS: -100}}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory, target):
    return tiny.with_thinking_tags(target, tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def plain(thinker):
    return make_engine(thinker, reasoning_parser="qwen3")


@pytest.fixture(scope="module")
def crowded(thinker, head):
    """It speculates, in a pool that is too small for the batch."""
    return make_engine(thinker, head, page_size=4, max_total_tokens=140, reasoning_parser="qwen3")


def limited(engine, params, **return_params):
    each = [params | {"thinking_token_budget": budget} for budget in BUDGETS]
    return engine.generate(input_ids=PROMPTS, sampling_params=each, **return_params)


def by_hand(engine, params):
    """Generates up to each budget, and goes on from a prompt with the closing tag."""
    for prompt, budget in zip(PROMPTS, BUDGETS, strict=True):
        thought = engine.generate(None, params | {"max_new_tokens": budget}, prompt)["output_ids"]
        so_far, rest = [*thought, END_THINK], params | {"max_new_tokens": 39 - budget}
        yield so_far + engine.generate(None, rest, prompt + so_far)["output_ids"]


@pytest.mark.parametrize("params", [GREEDY, SEEDED | {"repetition_penalty": 1.3}], ids=range(2))
def test_the_end_is_forced_at_the_same_place_under_speculation(plain, crowded, params):
    expected = list(by_hand(plain, params | NEVER_ENDS))
    for engine in (plain, crowded):
        results = limited(engine, params | NEVER_ENDS)
        assert output_ids(results) == expected
        assert [r["meta_info"]["reasoning_tokens"] - 1 for r in results] == BUDGETS
    assert coordinator_of(crowded).counts().num_preemptions > 0
    assert coordinator_of(plain).counts().num_preemptions == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Qwen3_5", "Gemma3"])
def test_with_recurrent_and_windowed_layers(tmp_path, family):
    target = tiny.with_thinking_tags(
        tiny.save_target(tmp_path / "target", family), tmp_path / "thinker"
    )
    engine = make_engine(target, speculative_algorithm="NGRAM", page_size=4)
    params = GREEDY | NEVER_ENDS
    assert output_ids(limited(engine, params)) == list(by_hand(engine, params))


def test_the_forced_token_has_the_models_own_logprob(plain, crowded):
    results = limited(crowded, SEEDED | NEVER_ENDS, return_logprob=True)
    for prompt, result in zip(PROMPTS, results, strict=True):
        whole, start = prompt + result["output_ids"], len(prompt) - 1
        scored = plain.generate(
            None, {"max_new_tokens": 0}, whole, return_logprob=True, logprob_start_len=start
        )
        expected = [item[0] for item in scored["meta_info"]["input_token_logprobs"][1:]]
        logprobs = [item[0] for item in result["meta_info"]["output_token_logprobs"]]
        assert logprobs == pytest.approx(expected, abs=1e-3)


def test_a_grammar_holds_the_answer_after_a_forced_end(plain, crowded):
    params = SEEDED | {"ignore_eos": False, "max_new_tokens": 60, "logit_bias": {END_THINK: -100}}
    params["json_schema"] = {"enum": [[1, 2], "ab"]}
    results = limited(crowded, params)
    assert output_ids(results) == output_ids(limited(plain, params))
    for budget, ids in zip(BUDGETS, output_ids(results), strict=True):
        assert ids[budget] == END_THINK
        answer = client_of(plain).input_processor.detokenize(ids[budget + 1 : -1])
        assert json.loads(answer) in ([1, 2], "ab")


@pytest.mark.parametrize(
    ("biases", "expected"),
    [
        ({THINK: 100}, [THINK] * 3 + [END_THINK] + [THINK] * 4),
        ({7: 100}, [7] * 8),
    ],
)
def test_the_budget_starts_when_the_model_begins_to_think(plain, biases, expected):
    params = GREEDY | {"max_new_tokens": 8, "thinking_token_budget": 2, "logit_bias": biases}
    assert plain.generate("Hi", params)["output_ids"] == expected


def test_a_request_resumes_at_any_point_after_a_failover(crowded):
    client = client_of(crowded)
    params = SamplingParams.parse(SEEDED | {"max_new_tokens": 9, "thinking_token_budget": 4})

    def finish(so_far):
        (state,) = client.input_processor.process_choices(
            PROMPTS[0], params, output=OutputFormat("open")
        )
        state.tokens += so_far
        state.request = state.resumed_request()
        client.add_request(state)
        while not client.core.is_idle:
            client.step()
        return state.tokens

    whole = finish([])
    assert whole[4] == END_THINK
    assert [finish(whole[:count]) for count in range(2, 7)] == [whole] * 5


@pytest.mark.parametrize(
    ("output", "num_kept", "forced"),
    [
        ([0, 1, 2, 5, 5, 5], 5, 9),
        ([1, 2, 5, 5], 4, 9),
        ([1, 2, 5, 5, 9, 5], 6, None),  # it ended its thought just in time
        ([1, 3, 5, 5, 5, 5], 6, None),  # another channel
        ([5, 1, 2, 5, 5, 5], 6, None),  # an answer that quotes the tag
    ],
)
def test_an_opening_tag_of_several_tokens(output, num_kept, forced):
    tracker = ThinkingTracker(ThinkingBudget(2, 9, (1, 2), frozenset([0])))
    assert (tracker.advance(output), tracker.forced_token) == (num_kept, forced)
