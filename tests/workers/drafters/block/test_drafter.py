import pytest
import torch
import transformers

from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from tests.support import block_drafts, tiny
from tests.support.block_drafts import BLOCK, FORMATS, MASK
from tests.support.engines import (
    GREEDY,
    SEEDED,
    make_engine,
    output_ids,
    record_calls,
    step_of,
    verify_steps,
)
from tests.workers.drafters.through_kernels import check_proposal_through_kernels

(PROMPT,) = tiny.prompts(40)
HOT = SEEDED | {
    "temperature": 100,
    "top_k": -1,
    "top_p": 1,
}  # the shared noise makes any draft right


@pytest.fixture(scope="module")
def model(target):
    return transformers.AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=1e-4)


def drafts(target, draft, monkeypatch):
    """The text, logits and candidates of each step: from a cold cache, and then from a warm one."""
    engine = make_engine(target, draft, (4, 3, 9), chunked_prefill_size=24, disable_cuda_graph=True)
    drafter = step_of(engine).draft_runner.drafter
    logits, steps, propose = record_calls(monkeypatch, drafter, "logits"), [], drafter.propose

    def recording(progress, roots, *rest):
        steps.append((int(roots.positions[0]) + 1, candidates := propose(progress, roots, *rest)))
        return candidates

    monkeypatch.setattr(drafter, "propose", recording)
    for num_cached in (0, 32):
        del logits[:], steps[:]
        result = engine.generate(input_ids=PROMPT, sampling_params=GREEDY | {"max_new_tokens": 4})
        assert result["meta_info"]["cached_tokens"] == num_cached
        for (length, candidates), own in list(zip(steps, logits, strict=True))[:3]:
            text = (PROMPT + result["output_ids"])[:length]
            yield text, own[0].cpu(), [column[0].tolist() for column in candidates]


@pytest.mark.parametrize("name", FORMATS)
def test_logits_and_every_nodes_score_equal_the_references(
    target, model, tmp_path, monkeypatch, name
):
    reference = FORMATS[name]
    for text, logits, candidates in drafts(target, reference.save(tmp_path), monkeypatch):
        hidden = reference.hidden(model, text)
        assert_close(logits, reference.logits(model, hidden)[:4])
        paths, scores = {-1: text[-1:]}, {-1: 0}
        for node, (token, parent, score) in enumerate(zip(*candidates, strict=True)):
            own = logits[len(paths[parent]) - 1]
            logprobs = (own + reference.correction(hidden, paths[parent])).log_softmax(0)
            if reference.is_dflash_2:  # among the shortlist, which keeps its share of the whole
                top = own.log_softmax(0).topk(6)
                shared = logprobs[top.indices].log_softmax(0) + top.values.logsumexp(0)
                logprobs = torch.full_like(own, -torch.inf).index_copy(0, top.indices, shared)
            best = logprobs.topk(3)
            assert token == reference.tokens[best.indices[node % 3]]
            assert score == pytest.approx(scores[parent] + best.values[node % 3].item(), abs=2e-3)
            paths[node], scores[node] = [*paths[parent], token], score
        assert max(map(len, paths.values())) == 5


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("z-lab")])
def test_the_reference_equals_the_dflash_package(model, tmp_path, name):
    package, reference = pytest.importorskip("dflash.model"), FORMATS[name]
    theirs = getattr(package, reference.config["architectures"][0])
    theirs = theirs.from_pretrained(reference.save(tmp_path)).requires_grad_(False)
    scale = reference.config["dflash_config"].get("input_embedding_scale", 1)
    hidden = theirs(
        position_ids=torch.arange(len(PROMPT) - 1 + BLOCK)[None],
        noise_embedding=model.model.embed_tokens.weight[None, [PROMPT[-1], *[MASK] * 4]] * scale,
        target_hidden=package.extract_context_feature(
            model(torch.tensor([PROMPT[:-1]]), output_hidden_states=True).hidden_states,
            theirs.target_layer_ids,
        ),
        is_causal=None,
    )[:, 1:]
    ours = reference.hidden(model, PROMPT)
    assert_close(
        logits := reference.logits(model, ours), theirs.compute_logits(hidden, model.lm_head)[0]
    )
    if reference.is_dflash_2:
        path = PROMPT[-1:]
        for own in logits:
            top = own.topk(6).indices
            path.append(int(top[(own + reference.correction(ours, path))[top].argmax()]))
        walked = theirs.propose(hidden, torch.tensor(path[:1]), model.lm_head, 0)[0]
        assert walked[0].tolist() == path[1:]


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("speculators")])
def test_the_reference_equals_the_speculators_package(model, tmp_path, name):
    package, reference = pytest.importorskip("speculators"), FORMATS[name]
    kind = reference.config["speculators_model_type"]
    config = package.SpeculatorModelConfig.registry[kind](**reference.config)
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = package.SpeculatorModel.registry[kind](config).requires_grad_(False)
    borrowed = {"embed_tokens.weight": model.model.embed_tokens.weight}
    borrowed["lm_head.weight"] = model.lm_head.weight
    reference.save(tmp_path)
    assert not theirs.load_state_dict(borrowed | reference.tensors, strict=False).unexpected_keys

    text, root = [*PROMPT, *[0] * 2 * BLOCK], len(PROMPT) - 1
    features, tokens = block_drafts.features(model, [*text, 0])[None], torch.tensor([text])
    is_root = (torch.arange(len(text)) == root).float()[None]
    inputs = (features, tokens, is_root, features[..., :48], torch.zeros_like(tokens))
    with torch.compiler.set_stance("force_eager"):
        hidden, logits, *_ = theirs._backbone_forward(*inputs, max_anchors=1)
    ours = reference.hidden(model, PROMPT)
    assert_close(reference.logits(model, ours), logits[0, not reference.is_shifted :])
    if reference.markov:
        bias = theirs.markov_head.block_bias(prev_token_ids=tokens[:, :BLOCK], hidden_states=hidden)
        for slot in range(BLOCK):
            assert_close(reference.correction(ours, text[: slot + 1]), bias[0, slot])


