"""Each family's layers: across ranks, under trees, and through the kernels."""

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from outrider.configs.cache_kind import CacheKind
from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import read_model_config
from outrider.kernels.dispatch import Op
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.models.decoder import Decoder
from outrider.workers.weights.checkpoint import Checkpoint
from tests.kernels.harness import random_tree
from tests.support import fp8, tiny
from tests.support.engines import (
    GREEDY,
    SEEDED,
    coordinator_of,
    make_engine,
    output_ids,
    tokens_a_step,
    verify_steps,
)
from tests.workers.models.forward import (
    DEVICE,
    TOKENS,
    OneRequest,
    kept_quantized,
    reference,
    run,
    run_context,
)
from tests.workers.ranks import SAME_PROCESS, run_on_ranks

CPU = torch.device("cpu")
NEWER_FAMILIES = ("Gemma4", "Gemma4Moe", "GptOss", "Glm4MoeLite", "MiniMaxM2", "Apertus")
TEXTS = [TOKENS[:30], TOKENS[30:60]]  # one for each attention group


def assert_close(actual, expected, about=""):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5, msg=lambda m: f"{about} {m}")


def check_every_layout(rank, cases):
    world = Group(dist.group.WORLD)
    pair = [Group(dist.new_group(ranks)) for ranks in ([0, 1], [2, 3])][rank // 2]
    across = [Group(dist.new_group(ranks)) for ranks in ([0, 2], [1, 3])][rank % 2]
    layouts = {  # the groups, --ep-size, and this rank's text
        "tp 2": (Groups(pair, pair, pair), 1, 0),
        "tp 2, ep 2": (Groups(pair, pair, pair), 2, 0),
        "tp 4": (Groups(world, world, world), 1, 0),
        "tp 2, dp 2": (Groups(pair, Group(), pair, pair), 1, rank % 2),
        "tp 4, dp 2, ep 2": (Groups(world, pair, world, across), 2, rank // 2),
    }
    for folder, quantization, expected in cases:
        for name, (groups, ep_size, text) in layouts.items():
            if name == "tp 4" and "MiniMax" not in folder.name:  # whose norm spans copied KV heads
                continue
            context = kept_quantized(folder, groups, quantization, CPU)
            context = LoadContext(context.config, context.weights, groups, ep_size)
            (logits,) = run_context(context, tokens=TEXTS[text])
            assert_close(logits, expected[text], f"{folder}, {name}:")


@SAME_PROCESS
def test_logits_equal_transformers_however_the_model_is_sharded(families, hybrids, tmp_path):
    in_blocks = fp8.save_copies(families["DeepseekV3"], tmp_path / "blocks", "deepseek")
    _, by_rows = fp8.save_copies(families["Glm4Moe"], tmp_path / "rows", "per row")
    lite = tiny.save_target(tmp_path / "lite", "DeepseekV2", q_lora_rank=None)
    dense = [tiny.save_target(tmp_path / name, name) for name in ("Llama", "Qwen2", "Qwen3")]
    dense.append(tiny.save_target(tmp_path / "mistral", "Mistral", sliding_window=20))
    cases = [(folder, None, folder) for folder in (*families.values(), lite, *dense)]
    cases += [(folder, None, folder) for folder in hybrids.values()]
    for name in ("Qwen3_5Moe", "Qwen3Next", "NemotronH"):
        spared = ("in_proj_a", "in_proj_b", "layers.0.mlp.shared_expert.")
        quantized, widened = fp8.save_copies(hybrids[name], tmp_path / name, "deepseek", spared)
        cases.append((quantized, None, widened))
    cases += [(in_blocks[0], None, in_blocks[1]), (families["Glm4Moe"], "fp8", by_rows)]
    cases = [(*case, [reference(same, text).logits[0] for text in TEXTS]) for *case, same in cases]
    run_on_ranks(4, check_every_layout, cases)


@pytest.mark.parametrize("family", ["Gemma3", "Gemma4", "GptOss", "DeepseekV3", *tiny.HYBRIDS])
def test_every_node_of_a_tree_has_the_logits_of_its_own_path(families, hybrids, family):
    """Gemma's window is 8, so most of the 24 nodes have an index far past their position."""
    torch.manual_seed(3)
    folder, prefix, tree = (families | hybrids)[family], TOKENS[:20], random_tree(1, 24, 256)
    is_shallow = [bits.bit_count() <= 8 for bits in tree.ancestors[0].tolist()]
    weights = Checkpoint(folder, DEVICE, torch.float32)
    model = Decoder(LoadContext(read_model_config(folder), weights, Groups()), 64)
    forward = OneRequest(model)
    forward(prefix, 0)
    logits = model.lm_head.logits(forward(tree.tokens[0].tolist(), 20, tree.ancestors[0])[0]).cpu()

    assert sum(is_shallow) > 16
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for node in torch.arange(24)[is_shallow]:
        path = tree.tokens[0, (tree.ancestors[0, node] >> torch.arange(24) & 1).bool()].tolist()
        assert_close(logits[node], oracle(torch.tensor([prefix + path])).logits[0, -1].detach())


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if "Gemma4" not in name])
def test_speculative_output_equals_plain(families, tmp_path, family):
    """The draft is the model with another LM head, so that paths wind through the trees."""
    folder, prompts = families[family], tiny.prompts(5, 70, 30, 1)
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    noise = torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    draft = tiny.edited_copy(folder, tmp_path, {"lm_head.weight": head + 0.2 * noise})
    plain, results = (
        engine.generate(input_ids=prompts, sampling_params=[GREEDY, SEEDED] * 2)
        for engine in (make_engine(folder), make_engine(folder, draft, (5, 4, 24)))
    )
    assert output_ids(results) == output_ids(plain)
    assert 2 < tokens_a_step(results) < 5

    params = GREEDY | {"max_new_tokens": 1 + 5 * 6}  # by itself, every guess is right
    itself = make_engine(folder, folder, (5, 1, 6)).generate(
        input_ids=prompts, sampling_params=params
    )
    assert verify_steps(itself) == [5] * 4


