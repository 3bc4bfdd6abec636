import pytest

from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from outrider.configs.topology import Topology

DEDICATED = "speculative_draft_placement=dedicated"


def resolved(line, num_gpus=0):
    """The default model, which has nine heads, on a cluster that needs no weights yet."""
    values = dict(word.split("=") for word in line.split())
    cluster = {} if num_gpus else {"ray_address": "auto"}
    return resolve(Settings.parse(values | cluster), Hardware(num_gpus, False))


@pytest.mark.parametrize(
    ("line", "topology"),
    [
        ("tp=4 nnodes=2", Topology(4, num_nodes=2)),
        ("tp=4 dp=2 enable_dp_attention=1", Topology(4, attn_dp_size=2)),
        ("tp=4 dp=2 attn_dp_size=2", Topology(4, 2, min_replicas=2, max_replicas=2)),
        ("tp=2 dp=2 nnodes=2 max_replicas=3", Topology(2, min_replicas=2, max_replicas=3)),
        (f"tp=2 {DEDICATED} speculative_draft_tp_size=3", Topology(2, draft_tp_size=3)),
    ],
)
def test_what_a_launch_line_means(line, topology):
    assert resolved(line).topology == topology


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tp=10", "model's 9 attention heads cannot be split over 10 ranks"),
        ("tp=3 nnodes=2", "--tp-size 3 cannot be spread evenly over --nnodes 2"),
        ("tp=2 dp=2 nnodes=3", "--tp-size 2 x 2 replicas cannot be spread"),
        ("tp=3 attn_dp_size=2", "cannot be split into 2 attention groups"),
        ("tp=4 dp=4 attn_dp_size=2 enable_dp_attention=1", "must agree"),
        ("dp=3 max_replicas=2", "--max-replicas is 2"),
        ("tp=2 speculative_draft_tp_size=1", "needs --speculative-draft-placement dedicated"),
        (f"{DEDICATED} speculative_draft_tp_size=12", "draft's 9 attention heads"),
        (f"{DEDICATED} speculative_algorithm=none", "needs a draft model"),
        (f"{DEDICATED} speculative_algorithm=ngram", "needs a draft model"),
        (f"{DEDICATED} speculative_num_steps=0", "the tree is empty"),
    ],
)
def test_an_impossible_layout(line, cause):
    with pytest.raises(ConfigError, match=cause):
        resolved(line)


def test_too_few_gpus():
    with pytest.raises(ConfigError, match="needs 6 GPUs, but torch sees 4"):
        resolved(f"tp=2 dp=2 {DEDICATED}", num_gpus=4)


def test_attention_groups_share_the_batch_and_the_chunk():
    config = resolved("tp=2 attn_dp_size=2 max_running_requests=10 chunked_prefill_size=64")
    assert (config.max_running_requests, config.chunked_prefill_size) == (5, 32)
    assert config.effective_settings()["max_running_requests"] == 10


@pytest.mark.parametrize(("shape", "size"), [("llama-3.1-8b", 4096), ("qwen3-30b-a3b", 8192)])
def test_a_model_with_experts_prefills_larger_chunks(shape, size):
    line = f"model_path=configs/shapes/{shape} load_format=dummy"
    assert resolved(line, num_gpus=1).chunked_prefill_size == size
