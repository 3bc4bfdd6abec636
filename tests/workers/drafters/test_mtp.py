import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, modeling_layers

from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from outrider.workers.drafters import levels
from tests.support import fp8, mtp, tiny
from tests.support.draft_heads import DIALECTS
from tests.support.engines import (
    GREEDY,
    SEEDED,
    coordinator_of,
    make_engine,
    output_ids,
    record_calls,
    step_of,
    tokens_a_step,
    verify_steps,
)

NEXTN = {"speculative_algorithm": "NEXTN"}
FAMILIES = ["DeepseekV3", "Glm4Moe", pytest.param("Glm4MoeLite", marks=pytest.mark.slow)]
PROMPTS = tiny.prompts(5, 130, 30, 1)


@pytest.fixture(scope="module")
def families(families, tmp_path_factory):
    """With a larger embedding, so that the last token decides still more of the next."""

    def steadier(folder):
        name = "model.embed_tokens.weight"
        tensors = {name: 2 * load_file(folder / "model.safetensors")[name]}
        return tiny.edited_copy(folder, tmp_path_factory.mktemp("steadier"), tensors)

    return {name: steadier(families[name]) for name in ("DeepseekV3", "Glm4Moe", "Glm4MoeLite")}


@pytest.fixture(scope="module")
def models(families, tmp_path_factory):
    """Each has its prediction layer among its own tensors."""
    return {
        name: mtp.save_with_layer(tmp_path_factory.mktemp(name), folder)
        for name, folder in families.items()
    }


@pytest.fixture(scope="module")
def export(families, tmp_path_factory):
    return mtp.save_export(tmp_path_factory.mktemp("export"), families["DeepseekV3"])


def answers(engine):
    with engine:
        results = engine.generate(input_ids=PROMPTS, sampling_params=[GREEDY, SEEDED] * 2)
        assert coordinator_of(engine).pages().held == 0
    return results


@torch.no_grad()
def oracle_logits(model, predictor, tokens, num_drafted):
    """After the last token. Each drafted token is paired with the layer's own last output."""
    tokens, num_entries = torch.tensor([tokens]), len(tokens) - num_drafted - 1
    hidden = model.model(tokens[:, :num_entries]).last_hidden_state
    for end in range(num_entries + 1, tokens.shape[1] + 1):
        positions = torch.arange(1, end)[None]
        output = predictor.forward_layer(0, hidden, positions, None, input_ids=tokens[:, 1:end])
        hidden = torch.cat([hidden, output[:, -1:]], dim=1)
    return predictor.shared_head(hidden[0, -1])


@pytest.mark.skipif(
    not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"),
    reason="needs a transformers that runs one prediction layer at a time",
)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("num_tokens", [1, 20], ids=["after prefill", "after accepted runs"])
def test_every_node_has_transformers_logits(families, models, monkeypatch, family, num_tokens):
    model = AutoModelForCausalLM.from_pretrained(families[family], dtype=torch.float32)
    predictor, prompt = mtp.oracle(model, families[family]), tiny.prompts(70)[0]
    engine = make_engine(models[family], None, (3, 3, 10), disable_cuda_graph=True, **NEXTN)
    logits = record_calls(monkeypatch, step_of(engine).draft_runner.drafter, "logits")
    frontiers = record_calls(monkeypatch, levels, "grow")
    text = prompt + engine.generate(input_ids=prompt, sampling_params=GREEDY)["output_ids"]
    engine.generate(input_ids=prompt, sampling_params=GREEDY | {"max_new_tokens": num_tokens})

    paths = [text[: int(step_of(engine).requests.lengths[0]) + 1]]
    for depth in range(3):
        for path, actual in zip(paths, logits[depth - 3], strict=True):
            expected = oracle_logits(model, predictor, path, depth)
            torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-5)
        frontier = frontiers[depth - 3]
        children = zip(frontier.sources[0].tolist(), frontier.tokens[0].tolist(), strict=True)
        paths = [[*paths[source], token] for source, token in children]


@pytest.mark.parametrize("family", FAMILIES)
def test_output_equals_plain_decodings(models, family):
    plain = answers(make_engine(models[family], speculative_algorithm="NONE"))
    for shape, page_size in (((2, 2, 4), 16), ((3, 1, 4), 1), ((4, 3, 10), 5)):
        results = answers(make_engine(models[family], None, shape, page_size=page_size, **NEXTN))
        assert output_ids(results) == output_ids(plain)
        assert tokens_a_step(results) > 1.5