@pytest.mark.slow
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_a_trained_head_with_the_prefix_cache_and_preemption(families, tmp_path, family):
    folder, prompts = families[family], tiny.prompts(70, 70, 70, 70)
    engine = make_engine(folder, tiny.save_trained_head(tmp_path, folder), max_total_tokens=320)
    expected, results = (
        each.generate(input_ids=prompts, sampling_params=[GREEDY, SEEDED] * 2)
        for each in (make_engine(folder), engine)
    )
    assert output_ids(results) == output_ids(expected)
    assert tokens_a_step(results) > 1.1
    assert coordinator_of(engine).counts().num_preemptions
    _, again = (engine.generate(input_ids=prompts[0], sampling_params=GREEDY) for _ in range(2))
    assert again["meta_info"]["cached_tokens"] == 64
    assert again["output_ids"] == expected[0]["output_ids"]


@pytest.mark.skipif(DEVICE != CPU, reason="with a GPU, every other test runs the kernels")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "family",
    [
        "DeepseekV3",
        pytest.param("Glm4Moe", marks=pytest.mark.slow),
        "Gemma3",
        pytest.param("Gemma4Moe", marks=pytest.mark.slow),
        "Qwen3_5Moe",
        "NemotronH",
    ],
)
def test_whole_models_through_the_interpreted_kernels(family, tmp_path, monkeypatch):
    """The CPU versions take any strides and dtypes, so only this checks what the kernels get."""
    layers = {
        "Gemma4Moe": {"layer_types": ["sliding_attention", "full_attention"]},
        "Gemma3": {"layer_types": ["sliding_attention", "full_attention"]},
        "Qwen3_5Moe": {"layer_types": ["linear_attention", "full_attention"]},
        "NemotronH": {"hybrid_override_pattern": "ME"},
    }.get(family, {})
    model = tiny.save_target(tmp_path / "model", family, num_hidden_layers=2, **layers)
    folder, widened = fp8.save_copies(model, tmp_path, "deepseek")
    monkeypatch.setattr(Op, "__call__", lambda op, *arguments: op.kernel(*arguments))
    monkeypatch.setattr("outrider.kernels.attention.paged_tiling._PROGRAMS_TO_FILL_GPU", 1)
    monkeypatch.setattr("outrider.kernels.attention.mla._PROGRAMS_TO_FILL_GPU", 1)
    (logits,) = run_context(kept_quantized(folder, Groups()), tokens=TOKENS[:12])
    assert_close(logits, reference(widened, TOKENS[:12]).logits[0])


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe"])
def test_the_text_model_of_a_qwen_that_sees_images_with_stacked_experts(
    hybrids, tmp_path, family, is_tied
):
    text = transformers.AutoConfig.from_pretrained(hybrids[family])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 48}
    config = getattr(transformers, f"{family}Config")(
        text_config=text.to_dict(), vision_config=sizes | {"depth": 1}, tie_word_embeddings=is_tied
    )
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    tiny.randomize(model.model.language_model)
    model.save_pretrained(tmp_path, save_original_format=False)
    stacked = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    assert (stacked in tiny.tensor_names(tmp_path, "model.")) == (family == "Qwen3_5Moe")
    assert_close(run(tmp_path, Groups())[0], model(torch.tensor([TOKENS])).logits[0].detach())


