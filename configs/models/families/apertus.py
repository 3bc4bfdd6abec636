"""Apertus: QK norm, and an MLP with no gate, whose activation has learned slopes (xIELU)."""

from typing import Any

from outrider.configs.models.families.common import attention_biases, require


def apertus(config: Any) -> dict[str, Any]:
    require(config, hidden_act="xielu", mlp_bias=False, qk_norm=True, post_norm=False)
    return attention_biases(config) | {"qk_norm": True, "activation": "xielu"}
