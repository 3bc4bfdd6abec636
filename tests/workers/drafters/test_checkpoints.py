"""Draft logits against references, for every node of three draft steps."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider.configs.checkpoint import hub
from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from outrider.workers.drafters import levels
from tests.support import draft_heads, tiny
from tests.support.draft_heads import DIALECTS
from tests.support.engines import GREEDY, config_of, make_engine, record_calls, step_of

PROMPT = tiny.prompts(21)[0]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Deep enough for the default taps to differ."""
    folder = tmp_path_factory.mktemp("deep")
    tiny.save_target(folder, num_hidden_layers=draft_heads.NUM_TARGET_LAYERS)
    return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def drafted_nodes(target, draft, monkeypatch, **flags):
    """Each expanded node's text, depth, logits and best child, after some steps of decoding."""
    engine = make_engine(
        target, draft, (3, 2, 6), chunked_prefill_size=8, disable_cuda_graph=True, **flags
    )
    logits = record_calls(monkeypatch, step_of(engine).draft_runner.drafter, "logits")
    frontiers = record_calls(monkeypatch, levels, "grow")
    children = record_calls(monkeypatch, levels, "sample")
    text = PROMPT + engine.generate(input_ids=PROMPT, sampling_params=GREEDY)["output_ids"]
    engine.generate(input_ids=PROMPT, sampling_params=GREEDY | {"max_new_tokens": 9})

    paths = [text[: int(step_of(engine).requests.lengths[0]) + 1]]
    for depth in range(3):
        best = children[depth - 3][0][:, 0].tolist()
        yield from zip(paths, [depth] * len(paths), logits[depth - 3].cpu(), best, strict=True)
        frontier = frontiers[depth - 3]
        nodes = zip(frontier.sources[0].tolist(), frontier.tokens[0].tolist(), strict=True)
        paths = [[*paths[source], token] for source, token in nodes]


def resolved(target, draft=None, **flags):
    paths = {"model_path": str(target), "speculative_draft_model_path": draft and str(draft)}
    return resolve(Settings.parse(paths | flags), Hardware(0, False))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("name", DIALECTS)
def test_logits_equal_the_references(deep, tmp_path, monkeypatch, name):
    (folder, model), head = deep, DIALECTS[name]
    offsets = head.tensors().get("d2t", torch.zeros(260))
    for path, depth, logits, best in drafted_nodes(
        folder, head.save(tmp_path), monkeypatch, **head.flags
    ):
        expected = head.reference(model, path, depth)
        assert_close(logits, expected)
        assert best == expected.argmax() + offsets[expected.argmax()]


def test_a_token_map_picks_rows_of_the_targets_head(deep, tmp_path, monkeypatch):
    (folder, model), head = deep, DIALECTS["eagle"]
    tokens = [*range(250, 10, -7), 250, 243]
    torch.save(tokens, tmp_path / "map.pt")
    flags = {"speculative_token_map": tmp_path / "map.pt"}
    for path, depth, logits, best in drafted_nodes(
        folder, head.save(tmp_path), monkeypatch, **flags
    ):
        expected = head.reference(model, path, depth)
        assert_close(logits, expected[sorted(set(tokens))])
        assert best == tokens[expected[tokens].argmax()]


