"""Penalties, logprobs and grammars: under speculation, against plain decoding and transformers."""

import json
import re
import threading
from collections import Counter

import jsonschema
import pytest
import torch
import transformers
from llguidance import LLMatcher, LLParserLimits

from outrider.configs.sampling_params import SamplingParams
from outrider.workers.sampling import grammar_masks
from tests.support import tiny
from tests.support.engines import (
    GREEDY,
    SEEDED,
    client_of,
    coordinator_of,
    make_engine,
    output_ids,
    record_calls,
    step_of,
    tokens_a_step,
    verify_steps,
    worker_of,
)
from tests.support.scripted_drafter import scripted

PROMPTS = tiny.prompts(5, 70, 18)
LOGITS_PARAMS = [
    {"frequency_penalty": 0.7},
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.8, "presence_penalty": 0.3},
    {"repetition_penalty": 1.4},
    {"logit_bias": {"7": 6, 200: 4.5, 31: -100}, "repetition_penalty": 1.1},
    {"logit_bias": {tiny.EOS: 100}, "min_new_tokens": 17, "ignore_eos": False},
]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "b", None]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
UNDER_SCHEMA = {"json_schema": SCHEMA, "max_new_tokens": None, "temperature": 1}
EVERYTHING = {
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 3,
    "token_ids_logprob": [9, 4],
    "return_hidden_states": True,
}


@pytest.fixture(scope="module")
def plain(target):
    return make_engine(target)


@pytest.fixture(scope="module")
def speculating(target, head):
    return make_engine(target, head, page_size=4)


@pytest.fixture(scope="module")
def oracle(target):
    return transformers.AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)


def decode_by_the_book(oracle, prompt, params):
    output = []
    while len(output) < params["max_new_tokens"] and (
        params["ignore_eos"] or tiny.EOS not in output
    ):
        text = torch.tensor([prompt + output])
        logits = oracle(text).logits[:, -1]
        for token, bias in params.get("logit_bias", {}).items():
            logits[0, int(token)] += bias
        if penalty := params.get("repetition_penalty"):
            logits = transformers.RepetitionPenaltyLogitsProcessor(penalty)(text, logits)
        for token, count in Counter(output).items():
            logits[0, token] -= count * params.get("frequency_penalty", 0)
            logits[0, token] -= params.get("presence_penalty", 0)
        if len(output) < params.get("min_new_tokens", 0):
            logits[0, tiny.EOS] = -torch.inf
        output.append(int(logits.argmax()))
    return output


