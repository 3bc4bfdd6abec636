import gc
from types import SimpleNamespace

import pytest
import torch

from outrider.configs.errors import OutriderError
from tests.support import tiny
from tests.support.engines import SEEDED, make_engine
from tests.support.trainer import perturbed, tensors_of

PROMPTS = tiny.prompts(7, 70)


def rollouts(engine, **options):
    results = engine.generate(input_ids=PROMPTS, sampling_params=SEEDED, **options)
    return [(result["output_ids"], result["meta_info"]["cached_tokens"]) for result in results]


@pytest.mark.parametrize("has_states", [False, True])
def test_it_wakes_with_its_weights_and_an_empty_cache(target, head, hybrids, has_states):
    models = (hybrids["Qwen3Next"],) if has_states else (target, head)
    engine = make_engine(*models, enable_sleep_mode=True)
    cold = rollouts(engine)
    for _ in range(2):
        assert rollouts(engine) != cold
        engine.release_memory_occupation()
        engine.release_memory_occupation(["weights"])
        engine.resume_memory_occupation(["weights", "kv_cache"])
        with pytest.raises(OutriderError, match="asleep"):
            rollouts(engine)
        engine.resume_memory_occupation()
        assert rollouts(engine, return_logprob=True) == cold


def test_new_weights_load_while_the_kv_cache_is_released(target, tmp_path):
    new, engine = perturbed(target, tmp_path / "new"), make_engine(target, enable_sleep_mode=True)
    engine.release_memory_occupation()
    with pytest.raises(OutriderError, match="resume it before an update"):
        engine.update_weights_from_tensor(tensors_of(new))
    engine.resume_memory_occupation(["weights"])
    engine.update_weights_from_tensor(tensors_of(new))
    engine.resume_memory_occupation(["kv_cache", "cuda_graph"])
    assert rollouts(engine) == rollouts(make_engine(new))


def test_a_refusal_leaves_it_awake(target):
    engine = make_engine(target)
    with pytest.raises(OutriderError, match="--enable-sleep-mode"):
        engine.release_memory_occupation()
    for tags in ("weights", ["kv"]):
        with pytest.raises(OutriderError, match="tags must be a list"):
            engine.release_memory_occupation(tags)
    assert rollouts(engine)


@pytest.mark.gpu
def test_the_gpus_memory_is_unmapped_and_a_lack_of_room_loses_nothing(target, head, monkeypatch):
    from cuda.bindings import driver

    engine = make_engine(target, head, enable_sleep_mode=True)
    cold = rollouts(engine)
    with monkeypatch.context() as patch:
        patch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=0))
        with pytest.raises(OutriderError, match="free host memory"):
            engine.release_memory_occupation()

    def num_unmapped():
        """Other tests share the GPU, so its free memory would say nothing."""
        addresses = (segment["address"] for segment in torch.cuda.memory_snapshot())
        is_mapped = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MAPPED
        answers = (driver.cuPointerGetAttribute(is_mapped, address) for address in addresses)
        return sum(status != driver.CUresult.CUDA_SUCCESS or not yes for status, yes in answers)

    counts = [num_unmapped()]
    for tag in ("weights", "kv_cache", "cuda_graph"):
        engine.release_memory_occupation([tag])
        counts.append(num_unmapped())
    assert counts == sorted(set(counts))
    square = torch.ones(64, 64, device="cuda")
    assert (square @ square).sum() == 64**3  # as a trainer in this process would
    with monkeypatch.context() as patch:
        patch.setattr(driver, "cuMemCreate", lambda *_: (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,))
        with pytest.raises(OutriderError, match="no room"):
            engine.resume_memory_occupation()
    engine.resume_memory_occupation()
    assert (num_unmapped(), rollouts(engine)) == (counts[0], cold)

    engine.release_memory_occupation()
    engine.shutdown()
    gc.collect()
    torch.cuda.empty_cache()
    assert num_unmapped() == counts[0]
