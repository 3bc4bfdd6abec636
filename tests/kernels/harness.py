"""Runs a kernel (compiled on a GPU, else interpreted) beside its twin, and makes inputs."""

import dataclasses

import torch

from outrider.kernels.attention.metadata import AttentionMetadata, PageTable
from outrider.kernels.gemm.four_bit_weights import Codes
from outrider.kernels.sampling.topk_topp import SamplingTable
from outrider.kernels.speculative.tree import Tree

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENCODINGS = ("int4", "mxfp4", "nvfp4")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def copy_to(value, device):
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if dataclasses.is_dataclass(value):
        fields = {
            f.name: copy_to(getattr(value, f.name), device) for f in dataclasses.fields(value)
        }
        return type(value)(**fields)
    if isinstance(value, tuple):
        items = [copy_to(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [x for item in value for x in tensors_in(item)] if isinstance(value, tuple) else []


def assert_twins_agree(op, *arguments):
    """Compares the results and whatever was written to the arguments. Returns the twin's result."""
    for_twin, for_kernel = copy_to(arguments, "cpu"), copy_to(arguments, DEVICE)
    expected, actual = op.twin(*for_twin), op.kernel(*for_kernel)
    for ours, theirs in zip(
        tensors_in((actual, for_kernel)), tensors_in((expected, for_twin)), strict=True
    ):
        tolerance = TOLERANCE.get(theirs.dtype, 0)
        if theirs.dtype == torch.float8_e4m3fn:
            ours, theirs = ours.float(), theirs.float()
        torch.testing.assert_close(
            ours.cpu(), theirs, atol=tolerance, rtol=tolerance, equal_nan=True
        )
    return expected


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def random_tree(num_rows, size, vocab_size=1000):
    parents = [
        [-1] + [int(torch.randint(max(n - 4, 0), n, ())) for n in range(1, size)]
        for _ in range(num_rows)
    ]
    ancestors = (1 << torch.arange(size)).repeat(num_rows, 1)
    for row in range(num_rows):
        for node in range(1, size):
            ancestors[row, node] |= ancestors[row, parents[row][node]]
    tokens = torch.stack([torch.randperm(vocab_size)[:size] for _ in range(num_rows)])
    return Tree(tokens.int(), int32(parents), ancestors)


def random_metadata(prefix_lengths, counts, page_size, ancestors=None, num_earlier=0, offset=0):
    """`AttentionMetadata` on shuffled rows and pages, and the number of slots that it spans."""
    longest = max(p + c for p, c in zip(prefix_lengths, counts, strict=True)) + num_earlier
    num_rows, max_pages = len(counts), -(-longest // page_size)
    pages = torch.randperm(num_rows * max_pages).int().view(num_rows, max_pages)
    metadata = AttentionMetadata(
        PageTable(pages, page_size),
        torch.randperm(num_rows).int(),
        int32([offset, *counts]).cumsum(0).int(),
        int32(prefix_lengths),
        max(counts),
        ancestors,
        num_earlier,
    )
    return metadata, pages.numel() * page_size


def sampling_table(*rows):
    """Each row is (temperature, top_k, top_p, min_p)."""
    temperatures, top_ks, top_ps, min_ps = zip(*rows, strict=True)
    return SamplingTable(
        torch.randint(-(2**63), 2**63 - 1, (len(rows),)),
        torch.tensor(temperatures, dtype=torch.float32),
        int32(top_ks),
        torch.tensor(top_ps, dtype=torch.float32),
        torch.tensor(min_ps, dtype=torch.float32),
    )


def uneven(num_outputs, num_inputs):
    """Rows and columns of many sizes, so that a misplaced scale shows."""
    sizes = torch.rand(num_outputs, 1) * torch.linspace(0.1, 2, num_inputs)
    return torch.randn(num_outputs, num_inputs) * sizes / num_inputs**0.5


def random_codes(num_outputs, num_inputs, encoding, group):
    """4-bit weights of about the size that `uneven` gives."""
    groups, size = (num_outputs, num_inputs // group), 0.3 / num_inputs**0.5
    codes = torch.randint(16, (num_outputs, num_inputs), dtype=torch.uint8)
    if encoding == "int4":  # GPTQ's zero points reach 16
        zeros = torch.randint(17, groups, dtype=torch.uint8)
        return Codes(codes, (torch.rand(groups) * size / 2).half(), encoding, zeros)
    if encoding == "mxfp4":
        return Codes(codes, torch.randint(118, 123, groups, dtype=torch.uint8), encoding)
    scales = (torch.rand(groups) * 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return Codes(codes, scales, encoding, row_scales=torch.rand(num_outputs, 1) * size / 200)


FILTERS = [  # rows for `sampling_table`
    (0.0, 5, 0.5, 0.1),
    (1.0, 0, 1.0, 0.0),
    (0.7, 40, 1.0, 0.0),
    (1.0, 0, 0.8, 0.0),
    (1.3, 50, 0.6, 0.0),
    (1.0, 0, 1.0, 0.05),
    (0.6, 20, 0.95, 0.2),
    (1.0, 10**6, 1e-6, 0.0),
    (3.0, 0, 0.7, 0.0),
]
ROWS = torch.arange(len(FILTERS)).flip(0).int()


def sample_towards(tree, leaves):
    """Samples that lead each row to its leaf, and to wrong branches' children elsewhere."""
    sampled = torch.full_like(tree.tokens, 5000)
    for row, node in enumerate(leaves):
        sampled[row, tree.parents[row, 1:].long()] = tree.tokens[row, 1:]
        sampled[row, node] = 5000
        while node > 0:
            parent = int(tree.parents[row, node])
            sampled[row, parent], node = tree.tokens[row, node], parent
    return sampled
