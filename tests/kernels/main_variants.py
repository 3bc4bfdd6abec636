"""Launches every kernel in its main variants, at real models' sizes, for cross_compile.py.

The tensors are on the meta device: compiling needs only their types and shapes.
"""

from dataclasses import replace

import torch

from outrider.configs.models.moe_mla import MoEConfig
from outrider.kernels.activation import gelu_mul, sigmoid_mul, silu_mul
from outrider.kernels.attention.batch_invariant import batch_invariant_attention
from outrider.kernels.attention.contiguous import RotaryParts, contiguous_attention
from outrider.kernels.attention.metadata import AttentionMetadata, PageTable, locate
from outrider.kernels.attention.mla import mla_attention
from outrider.kernels.attention.mla_rope import mla_rope_and_store
from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.attention.paged import paged_attention
from outrider.kernels.attention.rope import HeadNorms, rope_and_store
from outrider.kernels.gemm.four_bit_weights import FourBitMatrix, row_words
from outrider.kernels.gemm.fp8_weights import E4M3, Fp8Matrix
from outrider.kernels.gemm.linear import linear
from outrider.kernels.gemm.scaled_mm import scaled_mm
from outrider.kernels.moe.clamped_swiglu import ClampedSwiGLU
from outrider.kernels.moe.fused_moe import Experts, fused_moe
from outrider.kernels.moe.select_experts import Routes, select_experts
from outrider.kernels.norm import add_rms_norm, concat_norms
from outrider.kernels.recurrent.conv import ConvWeights, causal_conv, commit_conv
from outrider.kernels.recurrent.decode import recurrent_decode
from outrider.kernels.recurrent.gated_norm import gated_rms_norm
from outrider.kernels.recurrent.prefill import recurrent_prefill
from outrider.kernels.recurrent.recurrence import RecurrentInputs, Updates
from outrider.kernels.recurrent.tree import commit_states, recurrent_verify
from outrider.kernels.sampling.penalties import PenaltyTable, apply_penalties
from outrider.kernels.sampling.sample import best_tokens
from outrider.kernels.sampling.softmax_stats import softmax_stats
from outrider.kernels.sampling.topk_topp import SamplingTable, find_cutoffs
from outrider.kernels.speculative.accept import Accepted, accept
from outrider.kernels.speculative.compact_kv import compact
from outrider.kernels.speculative.distillation import loss_terms
from outrider.kernels.speculative.ngram import Predictions, Texts, merge_ngram
from outrider.kernels.speculative.shortlist_tree import grow_from_shortlists
from outrider.kernels.speculative.tree import Candidates, Tree, grow, select

VOCAB_SIZE = 128_256
GROUP_SIZES = {"int4": 128, "mxfp4": 32, "nvfp4": 16}
PLAIN = AttentionOptions(0.1)


def blank(dtype):
    return lambda *size: torch.empty(size, dtype=dtype, device="meta")


bf16, f32, i32, i64 = map(blank, (torch.bfloat16, torch.float32, torch.int32, torch.int64))


