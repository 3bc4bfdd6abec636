"""A broken drafter only loses speed, so equal text proves nothing here: these check its logits."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from outrider.configs.errors import ConfigError
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShape
from outrider.workers.drafters import levels
from outrider.workers.messages import TrainingSample
from outrider.workers.training.data import collate
from outrider.workers.training.eagle3 import TrainableHead
from tests.support import tiny
from tests.support.engines import (
    GREEDY,
    SEEDED,
    config_of,
    coordinator_of,
    make_engine,
    output_ids,
    record_calls,
    step_of,
    tokens_a_step,
    verify_steps,
)

PROMPT = tiny.prompts(45)[0]
ONE_TOKEN = GREEDY | {"max_new_tokens": 1}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4, check_device=False)


@torch.no_grad()
def training_logits(engine, model, head, tokens, num_drafted):
    """What the training module, fed by transformers, predicts after the last drafted token."""
    config = config_of(engine).draft.config
    module, tensors = TrainableHead(config), load_file(head / "model.safetensors")
    for name, parameter in module.tensors().items():
        parameter.copy_(tensors[name])
    module.fc.weight.copy_(tensors["fc.weight"])
    aux_hidden_states = model(torch.tensor([[*tokens, 0]]), output_hidden_states=True).hidden_states
    features = torch.cat([aux_hidden_states[layer] for layer in config.aux_layers], dim=-1)
    text = collate([TrainingSample([*tokens, 0], 1)], torch.device("cpu"))
    *_, logits = module(features[0], aux_hidden_states[0][0], text, num_drafted + 1)
    return logits[0, len(tokens) - num_drafted - 2]


@pytest.mark.parametrize("num_tokens", [1, 20], ids=["after prefill", "after accepted runs"])
def test_every_node_has_the_logits_that_training_gives_its_path(
    target, head, monkeypatch, num_tokens
):
    engine = make_engine(target, head, (3, 3, 10), disable_cuda_graph=True)
    logits = record_calls(monkeypatch, step_of(engine).draft_runner.drafter, "logits")
    frontiers = record_calls(monkeypatch, levels, "grow")
    text = PROMPT + engine.generate(input_ids=PROMPT, sampling_params=GREEDY)["output_ids"]
    engine.generate(input_ids=PROMPT, sampling_params=GREEDY | {"max_new_tokens": num_tokens})

    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    paths = [text[: int(step_of(engine).requests.lengths[0]) + 1]]
    for depth in range(3):
        for path, actual in zip(paths, logits[depth - 3], strict=True):
            assert_close(actual, training_logits(engine, model, head, path, depth))
        frontier = frontiers[depth - 3]
        children = zip(frontier.sources[0].tolist(), frontier.tokens[0].tolist(), strict=True)
        paths = [[*paths[source], token] for source, token in children]


def proposal(engine, monkeypatch, prompt):
    """The draft's logits and KV after `prompt`, and how much of it was cached."""
    runner = step_of(engine)
    logits = record_calls(monkeypatch, runner.draft_runner.drafter, "logits")
    result = engine.generate(input_ids=prompt, sampling_params=ONE_TOKEN)
    slots = runner.requests.page_table.slots(
        0, torch.arange(len(prompt), device=runner.requests.device)
    )
    state = (
        logits[-4:],
        runner.draft_runner.kv[:, :, slots],
        [column[0] for column in runner.requests.trees],
    )
    return state, result["meta_info"]["cached_tokens"]


@pytest.mark.parametrize("chunk_size", [1, 7, len(PROMPT) - 1])
def test_chunking_changes_no_proposal(target, head, monkeypatch, chunk_size):
    whole, chunked = (
        make_engine(target, head, chunked_prefill_size=size, disable_cuda_graph=True)
        for size in (len(PROMPT), chunk_size)
    )
    assert_close(proposal(chunked, monkeypatch, PROMPT), proposal(whole, monkeypatch, PROMPT))