@pytest.mark.parametrize(("family", "vocab_size"), [("Qwen3", 260), ("Llama", 300), ("Qwen2", 258)])
def test_a_standalone_draft_has_transformers_logits(
    target, tmp_path, monkeypatch, family, vocab_size
):
    draft = tiny.save_target(
        tmp_path, family, num_hidden_layers=2, hidden_size=36, vocab_size=vocab_size
    )
    model = AutoModelForCausalLM.from_pretrained(draft, dtype=torch.float32)
    for path, _, logits, _ in drafted_nodes(target, draft, monkeypatch):
        tokens = torch.tensor([path]).clamp(max=vocab_size - 1)
        assert_close(logits, model(tokens).logits[0, -1, :260].detach())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "num_layers", "switches"),
    [
        ("llama", 1, {"norm_before_residual": True}),
        ("llama", 2, {"norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [1, 4, 8]}),
        ("qwen3", 1, {"fc_norm": True, "norm_output": True}),
    ],
)
def test_against_the_speculators_package(deep, tmp_path, monkeypatch, family, num_layers, switches):
    """It writes the checkpoint and runs it, so nothing here rests on our reading of the format."""
    speculators = pytest.importorskip("speculators")
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    folder, model = deep
    layer = json.loads((folder / "config.json").read_text())
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer | {"model_type": family, "num_hidden_layers": num_layers},
        draft_vocab_size=260,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig()],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig.from_pretrained(str(folder)),
        ),
        **switches,
    )
    config.transformer_layer_config._attn_implementation = "eager"
    written = Eagle3DraftModel(config)
    for name, parameter in written.named_parameters():
        parameter.data.normal_("norm" in name, 0.15)
    written.load_verifier_weights()
    written.save_pretrained(tmp_path)
    aux_layers = Eagle3DraftModel.from_pretrained(tmp_path).target_layer_ids

    logits = []
    written.lm_head.register_forward_hook(lambda *call: logits.append(call[-1][0].detach()))
    for path, depth, ours, _ in drafted_nodes(folder, tmp_path, monkeypatch):
        states = draft_heads.target_states(model, path[:-1])
        features, tokens = (
            torch.cat([states[tap] for tap in aux_layers], 1)[None],
            torch.tensor([path[1:]]),
        )
        with torch.compiler.set_stance("force_eager"):
            written(features, tokens, torch.zeros_like(tokens), ttt_steps=depth + 1)
        assert_close(ours, logits[-1][len(path) - depth - 2])


def test_a_speculators_checkpoint_names_its_target(deep, tmp_path):
    head = DIALECTS["speculators, llama"].save(tmp_path / "head")
    verifier = {"verifier": {"name_or_path": str(deep[0])}}
    whole = tiny.edited_copy(head, tmp_path / "whole", speculators_config=verifier)
    config = config_of(make_engine(whole, disable_cuda_graph=True))
    assert (config.folder, config.draft.folder, config.model_name) == (deep[0], whole, str(whole))
    with pytest.raises(ConfigError, match=f"give only its target, as --model-path {deep[0]}$"):
        resolved(whole, speculative_algorithm="NGRAM")


@pytest.mark.parametrize(("meant", "warns"), [("org/{}", False), ("org/{}-Instruct", True)])
def test_a_draft_for_a_target_of_another_name_is_warned_of(deep, tmp_path, caplog, meant, warns):
    head, meant = DIALECTS["speculators, llama"].save(tmp_path / "head"), meant.format(deep[0].name)
    verifier = {"verifier": {"name_or_path": meant}}
    resolved(deep[0], tiny.edited_copy(head, tmp_path / "whole", speculators_config=verifier))
    assert (f"was made for {meant}" in caplog.text) == warns


@pytest.mark.parametrize("algorithm", [None, "NONE"])
def test_a_drafts_flags_without_a_draft_are_warned_of(target, caplog, algorithm):
    flags = {"speculative_token_map": "map.pt", "speculative_draft_rope_theta": 500}
    resolved(target, speculative_algorithm=algorithm, **flags)
    assert "--speculative-token-map is ignored" in caplog.text
    assert "--speculative-draft-rope-theta is ignored" in caplog.text


def test_a_missing_token_map_may_be_a_path_or_on_the_hub(deep, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError("no network")

    head = DIALECTS["eagle"].save(tmp_path / "head")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "download", refuse)
    with pytest.raises(ConfigError, match=r"no file head/sub/x.pt on this machine, .*no network"):
        resolved(deep[0], head, speculative_token_map="head/sub/x.pt")
    (head / "sub").mkdir()
    with pytest.raises(ConfigError, match=r"there is no file head/sub/x.pt$"):
        resolved(deep[0], head, speculative_token_map="head/sub/x.pt")