@pytest.mark.parametrize("name", ["z-lab 2", "speculators' DSpark"])
def test_through_the_interpreted_kernels(target, tmp_path, monkeypatch, name):
    check_proposal_through_kernels(target, FORMATS[name].save(tmp_path), monkeypatch)


def check_output_equals_plain(target, draft, shape=(4, 3, 12), **settings):
    prompts, params = tiny.prompts(5, 70, 1, 33), [GREEDY, SEEDED, HOT, HOT]
    plain, results = (
        engine.generate(input_ids=prompts, sampling_params=params)
        for engine in (make_engine(target), make_engine(target, draft, shape, **settings))
    )
    assert output_ids(results) == output_ids(plain)
    return verify_steps(results)


@pytest.mark.parametrize("name", ["z-lab", "z-lab 2", "DeepSpec's RNN"])
def test_output_equals_plain_and_the_guesses_share_the_targets_noise(target, tmp_path, name):
    """With pages of one token, a block that overran its slots would harm another request."""
    steps = check_output_equals_plain(target, FORMATS[name].save(tmp_path), page_size=1)
    assert max(steps[2:]) <= 16


@pytest.mark.parametrize("family", ["Qwen3_5", "Gemma4"])
def test_hybrid_and_windowed_targets_with_self_tuning(families, hybrids, tmp_path, family):
    draft = FORMATS["SpecForge's DSpark"].save(tmp_path)
    settings = {"speculative_ngram_merge": "on", "max_running_requests": 2}
    check_output_equals_plain((families | hybrids)[family], draft, None, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["z-lab 2", "speculators' DSpark"])
@pytest.mark.parametrize(
    "layout",
    [{"tp_size": 2}, {"speculative_draft_placement": "dedicated"}],
    ids=["TP", "dedicated"],
)
def test_other_layouts_draft_as_one_rank_does(target, tmp_path, name, layout):
    draft = FORMATS[name].save(tmp_path)
    steps = check_output_equals_plain(target, draft, device="cpu", **layout)
    assert steps == check_output_equals_plain(target, draft)


@pytest.mark.parametrize(
    ("flags", "shapes"),
    [
        ({}, ["(0,0,1)", "(1,1,2)", "(3,1,4)", "(4,3,8)", "(4,4,16)", "(4,6,32)", "(4,8,64)"]),
        ({"speculative_num_steps": 1, "speculative_eagle_topk": 1}, None),
        ({"speculative_num_steps": 1, "speculative_num_draft_tokens": 5}, ["(4,1,5)"]),
        ({"speculative_dflash_block_size": 4}, ["(3,1,4)"]),
        ({"speculative_dspark_block_size": 3}, ["(3,1,4)"]),
        ({"speculative_config": {"method": "dflash", "num_speculative_tokens": 1}}, ["(1,1,2)"]),
        ({"speculative_config": {"method": "dspark", "num_speculative_tokens": 15}}, ["(4,1,5)"]),
        ({"speculative_eagle_topk": 4, "speculative_num_draft_tokens": 20}, ["(4,4,20)"]),
    ],
)
def test_what_the_peers_flags_mean(target, tmp_path, flags, shapes):
    paths = {
        "model_path": str(target),
        "speculative_draft_model_path": str(FORMATS["z-lab"].save(tmp_path)),
    }
    config = resolve(Settings.parse(paths | flags), Hardware(0, False))
    assert config.draft.algorithm == "DFLASH"
    assert config.tree_shapes.is_fixed == (len(shapes or "no") == 1)
    assert shapes in (None, list(map(str, config.tree_shapes.max_rows)))
    assert config.tree_shapes.lookahead >= BLOCK + 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dflash_config": {"mask_token_id": 260}}, "mask_token_id that the target lacks"),
        ({"dflash_config": {}}, "mask_token_id"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 9]}}, "another model"),
        ({"dflash_config": {"mask_token_id": 1, "projector_type": "domino"}}, "projector_type"),
        ({"block_size": 65}, "block_size"),
        ({"hidden_size": 64}, "its hidden_size is 64"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(target, tmp_path, fields, cause):
    draft = tiny.edited_copy(FORMATS["z-lab"].save(tmp_path), tmp_path / "edited", **fields)
    with pytest.raises(ConfigError, match=cause):
        make_engine(target, draft)
