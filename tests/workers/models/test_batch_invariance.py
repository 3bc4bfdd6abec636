"""`--enable-deterministic-inference`. Without a GPU, kernels run on a model of its sums."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from triton.runtime import interpreter

from outrider.cluster import Engine
from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import read_model_config
from outrider.configs.settings import Settings
from outrider.kernels import dispatch
from outrider.kernels.attention import batch_invariant
from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.attention.paged import paged_attention
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.models.batch_invariance_check import (
    check_batch_invariance,
    compute_in_every_way,
)
from outrider.workers.models.decoder import Decoder
from outrider.workers.sampling.log_softmax import LogSoftmax
from outrider.workers.weights.checkpoint import Checkpoint
from tests.kernels.harness import DEVICE, random_metadata, random_tree
from tests.support import tiny
from tests.support.engines import GREEDY, SEEDED, make_engine
from tests.workers.ranks import SAME_PROCESS, run_on_ranks

FLAG = {"enable_deterministic_inference": True}


@pytest.fixture
def _kernels(monkeypatch):
    """Matrix units add 16 exact products at a time to a float32 total. numpy's order varies."""

    def dot(_, a, b, total, *__):
        result = total.data
        for k in range(0, a.data.shape[1], 16):
            part = a.data[:, k : k + 16].astype(np.float64) @ b.data[k : k + 16].astype(np.float64)
            result = (result + part).astype(np.float32)
        return interpreter.TensorHandle(result, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(dispatch.Op, "__call__", lambda op, *given: op.kernel(*given))
    monkeypatch.setattr(batch_invariant, "_PROGRAMS_TO_FILL_GPU", 3)
    monkeypatch.setattr("outrider.kernels.moe.grouped_gemm._MAX_FEW_TOKENS", 20)


def decoder(folder, is_invariant, quantization=None):
    weights = Checkpoint(folder, torch.device(DEVICE), torch.float16)
    weights.keeps_quantized, config = True, read_model_config(folder).quantized(quantization)
    return Decoder(LoadContext(config, weights, Groups(), 1, is_invariant), 256)


@pytest.mark.slow
@pytest.mark.usefixtures("_kernels")
@pytest.mark.parametrize(
    ("family", "quantization", "num_layers"),
    [
        ("Qwen3", "fp8", 1),
        ("Qwen2", None, 2),
        ("Gemma3", None, 2),
        ("Qwen3", "fp8", 2),
        ("Qwen3Moe", None, 1),
        ("Qwen3Moe", "fp8", 1),
        ("GptOss", None, 2),
    ],
)
def test_a_text_has_the_same_logits_in_every_way(tmp_path, family, quantization, num_layers):
    folder = tiny.save_target(tmp_path, family, num_hidden_layers=num_layers, **_two_layers(family))
    ways = list(compute_in_every_way(decoder(folder, True, quantization), 5, 126, large_batch=3))
    assert [way for way, logits, expected in ways if not logits.equal(expected)] == []
    assert len(ways) == 8
    assert all(logits.std() > 0.1 for _, logits, _ in ways)


def _two_layers(family):
    has_windows = family in ("Gemma3", "GptOss")
    return {"layer_types": ["sliding_attention", "full_attention"]} if has_windows else {}


@pytest.mark.usefixtures("_kernels")
@pytest.mark.parametrize("is_invariant", [True, False])
def test_a_tokens_experts_give_the_same_bits_in_any_batch(tmp_path, is_invariant):
    folder = tiny.save_target(tmp_path, "Qwen3Moe", num_hidden_layers=1)
    moe = decoder(folder, is_invariant, "fp8").layers[0].mlp
    x = torch.randn(24, 48, generator=torch.Generator().manual_seed(0)).half().to(DEVICE)
    whole = moe(x)
    assert [moe(x[:n]).equal(whole[:n]) for n in (1, 5)] == [is_invariant] * 2


@pytest.mark.usefixtures("_kernels")
@pytest.mark.slow
def test_the_check_at_start_up_notices_the_usual_kernels(tmp_path):
    model = decoder(tiny.save_target(tmp_path, num_hidden_layers=2), False)
    with pytest.raises(ConfigError, match="gives other bits than a whole prompt"):
        check_batch_invariance(model, 16, 126, large_batch=3)


@pytest.mark.usefixtures("_kernels")
@pytest.mark.parametrize("window", [pytest.param(None, marks=pytest.mark.slow), 600])
@pytest.mark.parametrize(
    ("op", "is_invariant"),
    [(batch_invariant.batch_invariant_attention, True), (paged_attention, False)],
)
def test_a_node_deep_in_a_long_text_is_as_a_prompts_token(op, is_invariant, window):
    """Each lane has several tiles. The result is in float32, so that rounding hides nothing."""
    torch.manual_seed(0)
    start, ancestors = 1140, random_tree(1, 64).ancestors.flatten().to(DEVICE)
    tree, num_slots = random_metadata([start], [64], 16, ancestors)
    tree = replace(tree, table=replace(tree.table, pages=tree.table.pages.to(DEVICE)))
    fields = {
        name: getattr(tree, name).to(DEVICE) for name in ("rows", "cu_seqlens", "prefix_lengths")
    }
    tree = replace(tree, **fields)
    queries, kv = (torch.randn(n).half().to(DEVICE) for n in ((64, 2, 16), (2, num_slots, 1, 16)))
    op(queries, kv, tree, AttentionOptions(0.25, window), as_nodes := queries.float())

    path = (ancestors[-1] >> torch.arange(64, device=DEVICE) & 1).nonzero().flatten()
    slots = tree.table.slots(0, start + torch.arange(64, device=DEVICE))
    kv[:, slots[: len(path)]] = kv[:, slots[path]]
    chunk = replace(
        tree, ancestors=None, cu_seqlens=tree.cu_seqlens.clamp(max=len(path)), max_queries=200
    )
    op(queries[path], kv, chunk, AttentionOptions(0.25, window), as_prompt := queries[path].float())
    assert start % 64 + len(path) > 64
    assert as_prompt.equal(as_nodes[path]) == is_invariant


def test_tied_logprobs_are_listed_alike_whatever_the_neighbours_ask_for():
    weight = torch.randint(2, (261, 16), device=DEVICE).half() - 0.5
    logits, rows = weight.sum(1).float().repeat(3, 1), torch.arange(3, device=DEVICE)
    columns = torch.zeros(3, 1, dtype=torch.int64, device=DEVICE)
    order = weight.sum(1).sort(descending=True, stable=True).indices
    for count in (0, 5, 200):
        logprobs, tokens = LogSoftmax(Group(), 261, True)(logits, rows, columns, count)
        assert tokens[2, 1:].equal(order[:count])  # after the next token's rank
        expected = weight.sum(1).float().log_softmax(0)[[0, *order[:count].tolist()]]
        torch.testing.assert_close(logprobs[2], expected)


def check_ordered_sum(rank):
    group = Groups(mlp=Group(dist.group.WORLD)).batch_invariant().mlp
    terms = torch.randn(3, 50, 7, generator=torch.Generator().manual_seed(0))
    for rows in (slice(None), slice(13, 14), slice(30, 50)):
        total = group.all_reduce(terms[rank, rows].clone())
        assert total.equal((terms[0] + terms[1] + terms[2])[rows])


@SAME_PROCESS
def test_ranks_add_in_their_own_order_wherever_a_row_lies():
    run_on_ranks(3, check_ordered_sum)


def test_where_the_promise_cannot_be_kept_the_flag_is_refused(target, families):
    with pytest.raises(ConfigError, match="--enable-deterministic-inference needs a GPU"):
        Engine(model_path=target, device="cpu", **FLAG)
    resolve(Settings(model_path=str(families["Qwen3Moe"]), **FLAG), Hardware(1, False))
    with pytest.raises(ConfigError, match="is for models without latent attention"):
        resolve(Settings(model_path=str(families["DeepseekV3"]), **FLAG), Hardware(1, False))


def logprobs_of(engine, prompts, params):
    results = engine.generate(
        input_ids=prompts, sampling_params=params, return_logprob=True, top_logprobs_num=5
    )
    fields = ("output_token_logprobs", "output_top_logprobs")
    return [[result["meta_info"][field] for field in fields] for result in results]


@pytest.mark.gpu
@pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "sampled"])
def test_no_draft_batch_chunk_or_preemption_changes_a_bit(target, head, params):
    prompts = tiny.prompts(5, 150, 30, 1, 90, 20, 70, 200)
    own = FLAG | {"dtype": "bfloat16"}
    expected = logprobs_of(make_engine(target, max_running_requests=1, **own), prompts, params)
    for engine in (
        make_engine(target, head, chunked_prefill_size=23, **own),
        make_engine(target, head, (6, 8, 48), max_total_tokens=400, **own),
        make_engine(target, speculative_algorithm="NGRAM", **own),
    ):
        assert logprobs_of(engine, prompts, params) == expected
        assert logprobs_of(engine, prompts, params) == expected  # from the cache


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_no_draft_or_batch_changes_a_bit_of_an_expert_model(families, family, quantization):
    prompts, folder = tiny.prompts(5, 300, 30, 1, 90), families[family]
    own = FLAG | {"dtype": "bfloat16", "quantization": quantization}
    alone = make_engine(folder, max_running_requests=1, **own)
    together = make_engine(folder, speculative_algorithm="NGRAM", chunked_prefill_size=512, **own)
    assert logprobs_of(together, prompts, SEEDED) == logprobs_of(alone, prompts, SEEDED)