def test_the_text_model_of_a_kimi_that_sees_images(families, tmp_path):
    text = transformers.AutoConfig.from_pretrained(families["DeepseekV3"])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Kimi_K25Config(
        text_config=text,
        vision_config=sizes | {"num_hidden_layers": 1},
        projection_hidden_size=8,
        tie_word_embeddings=False,
    )
    model = transformers.Kimi_K25ForConditionalGeneration(config).eval()
    tiny.randomize(model)
    model.save_pretrained(tmp_path)
    assert_close(run(tmp_path, Groups())[0], model(torch.tensor([TOKENS])).logits[0].detach())


def test_the_text_model_of_a_gemma_that_sees_images(families, tmp_path):
    text = transformers.AutoConfig.from_pretrained(families["Gemma3"], tie_word_embeddings=True)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"num_hidden_layers": 1}, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    tiny.randomize(model)
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([TOKENS])).logits[0].detach()
    torch.testing.assert_close(run(tmp_path, Groups())[0], expected, atol=2e-4, rtol=1e-5)


def test_the_text_model_of_a_gemma_4_that_sees_images(families, tmp_path):
    text = transformers.AutoConfig.from_pretrained(families["Gemma4Moe"], tie_word_embeddings=True)
    text.pad_token_id = 259
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8}
    vision = sizes | {"num_hidden_layers": 1, "num_key_value_heads": 1}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision)
    model = transformers.Gemma4ForConditionalGeneration(config).eval()
    tiny.randomize(model)
    model.save_pretrained(tmp_path)
    assert_close(run(tmp_path, Groups())[0], model(torch.tensor([TOKENS])).logits[0].detach())


@pytest.mark.parametrize("family", tiny.FAMILIES | tiny.HYBRIDS)
def test_bfloat16_is_close_for_most_tokens(families, hybrids, family):
    """Not for all: rounding gives a few tokens another expert."""
    families = families | hybrids
    expected = reference(families[family]).logits[0]
    errors = (run(families[family], Groups(), torch.bfloat16)[0] - expected).norm(dim=1)
    assert (errors / expected.norm(dim=1)).median() < 3e-2


def test_mla_caches_one_latent_a_token(families):
    folder = families["DeepseekV3"]
    context = LoadContext(
        read_model_config(folder), Checkpoint(folder, CPU, torch.float16), Groups()
    )
    assert Decoder(context, 8).cache_layouts[CacheKind.FULL].bytes_per_slot == 4 * (32 + 8) * 2


def test_only_declared_mtp_layers_are_skipped(families, tmp_path):
    extra = {"model.layers.4.enorm.weight": torch.ones(48)}
    run(tiny.edited_copy(families["Glm4Moe"], tmp_path, extra), Groups())
    with pytest.raises(ConfigError, match=r"no use for: layers\.4\.enorm"):
        run(
            tiny.edited_copy(families["Glm4Moe"], tmp_path, extra, num_nextn_predict_layers=0),
            Groups(),
        )


def test_gemma_3_with_a_logit_cap(tmp_path):
    folder = tiny.save_target(tmp_path, "Gemma3", final_logit_softcapping=2.0)
    (prompt,), asked = tiny.prompts(9), {"return_logprob": True, "logprob_start_len": 0}
    meta = make_engine(folder).generate(None, {"max_new_tokens": 0}, prompt, **asked)["meta_info"]
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(
        torch.tensor([prompt])
    ).logits
    expected = logits[0].log_softmax(1)[range(8), prompt[1:]].tolist()
    assert [row[0] for row in meta["input_token_logprobs"][1:]] == pytest.approx(expected, abs=1e-4)
