"""MTP layers for tiny targets. transformers runs them, but `save_pretrained` omits them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import modeling_layers

from tests.support import tiny

NUM_LAYERS = 4


def _layer(target):
    """Under the names that DeepSeek-V3's and GLM-4.5's checkpoints give them.

    The last token decides most of the target's next. So a layer that mostly hands its embedding
    on, under nearly the target's last norm, is right often enough to exercise deep paths.
    """
    torch.manual_seed(1)
    tensors, last = load_file(target / "model.safetensors"), f"model.layers.{NUM_LAYERS - 1}."
    layer = {
        name.removeprefix(last): x + 0.3 * x.std() * torch.randn_like(x)
        for name, x in tensors.items()
        if name.startswith(last)
    }
    norm = tensors["model.norm.weight"]
    token_norm, hidden_norm, noise = 1 + 0.2 * torch.randn(3, len(norm))
    eh_proj = 0.01 * torch.randn(len(norm), 2 * len(norm))
    eh_proj.diagonal().add_(3 / token_norm)
    return layer | {
        "enorm.weight": token_norm.clone(),
        "hnorm.weight": hidden_norm.clone(),
        "eh_proj.weight": eh_proj,
        "shared_head.norm.weight": norm + 0.1 * noise,
    }


def save_with_layer(folder, target):
    tensors = load_file(target / "model.safetensors")
    layer = _layer(target) | {
        "embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(),
        "shared_head.head.weight": tensors["lm_head.weight"].clone(),
    }
    named = {f"model.layers.{NUM_LAYERS}.{name}": x for name, x in layer.items()}
    return tiny.edited_copy(target, folder, named, num_nextn_predict_layers=1)


def save_export(folder, target):
    """In the layout of SGLang's exports."""
    config = json.loads((target / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "architectures": [config["architectures"][0] + "NextN"]}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    named = {f"model.layers.0.{name}": x for name, x in _layer(target).items()}
    save_file(named, folder / "nextn_layer_parameters.safetensors")
    return folder


def oracle(model, target):
    """transformers' own prediction model for `model`, which was read from `target`."""
    if not hasattr(model.config, "num_mtp_layers"):  # transformers knows of none in GLM-4.7-Flash
        model.config.num_mtp_layers, model.config.mtp_mlp_layer_types = 1, ["sparse"]
    layer, predictor = _layer(target), modeling_layers.MtpModel(model, 1).eval()

    def stack(name):
        numbers = range(model.config.n_routed_experts)
        return torch.stack([layer.pop(f"mlp.experts.{n}.{name}.weight") for n in numbers])

    layer["mlp.experts.gate_up_proj"] = torch.cat([stack("gate_proj"), stack("up_proj")], dim=1)
    layer["mlp.experts.down_proj"] = stack("down_proj")
    own = {f"{name}.weight": layer.pop(f"{name}.weight") for name in ("enorm", "hnorm", "eh_proj")}
    own["post_norm.weight"] = layer.pop("shared_head.norm.weight")
    predictor.layers[0].load_state_dict(own | {f"mtp_block.{n}": x for n, x in layer.items()})
    return predictor
