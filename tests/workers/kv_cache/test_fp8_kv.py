import pytest
import torch

from outrider.configs.cache_kind import CacheKind
from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import read_model_config
from outrider.workers.distributed.groups import Groups
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.models.decoder import Decoder
from outrider.workers.weights.checkpoint import Checkpoint
from tests.support import tiny
from tests.support.engines import GREEDY, make_engine, output_ids, tokens_a_step
from tests.workers.models.forward import DEVICE, reference, run_context


def context(folder, has_fp8_kv=True, dtype=torch.float32):
    weights = Checkpoint(folder, DEVICE, dtype)
    return LoadContext(read_model_config(folder), weights, Groups(), has_fp8_kv=has_fp8_kv)


def error(folder):
    """The median over tokens, since for a few the rounding picks another expert."""
    (logits,), expected = run_context(context(folder)), reference(folder).logits[0]
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()


@pytest.mark.parametrize("family", ["Gemma3", "DeepseekV3"])
def test_half_the_bytes_and_nearly_the_same_logits(families, family):
    contexts = (context(families[family], fp8, torch.float16) for fp8 in (False, True))
    whole, half = (Decoder(each, 8).cache_layouts[CacheKind.FULL] for each in contexts)
    assert whole.bytes_per_slot == 2 * half.bytes_per_slot
    assert 1e-4 < error(families[family]) < 0.05


@pytest.mark.parametrize("name", ["{}_scale", "{0}_proj.{0}_scale", "attn.{}_scale"])
def test_a_checkpoints_scales_keep_large_keys_and_values_in_range(target, tmp_path, name):
    layer, weights = "layers.1.self_attn", Checkpoint(target, torch.device("cpu"), torch.float32)
    # The same model, with keys and values far past e4m3's largest value.
    factors = {"q": 2.0**-12, "k": 2.0**12, "v": 2.0**14, "o": 2.0**-14}
    shapes = {"q": (96, 48), "k": (32, 48), "v": (32, 48), "o": (48, 96)}
    tensors = {
        f"model.{layer}.{n}_proj.weight": weights.read(f"{layer}.{n}_proj.weight", shapes[n])
        * factor
        for n, factor in factors.items()
    }
    scales = {f"model.{layer}.{name.format(n)}": torch.tensor(factors[n]) for n in "kv"}
    scaled = tiny.edited_copy(target, tmp_path / "scaled", tensors | scales)
    unscaled = tiny.edited_copy(target, tmp_path / "unscaled", tensors)
    expected, with_scales, without = (
        run_context(context(f))[0] for f in (target, scaled, unscaled)
    )
    torch.testing.assert_close(with_scales, expected, atol=1e-4, rtol=0)
    assert (without - expected).abs().max() > 0.1


def test_a_scale_of_zero_is_named(target, tmp_path):
    scale = {"model.layers.0.self_attn.k_scale": torch.tensor(0.0)}
    with pytest.raises(ConfigError, match="k_scale is 0"):
        Decoder(context(tiny.edited_copy(target, tmp_path / "zero", scale)), 8)


def test_speculation_gives_plain_decodings_tokens(target, head):
    plain, speculative = (
        make_engine(target, draft, kv_cache_dtype="fp8").generate(None, GREEDY, tiny.prompts(5, 70))
        for draft in (None, head)
    )
    assert output_ids(speculative) == output_ids(plain)
    assert tokens_a_step(speculative) > 1.5