@pytest.mark.parametrize("logits_params", LOGITS_PARAMS, ids=lambda s: "+".join(s))
def test_penalties_follow_their_definitions(target, head, oracle, plain, logits_params):
    prompt, params = PROMPTS[2], GREEDY | logits_params
    expected = decode_by_the_book(oracle, prompt, params)
    assert expected != plain.generate(input_ids=prompt, sampling_params=GREEDY)["output_ids"]
    assert plain.generate(input_ids=prompt, sampling_params=params)["output_ids"] == expected
    # Every accept length is the greatest possible, so each node depends on its own ancestors.
    result = scripted(target, head, prompt + expected).generate(None, params, prompt)
    assert (result["output_ids"], verify_steps([result])) == (expected, [(len(expected) + 3) // 5])


def mixed_batch():
    """Every feature, between requests that have none."""
    params = [SEEDED | own for own in (*LOGITS_PARAMS, {}, {"speculative": False}, {})]
    params.append(UNDER_SCHEMA | {"sampling_seed": 1, "max_new_tokens": 60, "presence_penalty": 1})
    params.append({"regex": "(ab|c){30}", "sampling_seed": 2, "max_new_tokens": 70})
    prompts = [PROMPTS[n % 3] for n in range(len(params))]
    asks = [n % 2 == 0 for n in range(len(params))]
    return_params = {"return_logprob": asks, "logprob_start_len": 2, "return_hidden_states": asks}
    return {"input_ids": prompts, "sampling_params": params, **return_params}


def assert_same_results(results, expected):
    assert output_ids(results) == output_ids(expected)
    for result, reference in zip(results, expected, strict=True):
        ours, theirs = (logprobs_of(each["meta_info"]) for each in (result, reference))
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


def logprobs_of(meta):
    entries = meta.get("input_token_logprobs", [])[1:] + meta.get("output_token_logprobs", [])
    return [entry[:2] for entry in entries], meta.get("hidden_states", [])


@pytest.fixture(scope="module")
def expected_of_mixed(target):
    return make_engine(target, max_running_requests=1).generate(**mixed_batch())


@pytest.mark.parametrize(
    "settings",
    [
        {"speculative_ngram_merge": "on"},
        {"shape": None},
        {"max_total_tokens": 150, "chunked_prefill_size": 7, "page_size": 4},
        {"tp_size": 2, "device": "cpu"},
        {"tp_size": 2, "attn_dp_size": 2, "device": "cpu"},
        pytest.param(
            {"speculative_draft_placement": "dedicated", "device": "cpu"}, marks=pytest.mark.slow
        ),
    ],
    ids=["n-gram branch", "self-tuning", "preempted", "TP", "attention groups", "dedicated"],
)
def test_a_mixed_batch_equals_plain_solo_runs(target, head, expected_of_mixed, settings):
    with make_engine(target, head, **settings) as engine:
        for _ in range(2):  # the second finds its prompts in the cache
            assert_same_results(engine.generate(**mixed_batch()), expected_of_mixed)
        if "max_total_tokens" in settings:
            assert coordinator_of(engine).counts().num_preemptions
        assert coordinator_of(engine).pages().held == 0


@pytest.mark.parametrize("penalty", [0, 1])  # which changes the step's own logits
@pytest.mark.parametrize("length", [1, 59, 60, 61, 127, 128, 129])
def test_logprobs_equal_transformers(speculating, oracle, length, penalty):
    (prompt,), params = tiny.prompts(length), SEEDED | {"presence_penalty": penalty}
    result = speculating.generate(None, params, prompt, **EVERYTHING)
    meta, text = result["meta_info"], prompt + result["output_ids"]
    reference = oracle(torch.tensor([text[:-1]]), output_hidden_states=True)
    logprobs = reference.logits[0].log_softmax(1)

    def both(name):
        return meta[f"input_{name}"][1:] + meta[f"output_{name}"]

    def check(entries, tokens):
        assert [[entry[1] for entry in row] for row in entries] == tokens.tolist()
        values = torch.tensor([[entry[0] for entry in row] for row in entries])
        torch.testing.assert_close(values, logprobs.gather(1, tokens), atol=2e-4, rtol=0)

    assert meta["input_token_logprobs"][0] == [None, prompt[0], None]
    assert len(meta["output_token_logprobs"]) == 40
    check([[entry] for entry in both("token_logprobs")], torch.tensor(text[1:])[:, None])
    check(both("top_logprobs"), logprobs.topk(3).indices)
    check(both("token_ids_logprobs"), torch.tensor([[9, 4]] * (len(text) - 1)))
    of_prompt, *of_output = meta["hidden_states"]
    hidden = torch.tensor(of_prompt + of_output)
    torch.testing.assert_close(hidden, reference.hidden_states[-1][0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_output_logprobs_do_not_run_the_lm_head_again(target, head, monkeypatch, mode):
    engine = make_engine(target, head, disable_cuda_graph=True, logprobs_mode=mode)
    calls, num_rows = record_calls(monkeypatch, step_of(engine).target.lm_head, "logits"), []
    for asked in (False, True):
        del calls[:]
        engine.flush_cache()
        engine.generate(None, SEEDED, PROMPTS, return_logprob=asked)
        num_rows.append(sum(map(len, calls)))
    assert num_rows[1] == num_rows[0] + len(PROMPTS)  # each first token, which ends a prefill


def test_prompt_logprobs_use_the_prefix_cache_up_to_their_start(speculating):
    (prompt,), params = tiny.prompts(50, seed=9), {"max_new_tokens": 0}
    whole, part = (
        speculating.generate(None, params, prompt, return_logprob=True, logprob_start_len=start)
        for start in (0, 22)
    )
    assert (part["output_ids"], part["meta_info"]["cached_tokens"]) == ([], 20)
    ours, theirs = logprobs_of(part["meta_info"]), logprobs_of(whole["meta_info"])
    torch.testing.assert_close(ours[0], theirs[0][22:], atol=2e-4, rtol=0)


def test_logprobs_end_with_a_stop_among_the_accepted_tokens(target, head, plain):
    tokens = plain.generate(None, SEEDED, PROMPTS[0])["output_ids"]
    engine = scripted(target, head, PROMPTS[0] + tokens)
    for limit in range(1, 8):
        params = SEEDED | {"max_new_tokens": limit}
        meta = engine.generate(None, params, PROMPTS[0], **EVERYTHING)["meta_info"]
        assert [token for _, token, _ in meta["output_token_logprobs"]] == tokens[:limit]
        assert len(meta["hidden_states"]) == limit


def test_a_schema_while_the_draft_breaks_it(speculating, plain):
    params = UNDER_SCHEMA | {"n": 8, "sampling_seed": 0}
    results = speculating.generate("JSON:", params)
    for result in results:
        jsonschema.validate(json.loads(result["text"]), SCHEMA)
    assert len({result["text"] for result in results}) == 8
    assert output_ids(results) == output_ids(plain.generate("JSON:", params))


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[a-f]{20}-\d{9}"}, r"[a-f]{20}-[0-9]{9}"),
        ({"ebnf": 'root ::= word "," word\nword ::= [x-z]{12}'}, "[x-z]{12},[x-z]{12}"),
    ],
    ids=["regex", "ebnf"],
)
def test_each_node_has_its_own_mask(target, head, plain, constraint, pattern):
    params = {"sampling_seed": 3} | constraint
    expected = plain.generate(None, params, PROMPTS[0])
    assert re.fullmatch(pattern, expected["text"])
    engine = scripted(target, head, PROMPTS[0] + expected["output_ids"])
    result = engine.generate(None, params, PROMPTS[0])
    assert result["output_ids"] == expected["output_ids"]
    assert verify_steps([result]) == [(len(result["output_ids"]) + 3) // 5]


def test_forced_tokens_are_drafted_for_requests_that_speculate(target, head):
    engine, text = scripted(target, head, [0] * 600), "0123456789" * 4
    results = engine.generate(["a", "b"], [{"regex": text}, {"regex": text, "speculative": False}])
    assert [result["text"] for result in results] == [text, text]
    assert verify_steps(results) == [8, 40]


def test_a_batch_does_not_wait_for_the_tree_of_one_request(target, head):
    free, text = GREEDY | {"max_new_tokens": 200}, "0123456789" * 4
    *_, bound = scripted(target, head, [0] * 600).generate(["a"] * 3, [free, free, {"regex": text}])
    assert (bound["text"], verify_steps([bound])) == (text, [40])


def test_a_grammar_compiles_while_others_generate(target, head, monkeypatch):
    may_finish, compile_grammar = threading.Event(), grammar_masks.compile_grammar
    monkeypatch.setattr(
        grammar_masks,
        "compile_grammar",
        lambda *given: may_finish.wait(60) and compile_grammar(*given),
    )
    client = client_of(make_engine(target, head))
    free, bound = (
        client.input_processor.process("a", SamplingParams(**params))
        for params in (GREEDY | {"max_new_tokens": 400}, {"regex": "yes"})
    )
    client.add_request(free)
    client.step()
    client.add_request(bound)
    for _ in range(10):
        assert client.step() == [free]
    may_finish.set()
    while not bound.finish_reason:
        client.step()
    assert (bound.text, free.finish_reason) == ("yes", None)


def test_a_grammar_that_gives_out_fails_its_request_alone(target, head, plain, monkeypatch):
    limits = LLParserLimits(max_lexer_states=40)
    monkeypatch.setattr(
        grammar_masks,
        "compile_grammar",
        lambda *given: LLMatcher(*given, log_level=0, limits=limits),
    )
    failed, spared = make_engine(target, head).generate(["a", "b"], [{"regex": "[ab]{99}"}, GREEDY])
    assert failed["meta_info"]["finish_reason"]["type"] == "abort"
    assert "the grammar failed" in failed["meta_info"]["finish_reason"]["message"]
    assert re.fullmatch("[ab]*", failed["text"])
    assert spared["output_ids"] == plain.generate("b", GREEDY)["output_ids"]


def test_speculation_can_be_turned_off_for_one_request(target, head, speculating):
    off = GREEDY | {"speculative": False}
    with_draft, without = speculating.generate(["Hi", "Hi"], [GREEDY, off])
    assert with_draft["output_ids"] == without["output_ids"]
    assert tokens_a_step([with_draft]) > 1.2
    assert verify_steps([without]) == [39]

    tuned = make_engine(target, head, None)
    assert verify_steps([tuned.generate("Hi", off)]) == [39]
    assert coordinator_of(tuned).tuner.shape.depth == 0


def test_the_models_own_defaults(target, tmp_path, plain):
    folder = tiny.edited_copy(target, tmp_path)
    defaults = {"temperature": 0.6, "top_k": 4, "repetition_penalty": 1.3}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"do_sample": True}))

    def answer(engine, **params):
        return engine.generate("Hi", {"sampling_seed": 1, "max_new_tokens": 30} | params)["text"]

    engine = make_engine(folder)
    assert answer(engine) == answer(plain, **defaults) != answer(plain)
    assert answer(engine, temperature=1, top_k=-1, repetition_penalty=1) == answer(plain)
    assert answer(make_engine(folder, sampling_defaults="openai")) == answer(plain)
    (folder / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(ValueError, match=r"generation_config\.json: top_p.*--sampling-defaults"):
        make_engine(folder)


@pytest.mark.gpu
def test_the_largest_step_with_logprobs_beside_a_full_chunk(target, head):
    engine = make_engine(
        target, head, (7, 8, 64), max_running_requests=32, chunked_prefill_size=256
    )
    prompts = tiny.prompts(*[3] * 31, 400)
    results = engine.generate(None, GREEDY, prompts, **EVERYTHING | {"top_logprobs_num": 128})
    assert all(len(r["meta_info"]["output_top_logprobs"]) == 40 for r in results)
    assert worker_of(engine).graphs.split


@pytest.mark.parametrize("in_config", [0, None])
def test_a_grammar_ends_at_the_end_token_that_only_the_tokenizer_names(target, tmp_path, in_config):
    folder = tiny.edited_copy(target, tmp_path, eos_token_id=in_config)
    (folder / "generation_config.json").unlink()
    params = {"regex": "a+", "logit_bias": {tiny.EOS: 100, 0: -100}}
    assert make_engine(folder).generate("Hi", params)["output_ids"] == [64, tiny.EOS]


@pytest.mark.parametrize("stop_token", [31, 259])  # one is the sign bit of a mask's word
def test_a_grammar_ends_at_a_stop_token_only_where_it_may_end(speculating, stop_token):
    params = {"regex": "a{3,}", "stop_token_ids": [stop_token], "logit_bias": {stop_token: 100}}
    assert speculating.generate("Hi", params)["output_ids"] == [64, 64, 64, stop_token]


def test_the_grammars_of_an_interrupted_batch_are_forgotten(target):
    engine = make_engine(target)
    client = client_of(engine)
    client.add_request(client.input_processor.process("a", SamplingParams(regex="b{9}")))
    client.step()
    client.reset()
    engine.generate("a", GREEDY)
    assert not worker_of(engine)._host_sampler._grammars._grammars


def test_prompt_logprobs_have_vllms_form(speculating, oracle):
    prompt = PROMPTS[1]
    with torch.no_grad():
        expected = oracle(torch.tensor([prompt])).logits[0].log_softmax(1)
    asked = {"prompt_logprobs": 3, "return_logprob": True, "top_logprobs_num": 1}
    for _cold_then_cached in range(2):
        info = speculating.generate(None, GREEDY, prompt, **asked)["meta_info"]
        first, *items = info["prompt_logprobs"]
        assert first is None
        assert {len(top) for top in info["output_top_logprobs"]} == {1}
        for token, item, logprobs in zip(prompt[1:], items, expected[:-1], strict=True):
            order = logprobs.argsort(descending=True).tolist()
            assert set(map(int, item)) == {token, *order[:3]}
            for id_, fields in item.items():
                assert fields["logprob"] == pytest.approx(logprobs[int(id_)].item(), abs=1e-3)
                assert fields["rank"] == order.index(int(id_)) + 1


def test_a_cached_prefix_serves_only_its_own_salt(speculating):
    def num_cached(salt):
        params = {"max_new_tokens": 1, "cache_salt": salt}
        return speculating.generate("salted" * 4, params)["meta_info"]["cached_tokens"]

    assert list(map(num_cached, ["a", "b", None, "a", "c", None])) == [0, 0, 0, 20, 0, 20]
