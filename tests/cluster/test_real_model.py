"""The default model with the bundled head."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider.cluster import Engine
from outrider.configs.settings import DEFAULT_MODEL
from outrider.configs.speculative.resolve import BUNDLED_HEAD
from tests.support.engines import output_ids, tokens_a_step

QUESTIONS = ["How do bees make honey?", "Write a Python function that reverses a list.", "Hi!"]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
GREEDY = {"temperature": 0, "max_new_tokens": 32}
SEEDED = GREEDY | {"temperature": 0.8, "top_p": 0.95, "sampling_seed": 1}
SMALL = {
    "dtype": "float32",
    "max_running_requests": 4,
    "max_total_tokens": 2048,
    "chunked_prefill_size": 60,
}


@pytest.fixture(scope="module")
def plain_runs():
    with Engine(speculative_algorithm="NONE", **SMALL) as engine:
        return engine.chat(CHATS, GREEDY), engine.chat(CHATS, SEEDED)


def test_greedy_tokens_and_text_equal_transformers(plain_runs):
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    for chat, result in zip(CHATS, plain_runs[0], strict=True):
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)
        expected = tokens[0, prompt["input_ids"].shape[1] :]
        assert result["output_ids"] == expected.tolist()
        assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("shape", "page_size"),
    [pytest.param((5, 4, 16), 16, marks=pytest.mark.slow), ((3, 1, 4), 1)],
    ids=str,
)
def test_the_bundled_head_is_accepted_and_changes_nothing(plain_runs, shape, page_size):
    flags = ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens")
    with Engine(**dict(zip(flags, shape, strict=True)), page_size=page_size, **SMALL) as engine:
        greedy, seeded = engine.chat(CHATS, GREEDY), engine.chat(CHATS, SEEDED)
    assert [output_ids(greedy), output_ids(seeded)] == [output_ids(runs) for runs in plain_runs]
    assert tokens_a_step(greedy) > 2


def test_the_bundled_head_is_small():
    assert sum(path.stat().st_size for path in BUNDLED_HEAD.iterdir()) <= 24 * 2**20