@pytest.fixture(scope="module")
def expected(models):
    results = answers(make_engine(models["DeepseekV3"], **NEXTN))
    return output_ids(results), verify_steps(results)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({"tp_size": 2, "ep_size": 2}, marks=pytest.mark.slow),
        {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True},
        pytest.param({"speculative_draft_placement": "dedicated"}, marks=pytest.mark.slow),
    ],
    ids=["ep 2", "dp attention", "dedicated"],
)
def test_tokens_and_acceptance_equal_one_ranks(models, expected, flags):
    results = answers(make_engine(models["DeepseekV3"], device="cpu", **NEXTN | flags))
    assert (output_ids(results), verify_steps(results)) == expected


def test_an_export_drafts_as_the_layer_in_the_target_does(families, models, export, expected):
    for draft in (export, models["DeepseekV3"]):
        results = answers(make_engine(families["DeepseekV3"], draft))
        assert (output_ids(results), verify_steps(results)) == expected


def test_a_layer_in_fp8_and_a_token_map(models, tmp_path):
    torch.save(list(range(0, 260, 2)), tmp_path / "even.pt")
    quantized, widened = (
        answers(make_engine(folder, speculative_token_map=str(tmp_path / "even.pt"), **NEXTN))
        for folder in fp8.save_copies(models["DeepseekV3"], tmp_path, "deepseek")
    )
    assert output_ids(quantized) == output_ids(widened)
    assert verify_steps(quantized) == verify_steps(widened)
    assert 1.1 < tokens_a_step(quantized) < 2  # half of the tokens cannot be guessed


def test_dummy_weights_need_no_tensors_and_draft_losslessly(models, tmp_path):
    folder = tiny.edited_copy(models["DeepseekV3"], tmp_path)
    (folder / "model.safetensors").unlink()
    flags = {"load_format": "dummy", "quantization": "fp8", "enable_nan_detection": True}
    # Dummy logits are nearly flat, so the noise decides, and the drafter shares that noise.
    params = GREEDY | {"temperature": 1, "sampling_seed": 0}
    plain, results = (
        make_engine(folder, **flags | own).generate(input_ids=PROMPTS[:1], sampling_params=params)
        for own in ({"speculative_algorithm": "NONE"}, NEXTN)
    )
    assert output_ids(results) == output_ids(plain)
    assert len(output_ids(results)[0]) == 40
    assert tokens_a_step(results) > 2


def algorithm(target, name, draft=None):
    settings = Settings(
        model_path=str(target),
        speculative_algorithm=name,
        speculative_draft_model_path=draft and str(draft),
    )
    draft = resolve(settings, Hardware(0, False)).draft
    return draft and draft.algorithm


def test_which_algorithm_a_name_means(target, families, models, export, tmp_path):
    model = models["DeepseekV3"]
    for name in ("nextn", "mtp", "eagle"):
        assert algorithm(model, name) == algorithm(model, name, export) == "NEXTN"
    assert algorithm(target, "nextn", DIALECTS["eagle"].save(tmp_path)) == "EAGLE"
    assert algorithm(model, "standalone", model) == "STANDALONE"
    assert algorithm(model, None) == "NEXTN"
    stripped = tiny.edited_copy(families["Glm4Moe"], tmp_path / "bare", num_nextn_predict_layers=1)
    assert algorithm(stripped, None) is None


def test_a_layer_that_is_missing_or_does_not_fit(target, families, models, export, tmp_path):
    model = models["DeepseekV3"]
    with pytest.raises(ConfigError, match="has no MTP layer"):
        algorithm(target, "nextn")
    with pytest.raises(ConfigError, match="its model_type is deepseek_v3 and the target's is glm4"):
        algorithm(families["Glm4Moe"], None, export)
    for name in ("eagle3", "standalone"):
        with pytest.raises(ConfigError, match="is a checkpoint for NEXTN"):
            algorithm(model, name, export)
    wider = mtp.save_export(tmp_path / "wider", families["DeepseekV3"])
    config = json.loads((wider / "config.json").read_text())
    (wider / "config.json").write_text(json.dumps(config | {"vocab_size": 300}))
    with pytest.raises(ConfigError, match="its vocab_size is 300"):
        algorithm(model, None, wider)

    for tensors, cause in (
        ({"model.layers.4.hnorm.weight": None}, r"lacks the tensor layers\.4\.hnorm"),
        ({"model.layers.4.eh_proj.bias": torch.ones(48)}, r"no use for: layers\.4\.eh_proj\.bias"),
    ):
        with pytest.raises(ConfigError, match=cause):
            make_engine(tiny.edited_copy(model, tmp_path / "edited", tensors), **NEXTN)