def fp8(num_outputs, num_inputs, block):
    scales = f32(num_outputs, num_inputs // block if block else 1)
    return Fp8Matrix(blank(E4M3)(num_outputs, num_inputs), scales, block)


def four_bit(num_outputs, num_inputs, encoding):
    group = GROUP_SIZES[encoding]
    value_words, scale_words = row_words(num_inputs, group, encoding)
    values, scales = blank(torch.int16)(num_outputs, value_words), i32(num_outputs, scale_words)
    row_scales = f32(num_outputs, 1) if encoding != "int4" else None
    return FourBitMatrix(values, scales, row_scales, encoding, num_inputs, group)


def blank_metadata(num_seqs, num_queries, is_tree):
    table = PageTable(i32(65, 256), 16)
    ancestors = i64(num_seqs * num_queries) if is_tree else None
    return AttentionMetadata(
        table, i32(num_seqs), i32(num_seqs + 1), i32(num_seqs), num_queries, ancestors
    )


def launch_norms_and_activations():
    x, weight = bf16(8, 4096), bf16(4096)
    add_rms_norm(x, None, weight, 1e-5)
    add_rms_norm(x, x, weight, 1e-5)
    concat_norms(x, x, weight, weight, 1e-5)
    silu_mul(x)
    gelu_mul(x)
    sigmoid_mul(x, x)


def launch_attention():
    verify, prefill = blank_metadata(1, 8, True), blank_metadata(1, 4096, False)
    kv, mla_kv = bf16(2, 4096, 8, 128), bf16(1, 4096, 1, 576)
    for metadata, options in ((verify, PLAIN), (prefill, AttentionOptions(0.1, 1024, f32(32)))):
        num_tokens = metadata.max_queries
        queries = bf16(num_tokens, 32, 128)
        locate(i32(num_tokens), i64(num_tokens), metadata)
        paged_attention(queries, kv, metadata, options, queries)
        batch_invariant_attention(queries, kv, metadata, options, queries)
        mla_attention(bf16(num_tokens, 16, 576), mla_kv, metadata, 0.1, bf16(num_tokens, 16, 512))
    paged_attention(bf16(64, 32, 128), kv, blank_metadata(64, 1, True), PLAIN, bf16(64, 32, 128))
    for count in (1, 8, 32):
        queries = bf16(count, 32, 128)
        paged_attention(queries, kv, blank_metadata(count, 1, True), PLAIN, queries)
    mla_attention(bf16(64, 16, 576), mla_kv, blank_metadata(64, 1, True), 0.1, bf16(64, 16, 512))
    block = AttentionOptions(0.1, 1024, is_causal=False, has_fixed_window=True)
    paged_attention(bf16(16, 32, 128), kv, blank_metadata(1, 16, False), block, bf16(16, 32, 128))
    fp8_kv = blank(E4M3)(2, 4096, 8, 128)
    paged_attention(bf16(8, 32, 128), fp8_kv, verify, PLAIN, bf16(8, 32, 128))
    paged_attention(
        bf16(16, 32, 128), fp8_kv, blank_metadata(16, 1, True), PLAIN, bf16(16, 32, 128)
    )
    heads, rotary = bf16(4096, 16, 128), RotaryParts(bf16(4096, 16, 64), bf16(4096, 1, 64))
    contiguous_attention(heads, heads, heads, rotary, PLAIN, heads)

    qkv, positions, slots, cos_sin = bf16(8, 48, 128), i32(8), i64(8), f32(4096, 2, 32)
    rope_and_store(qkv, positions, slots, f32(4096, 2, 64), kv, None)
    rope_and_store(qkv, positions, slots, cos_sin, kv, HeadNorms(bf16(128), bf16(128), 1e-6))
    rope_and_store(qkv, positions, slots, cos_sin, fp8_kv, None, (0.5, 2.0))
    raw, norm = (bf16(8, 16, 64), bf16(8, 576)), (bf16(512), 1e-6)
    for pool in (mla_kv, blank(E4M3)(*mla_kv.shape)):
        mla_rope_and_store(*raw, positions, slots, cos_sin, True, *norm, pool, bf16(8, 16, 576))


def launch_recurrent():
    """At Qwen3.5-27B's sizes."""
    decode, verify, prefill = (
        replace(blank_metadata(1, count, count < 64), table=PageTable(i32(65, 256), 64))
        for count in (1, 16, 4096)
    )
    x, conv_states, states = bf16(4096, 10240), bf16(48, 9, 3, 10240), f32(48, 9, 48, 128, 128)
    weights, saved = ConvWeights(bf16(4, 10240), None, 128, 16), bf16(48, 16, 10240)
    inputs, out = RecurrentInputs(x, bf16(4096, 96), f32(48), f32(48)), bf16(4096, 48, 128)
    updates = Updates(bf16(48, 16, 16, 128), f32(48, 16, 48, 128), f32(48, 16, 48))
    accepted = Accepted(i32(1, 6), i32(1, 6), i32(1))
    causal_conv(x, weights, conv_states[0], prefill, None, x)
    causal_conv(x, weights, conv_states[0], verify, saved[0], x)
    commit_conv(conv_states, saved, verify, accepted)
    recurrent_decode(states[0], inputs, decode, out)
    recurrent_prefill(states[0], inputs, prefill, out)
    recurrent_verify(states[0], inputs, verify, Updates(*(each[0] for each in updates)), out)
    commit_states(states, updates, verify, accepted)
    gated_rms_norm(out.flatten(1), x, bf16(48, 128), 1e-6, False)


def launch_gemms():
    for num_tokens, is_gated in ((1, True), (8, True), (64, False)):
        linear(bf16(num_tokens, 4096), bf16(6144, 4096), None, is_gated)
    linear(bf16(3, 4096), bf16(6144, 4096), bf16(6144), True, 4)
    for num_tokens, block, is_gated in ((1, 128, False), (8, 128, True), (512, None, False)):
        scaled_mm(bf16(num_tokens, 4096), fp8(6144, 4096, block), is_gated)
    for num_tokens, encoding in (
        (1, "int4"),
        (8, "int4"),
        (32, "mxfp4"),
        (64, "nvfp4"),
        (512, "int4"),
    ):
        scaled_mm(bf16(num_tokens, 4096), four_bit(6144, 4096, encoding), num_tokens == 1)


def launch_moe():
    qwen3 = MoEConfig(
        layers=(0,), num_experts=128, top_k=8, intermediate_size=768, renormalize=True
    )
    deepseek = replace(qwen3, is_biased_sigmoid=True, num_groups=8, topk_groups=4)
    select_experts(f32(8, 128), None, qwen3)
    select_experts(f32(8, 128), f32(128), deepseek)
    experts = Experts(bf16(128 * 2 * 768, 2048), bf16(128 * 2048, 768), 0)
    for num_tokens, base in ((1, None), (8, bf16(8, 2048))):
        routes = Routes(i32(num_tokens, 8), f32(num_tokens, 8))
        fused_moe(bf16(num_tokens, 2048), routes, experts, base)
    matrices = (four_bit(32 * 5760, 2880, "mxfp4"), four_bit(32 * 2880, 2880, "mxfp4"))
    gpt_oss = Experts(*matrices, 0, ClampedSwiGLU(bf16(32, 5760), 1.7, 7.0), bf16(32, 2880))
    for num_tokens, blank_x in ((1, bf16), (8, bf16), (512, bf16), (512, blank(torch.float16))):
        routes = Routes(i32(num_tokens, 4), f32(num_tokens, 4))
        fused_moe(blank_x(num_tokens, 2880), routes, gpt_oss, None)


def launch_penalties(logits, vocab_size):
    table = PenaltyTable(i32(65, vocab_size), f32(65, vocab_size), f32(65, 3), i32(65))
    trees, masks = Tree(i32(65, 8), i32(65, 8), i64(65, 8)), i32(8, -(-vocab_size // 32))
    apply_penalties(logits, i32(8), i32(1, 4), table, trees, masks, 0, 8)


def launch_sampling():
    logits, rows, positions = bf16(8, VOCAB_SIZE), i32(8), i32(8)
    table = SamplingTable(i64(65), f32(65), i32(65), f32(65), f32(65))
    launch_penalties(logits, VOCAB_SIZE)
    best_tokens(logits, rows, positions, table, 1, find_cutoffs(logits, rows, table))
    best_tokens(bf16(8, 32_000), rows, positions, table, 4, None, i32(32_000))
    softmax_stats(logits, i64(8), f32(8))


def launch_speculation():
    candidates = Candidates.empty(1, 68, torch.device("meta"))
    frontier = grow(i32(1, 4), f32(1, 4), None, 0, candidates)
    grow(i32(4, 4), f32(4, 4), frontier, 1, candidates)
    grow_from_shortlists(i32(1, 15, 16), i64(1, 15, 16, 4), f32(1, 15, 16, 4))
    grow_from_shortlists(i32(1, 7, 1), i64(1, 7, 1, 1), f32(1, 7, 1, 1))
    texts = Texts(i32(4096), PageTable(i32(65, 256), 16), i32(1), i32(1))
    predictions = Predictions(i32(65, 4112), i32(65), i32(65))
    tree = select(i32(1), merge_ngram(*candidates, texts, predictions, 1, 7, 20.0), 8)
    compact(bf16(32, 2, 4096, 8, 128), i64(1, 8), accept(i32(1, 8), tree, 6))
    logits = bf16(4, 80, VOCAB_SIZE).requires_grad_()
    loss_terms(logits, bf16(4, 80, VOCAB_SIZE), i64(4, 80)).cross_entropy.sum().backward()


def launch_main_variants():
    launch_norms_and_activations()
    launch_attention()
    launch_recurrent()
    launch_gemms()
    launch_moe()
    launch_sampling()
    launch_speculation()
