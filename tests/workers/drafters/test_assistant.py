"""Gemma 4's assistant, against transformers' own."""

import pytest
import torch
import transformers

from outrider.configs.errors import ConfigError
from outrider.workers.drafters import levels
from tests.support import tiny
from tests.support.engines import (
    GREEDY,
    SEEDED,
    config_of,
    make_engine,
    output_ids,
    record_calls,
    step_of,
    verify_steps,
)
from tests.workers.drafters.through_kernels import check_proposal_through_kernels

WINDOW = tiny.FAMILIES["Gemma4"]["sliding_window"]


def save_assistant(folder, target, has_clusters=False):
    fields = transformers.AutoConfig.from_pretrained(target).to_dict()
    full = {"global_head_dim": 32, "num_global_key_value_heads": 1}
    del fields["per_layer_config"]
    text = fields | full | {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"enable_moe_block": False, "use_double_wide_mlp": False}
    config = transformers.Gemma4AssistantConfig(
        text_config=text | {"final_logit_softcapping": None},
        backbone_hidden_size=48,
        use_ordered_embeddings=has_clusters,
        num_centroids=13,
        centroid_intermediate_top_k=4,
    )
    torch.manual_seed(1)
    model = transformers.Gemma4AssistantForCausalLM(config).eval()
    tiny.randomize(model)
    if has_clusters:
        model.masked_embedding.token_ordering.copy_(torch.randperm(260))
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def expected_logits(target, assistant, text, path):
    """For the node that `path` leads to, from the root that ends `text`."""
    output = target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
    kv, hidden = dict(output.shared_kv_states), output.last_hidden_state[:, -1:]
    kv["sliding_attention"] = tuple(x[:, :, -WINDOW:] for x in kv["sliding_attention"])
    for token in [text[-1], *path]:
        inputs = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), hidden], dim=2)
        position = torch.tensor([[len(text) - 1]])
        output = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=kv)
        hidden = output.last_hidden_state
    return output.logits[0, 0]


@pytest.mark.parametrize(("family", "has_clusters"), [("Gemma4", True), ("Gemma4Moe", False)])
def test_every_nodes_logits_equal_transformers(
    families, tmp_path, monkeypatch, family, has_clusters
):
    """After a prefill past the window, after later steps, and after a cached prefix."""
    assistant, (prompt,) = (
        save_assistant(tmp_path, families[family], has_clusters),
        tiny.prompts(40),
    )
    target = transformers.AutoModelForCausalLM.from_pretrained(families[family])
    engine = make_engine(families[family], tmp_path, (3, 2, 6), disable_cuda_graph=True)
    assert config_of(engine).draft.algorithm == "NEXTN"
    drafter = step_of(engine).draft_runner.drafter
    logits, frontiers = (
        record_calls(monkeypatch, drafter, "logits"),
        record_calls(monkeypatch, levels, "grow"),
    )
    lengths, propose = [], drafter.propose

    def recording(progress, roots, *rest):
        lengths.append(int(roots.positions[0]) + 1)
        return propose(progress, roots, *rest)

    monkeypatch.setattr(drafter, "propose", recording)
    for num_cached in (0, 32):
        del logits[:], frontiers[:], lengths[:]
        result = engine.generate(input_ids=prompt, sampling_params=GREEDY | {"max_new_tokens": 12})
        assert result["meta_info"]["cached_tokens"] == num_cached
        for step in range(3):
            text, paths = (prompt + result["output_ids"])[: lengths[step]], [[]]
            for index in range(3 * step, 3 * step + 3):
                for path, ours in zip(paths, logits[index].cpu(), strict=True):
                    theirs = expected_logits(target, assistant, text, path)
                    is_kept = ours > -torch.inf
                    assert is_kept.sum() == (80 if has_clusters else 260)
                    torch.testing.assert_close(ours[is_kept], theirs[is_kept], atol=1e-3, rtol=1e-4)
                tokens, sources = frontiers[index].tokens[0], frontiers[index].sources[0]
                paths = [[*paths[s], int(token)] for s, token in zip(sources, tokens, strict=True)]


@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "fp8"}], ids=["plain KV", "FP8 KV"])
def test_output_equals_plain(families, tmp_path, options):
    save_assistant(tmp_path, families["Gemma4"], has_clusters=True)
    hot = SEEDED | {"temperature": 50, "top_k": -1}  # where the shared noise makes any draft right
    plain, results = (
        make_engine(families["Gemma4"], draft, (4, 8, 24), **options).generate(
            input_ids=tiny.prompts(5, 70, 1), sampling_params=[GREEDY, hot, hot]
        )
        for draft in (None, tmp_path)
    )
    assert output_ids(results) == output_ids(plain)
    assert sum(verify_steps(results)) < sum(verify_steps(plain))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("Gemma3", {}, "model_type is gemma4_text and the target's is gemma3_text"),
        ("Gemma4Moe", {}, "num_key_value_heads is 2 and the target's is 1"),
        ("Gemma4", {"speculative_draft_placement": "dedicated"}, "must be colocated"),
    ],
)
def test_what_it_cannot_draft_for_is_refused(families, tmp_path, family, settings, cause):
    save_assistant(tmp_path, families["Gemma4"])
    with pytest.raises(ConfigError, match=cause):
        make_engine(families[family], tmp_path, **settings)


def test_through_the_interpreted_kernels(families, tmp_path, monkeypatch):
    save_assistant(tmp_path, families["Gemma4"], has_clusters=True)
    check_proposal_through_kernels(families["Gemma4"], tmp_path, monkeypatch)
