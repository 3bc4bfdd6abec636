"""The names by which layers ask for a checkpoint's tensors, whatever its family calls them."""

import re

MULTIMODAL_PREFIXES = (
    *("vision_tower.", "multi_modal_projector.", "mm_projector.", "visual.", "embed_vision."),
    *("audio_tower.", "embed_audio."),
)
_RENAMES = tuple(
    (re.compile(stored), name)
    for stored, name in (
        (r"^(model\.|language_model\.|backbone\.)+", ""),
        # Nemotron-H
        (r"^embeddings\.weight$", "embed_tokens.weight"),
        (r"^norm_f\.weight$", "norm.weight"),
        # Kimi K2.5, once transformers has saved it
        (r"^blocks\.", "layers."),
        # DFlash 2
        (r"_codebook$", "_codebook.weight"),
        # Bailing
        (r"^word_embeddings\.", "embed_tokens."),
        (r"\.attention\.dense\.", ".attention.o_proj."),
        (r"\.attention\.(q|k)(?:uery|ey)_layernorm\.", r".attention.\1_norm."),
        (r"\.gate\.expert_bias$", ".gate.e_score_correction_bias"),
        # MiniMax-M2
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.e_score", ".mlp.gate.e_score"),
        (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
        (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
        (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    )
)


def common_name(stored_name: str) -> str:
    for pattern, replacement in _RENAMES:
        stored_name = pattern.sub(replacement, stored_name)
    return stored_name