@pytest.mark.parametrize(
    ("page_size", "num_shared", "num_cached"),
    [(16, 32, 16), (16, 33, 32), (16, 40, 32), (1, 32, 31)],
)
def test_a_cached_prefix_changes_no_proposal(
    target, head, monkeypatch, page_size, num_shared, num_cached
):
    cold, warm = (
        make_engine(target, head, page_size=page_size, disable_cuda_graph=True) for _ in range(2)
    )
    warm.generate(input_ids=PROMPT, sampling_params=GREEDY)
    prompt = [*PROMPT[:num_shared], PROMPT[num_shared] ^ 1, 5, 6]
    expected, _ = proposal(cold, monkeypatch, prompt)
    assert_close(proposal(warm, monkeypatch, prompt), (expected, num_cached))


def test_cached_output_changes_no_proposal(target, head, monkeypatch):
    cold, warm = (make_engine(target, head, page_size=1, disable_cuda_graph=True) for _ in range(2))
    prompt = [*PROMPT, *warm.generate(input_ids=PROMPT, sampling_params=GREEDY)["output_ids"], 9]
    expected, _ = proposal(cold, monkeypatch, prompt)
    assert_close(proposal(warm, monkeypatch, prompt), (expected, len(prompt) - 2))


def test_the_draft_keeps_up_while_speculation_is_off(target, head, monkeypatch):
    cold, idle = (
        make_engine(target, head, shape=None, page_size=1, disable_cuda_graph=True)
        for _ in range(2)
    )
    monkeypatch.setattr(coordinator_of(idle).tuner, "choose", lambda _: NO_SPECULATION)
    prompt = [*PROMPT, *idle.generate(input_ids=PROMPT, sampling_params=GREEDY)["output_ids"], 9]
    for engine in (cold, idle):
        monkeypatch.setattr(coordinator_of(engine).tuner, "choose", lambda _: TreeShape(4, 4, 8))
    (logits, kv, _), _ = proposal(cold, monkeypatch, prompt)
    (idle_logits, idle_kv, _), num_cached = proposal(idle, monkeypatch, prompt)
    assert num_cached == len(prompt) - 2
    assert_close((idle_logits, idle_kv), (logits, kv))


def test_sampled_requests_are_drafted_with_their_own_noise(target, head):
    # So hot that the noise all but decides: without it, a guess would almost never be right.
    hot = GREEDY | {"temperature": 20, "sampling_seed": 1}
    results = make_engine(target, head, (4, 1, 5)).generate(
        input_ids=tiny.prompts(9, 9), sampling_params=hot
    )
    assert tokens_a_step(results) > 3


def test_a_head_that_declares_64_positions_serves_the_full_context(target, head, tmp_path):
    short = tiny.edited_copy(head, tmp_path, max_position_embeddings=64)
    results = [
        make_engine(target, folder).generate(
            input_ids=tiny.prompts(470), sampling_params=SEEDED | {"max_new_tokens": None}
        )
        for folder in (short, head)
    ]
    assert len(output_ids(results[0])[0]) == 512 - 470
    assert verify_steps(results[0]) == verify_steps(results[1])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (
            {"tensors": {"midlayer.hidden_norm.weight": None}},
            "lacks the tensor midlayer.hidden_norm",
        ),
        ({"tensors": {"d2t": None}}, "lacks the tensor d2t"),
        ({"tensors": {"d2t": torch.arange(240)}}, "d2t must hold offsets"),
        ({"tensors": {"input_norm.weight": torch.ones(144)}}, "no use for: input_norm.weight"),
        ({"tensors": {"fc.weight": torch.ones(48, 96)}}, r"fc.weight .* has shape \[48, 96\]"),
        ({"vocab_size": 300}, "another model: its vocab_size is 300"),
        ({"hidden_size": 96}, "another model: its hidden_size is 96"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 30]}}, "another model"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, r"fc.weight .* should have \[48, 48\]"),
        ({"eagle_config": None, "target_layer_ids": [1, 2, 30]}, "another model"),
        ({"draft_vocab_size": "240"}, "draft_vocab_size"),
        ({"norm_before_residual": "yes"}, "norm_before_residual"),
        ({"fc_norm": True}, "lacks the tensor fc_norm.0.weight"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(target, head, tmp_path, edit, cause):
    with pytest.raises(ConfigError, match=cause):
        make_engine(target, tiny.edited_copy(head, tmp_path, **edit))
