"""A checkpoint that does not fit its config is refused, with the tensor or file at fault."""

import pytest
import torch

from outrider.configs.errors import ConfigError
from outrider.workers.distributed.groups import Groups
from tests.support import tiny
from tests.workers.models.forward import run


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"model.norm.weight": torch.ones(48, dtype=torch.int8)}, "norm.weight is torch.int8"),
        ({"model.norm.weight": None}, "lacks the tensor norm.weight"),
        ({"model.norm.weight": torch.ones(5)}, r"norm.weight .* has shape \[5\]"),
        ({"model.layers.9.mlp.up_proj.weight": torch.ones(5)}, "no use for: layers.9.mlp.up_proj"),
    ],
)
def test_a_wrong_tensor_is_named(target, tmp_path, tensors, cause):
    with pytest.raises(ConfigError, match=cause):
        run(tiny.edited_copy(target, tmp_path, tensors), Groups())


def test_a_cut_off_or_missing_shard_is_named(tmp_path):
    tiny.save_target(tmp_path, tokenizer=False, shard_size="200KB")
    shard = sorted(tmp_path.glob("model-*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=f"{shard.name} is cut off"):
        run(tmp_path, Groups())
    shard.unlink()
    with pytest.raises(ConfigError, match=f"{shard.name} is missing"):
        run(tmp_path, Groups())