@pytest.mark.parametrize("name", ["eagle without a bias", "specforge"])
def test_a_draft_without_weights(deep, tmp_path, name):
    (DIALECTS[name].save(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="has no weights"):
        make_engine(deep[0], tmp_path)


@pytest.mark.parametrize(
    ("name", "edit", "flags", "cause"),
    [
        ("specforge", {}, {"speculative_algorithm": "nextn"}, "is NEXTN, but .* for EAGLE3"),
        ("eagle without a bias", {}, {"speculative_algorithm": "EAGLE3"}, "checkpoint for EAGLE$"),
        ("specforge", {}, {"speculative_algorithm": "NGRAM"}, "NGRAM has no model"),
        ("eagle without a bias", {"tensors": {"model.fc.weight": None}}, {}, "lacks the tensor fc"),
        ("eagle without a bias", {"tensors": {"x": torch.ones(1)}}, {}, "no use for: x"),
        ("eagle without a bias", {"hidden_size": 64}, {}, "its hidden_size is 64"),
        (
            "narrower",
            {"tensors": {"embed_tokens.weight": None}},
            {},
            "lacks the tensor embed_tokens",
        ),
        ("deepspec", {"tensors": {"layers.0.self_attn.q_norm.weight": None}}, {}, "lacks .*q_norm"),
        ("specforge", {"tensors": {"junk_d2t": torch.ones(1)}}, {}, "no use for: junk_d2t"),
        ("specforge", {"tensors": {"d2t": torch.zeros(100)}}, {}, "d2t must hold integers"),
        ("specforge", {"draft_vocab_size": 15}, {}, "draft_vocab_size of 15; the least is 16"),
        ("deepspec", {"num_hidden_layers": 2}, {}, "lacks the tensor layers.1"),
        ("deepspec", {"target_layer_ids": [8]}, {}, r"target_layer_ids \[8\] lie outside"),
        ("eagle without a bias", {}, {"speculative_token_map": "./none.pt"}, "no file ./none.pt"),
        ("eagle without a bias", {}, {"speculative_token_map": __file__}, "list of token ids"),
    ],
)
def test_a_misfit_is_refused_by_name(deep, tmp_path, name, edit, flags, cause):
    head = tiny.edited_copy(DIALECTS[name].save(tmp_path / "head"), tmp_path / "edited", **edit)
    with pytest.raises(ConfigError, match=cause):
        make_engine(deep[0], head, **flags)


def test_a_standalone_draft_needs_the_targets_tokenizer(target, tmp_path):
    tokenizer = json.loads((target / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": tokenizer["model"]["vocab"]["b"]}
    (tiny.edited_copy(target, tmp_path) / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match="another tokenizer"):
        make_engine(target, tmp_path)


def test_a_standalone_draft_needs_a_row_for_each_token(target, tmp_path):
    with pytest.raises(ConfigError, match=r"vocab_size of 256, and its tokenizer\.json needs 257"):
        resolved(target, tiny.edited_copy(target, tmp_path, vocab_size=256))


def test_other_added_tokens_are_named(target, tmp_path, caplog):
    resolved(target, tiny.edited_copy(target, tmp_path))
    assert "added_tokens" not in caplog.text
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace("<|end|>", "<|other|>"))
    resolved(target, tmp_path)
    assert "added_tokens, or has other ids for them: <|end|>" in caplog.text


def test_torchs_older_pickles_are_recognized(deep, tmp_path):
    head = DIALECTS["eagle"]
    path = head.save(tmp_path) / head.file
    torch.save(head.tensors(), path, _use_new_zipfile_serialization=False)
    engine = make_engine(deep[0], tmp_path, disable_cuda_graph=True)
    assert config_of(engine).draft.algorithm == "EAGLE"
