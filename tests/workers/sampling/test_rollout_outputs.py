"""What trainers ask for beside the tokens equals what transformers computes for the same text."""

import base64

import numpy as np
import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.draft_heads import target_states
from tests.support.engines import GREEDY, SEEDED, make_engine, tokens_a_step

PROMPTS = [prompt * 2 for prompt in tiny.prompts(4, 35)]


def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def unpack(result, name, dtype, *row_shape):
    raw = np.frombuffer(base64.b64decode(result["meta_info"][name]), dtype)
    return torch.tensor(raw).view(-1, *row_shape)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Glm4Moe", {}),  # its first layer is dense
        ("Qwen3Next", {}),  # its shared expert has a route
        pytest.param(
            "Glm4Moe", {"tp_size": 2, "attn_dp_size": 2, "device": "cpu"}, marks=pytest.mark.slow
        ),
    ],
)
def test_routed_experts(families, hybrids, family, settings):
    folder = (families | hybrids)[family]
    model, chosen = reference(folder), {}
    for index, layer in enumerate(model.model.layers):
        if experts := getattr(layer.mlp, "experts", None):
            experts.register_forward_pre_hook(lambda _, x, n=index: chosen.update({n: x[1]}))
    flags = {"speculative_algorithm": "NGRAM", "enable_return_routed_experts": True} | settings
    shape = (len(model.model.layers), model.config.num_experts_per_tok)
    with make_engine(folder, shape=None, **flags) as engine:
        for starts in ([0, 0], [8, 40]):  # the second time, a prefix may come from the cache
            asked = {"return_routed_experts": True, "routed_experts_start_len": starts}
            results = engine.generate(input_ids=PROMPTS, sampling_params=GREEDY, **asked)
            for prompt, start, result in zip(PROMPTS, starts, results, strict=True):
                model(torch.tensor([prompt + result["output_ids"][:-1]]))
                zeros = torch.zeros_like(chosen[shape[0] - 1])
                expected = torch.stack([chosen.get(n, zeros) for n in range(shape[0])], 1)[start:]
                routed = unpack(result, "routed_experts", np.int32, *shape)
                assert routed.sort().values.tolist() == expected.sort().values.tolist()


def test_aux_hidden_states(target, head):
    engine, model = make_engine(target, head, aux_hidden_state_layers=[4, 1]), reference(target)
    asked = {"return_aux_hidden_states": [True, True], "return_logprob": [False, True]}
    results = engine.generate(input_ids=PROMPTS, sampling_params=GREEDY, **asked)
    assert tokens_a_step(results) > 1.5
    for prompt, result in zip(PROMPTS, results, strict=True):
        states = target_states(model, prompt + result["output_ids"][:-1])
        returned = unpack(result, "aux_hidden_states", np.float32, 2, 48)
        expected = torch.stack([states[4], states[1]], 1)
        torch.testing.assert_close(returned, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("params", [SEEDED, GREEDY])
def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(target, head, params):
    engine = make_engine(target, head, logprobs_mode="processed_logprobs")
    asked = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": [5]}
    params = params | {"repetition_penalty": 1.3}
    steps = [transformers.RepetitionPenaltyLogitsProcessor(1.3)]
    if params["temperature"]:
        steps += [
            transformers.TemperatureLogitsWarper(params["temperature"]),
            transformers.TopKLogitsWarper(params["top_k"]),
            transformers.TopPLogitsWarper(params["top_p"]),
            transformers.MinPLogitsWarper(params["min_p"]),
        ]
    model, process = reference(target), transformers.LogitsProcessorList(steps)
    results = engine.generate(input_ids=PROMPTS, sampling_params=params, **asked)
    for prompt, result in zip(PROMPTS, results, strict=True):
        text, meta = torch.tensor([prompt + result["output_ids"]]), result["meta_info"]
        logits = model(text).logits[0, :-1]
        for position in range(len(prompt) - 1, len(logits)):
            logits[position] = process(text[:, : position + 1], logits[position][None])[0]
        logprobs = logits.log_softmax(1).clamp(min=-9999)
        returned = [row[0] for row in meta["input_token_logprobs"][1:]]
        returned += [row[0] for row in meta["output_token_logprobs"]]
        assert returned == pytest.approx(logprobs.gather(1, text.T[1:])[:, 0].tolist(), abs=1e-3)
        of_token = [own[0][0] for own in meta["output_token_ids_logprobs"]]
        assert of_token == pytest.approx(logprobs[len(prompt) - 1 :, 5].tolist(), abs=1e-3)


def test_each_needs_its_flag(target):
    engine = make_engine(target)
    with pytest.raises(ValueError, match="needs --enable-return-routed-experts"):
        engine.generate(input_ids=[1], return_routed_experts=True)
    with pytest.raises(ValueError, match="needs --aux-hidden-state-layers"):
        engine.generate(input_ids=[1], return_aux_hidden_states=True)
    with pytest.raises(ValueError, match="needs a model with experts"):
        make_engine(target, enable_return_routed_experts=True)
    with pytest.raises(ValueError, match="go from 0 to 4"):
        make_engine(target, aux_hidden_state_layers=[5])
