"""The fields that are settled before a request reaches the scheduler."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers
from tokenizers import processors

from outrider.cluster.frontend.input_processor import InputProcessor, OutputFormat
from outrider.cluster.frontend.prediction import count_accepted
from outrider.cluster.frontend.reasoning_tokens import ReasoningCounter
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.configs.engine import resolve
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.settings import Settings
from outrider.configs.text.reasoning_formats import THINK_TAGS
from outrider.workers.model_loader import detect_hardware
from tests.support import tiny

CONTEXT, BOS = 64, 257


@pytest.fixture(scope="module")
def processor(tmp_path_factory, target):
    """Its tokenizer has a token for each byte, and adds a BOS token."""
    folder = tiny.edited_copy(target, tmp_path_factory.mktemp("with_bos"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<s>"], special_tokens=True)
    template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.backend_tokenizer.post_processor = template
    tokenizer.save_pretrained(folder)
    config = resolve(Settings.parse({"model_path": str(folder)}), detect_hardware())
    return InputProcessor(config, Tokenizer.of(config), SimpleNamespace(max_length=CONTEXT))


def request_of(processor, prompt="a", **params):
    return processor.process(prompt, SamplingParams.parse(params)).request


def prompt_of(processor, prompt, **params):
    if isinstance(prompt, dict):
        prompt = processor.encode_chat([prompt], SamplingParams.parse(params))
    return processor.detokenize(request_of(processor, prompt, **params).prompt)


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("sentinel", "meaning"),
    [
        ({"top_p": 0}, {"temperature": 0}),
        ({"top_k": 0}, {"top_k": -1}),
        ({"max_new_tokens": -1}, {"max_new_tokens": None}),
        ({"thinking_token_budget": -1}, {}),
        ({"cache_salt": ""}, {}),
        ({"prediction": ""}, {}),
    ],
    ids=str,
)
def test_sentinel_values(processor, sentinel, meaning):
    same = {"sampling_seed": 1, "max_new_tokens": 9}
    first, second = (request_of(processor, **same | params) for params in (sentinel, meaning))
    assert all(getattr(first, f) == getattr(second, f) for f in first.__struct_fields__[1:])


@pytest.mark.parametrize(
    ("prompt", "params", "expected"),
    [
        ("abcdef", {}, "<s>abcdef"),
        ("abcdef", {"add_special_tokens": False}, "abcdef"),
        ("abcdef", {"truncate_prompt_tokens": 3}, "<s>ef"),
        ("abcdef", {"truncate_prompt_tokens": 1}, "f"),
        ("abcdef", {"truncate_prompt_tokens": 999}, "<s>abcdef"),
        ("abcdef", {"truncate_prompt_tokens": 3, "add_special_tokens": False}, "def"),
        ("x" * 9000 + "abc", {"truncate_prompt_tokens": -1, "max_new_tokens": 60}, "<s>abc"),
        ("x" * 9000, {"truncate_prompt_tokens": -1, "max_new_tokens": -1}, "<s>" + "x" * 62),
        ("x" * 9000, {"truncate_prompt_tokens": -1, "max_new_tokens": 64}, "<s>" + "x" * 62),
        ([BOS] + [64] * 99, {"truncate_prompt_tokens": 2}, "aa"),
        (user("Hi"), {}, "<u>Hi<|end|><a>"),
        (user("Hi"), {"add_special_tokens": True}, "<s><u>Hi<|end|><a>"),
        (user("x" * 9000 + "Hi"), {"truncate_prompt_tokens": 6}, "Hi<|end|><a>"),
        (user("Hi"), {"truncate_prompt_tokens": 4, "add_special_tokens": True}, "<s><a>"),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_special_tokens_and_truncation(processor, prompt, params, expected):
    assert prompt_of(processor, prompt, **params) == expected


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        ([1] * CONTEXT, {}),
        ("x" * 9000, {}),
        (user("x" * 9000), {}),
        ("x" * 9000, {"truncate_prompt_tokens": CONTEXT}),
        ("x" * 2**23 + "x" * 999, {"truncate_prompt_tokens": 9}),
    ],
    ids=range(5),
)
def test_an_overflow_has_the_words_that_clients_look_for(processor, prompt, params):
    words = rf"^prompt is too long: .* This model's maximum context length is {CONTEXT} tokens"
    with pytest.raises(RequestError, match=words):
        prompt_of(processor, prompt, **params)


def test_tokenizing_alone_knows_no_context_length(processor):
    assert processor.tokenize("", False) == []
    assert len(processor.tokenize("x" * 9000)) == 9001
    assert len(processor.tokenize([user("x" * 9000)], add_generation_prompt=False)) == 9004


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: .*1 or more"),
        ({"max_new_tokens": -2}, "max_new_tokens"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"cache_salt": "\ud800"}, "cache_salt"),
        ({"cache_salt": "x" * 1025}, "cache_salt"),
        ({"priority": 2**63}, "priority"),
        ({"prediction": [1, 260]}, "prediction holds 260"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_values(processor, params, cause):
    with pytest.raises(RequestError, match=cause):
        request_of(processor, **params)


def test_a_budget_without_tokens_for_the_tags_is_refused_only_if_reasoning_is_parsed(processor):
    params = SamplingParams(thinking_token_budget=3)
    assert processor.process("a", params).request.thinking_budget is None
    with pytest.raises(RequestError, match="</think> as tokens"):
        processor.process_choices("a", params, output=OutputFormat("possible"))


@pytest.mark.parametrize(
    ("state", "tokens", "count"),
    [
        ("possible", "\n|<think>|a|</think>|b|</think>", 4),
        ("possible", "<|think|>a|</|thi|nk>\n|b", 6),
        ("possible", "<think>|a|b", 3),
        ("possible", "a|<think>|b|</think>", 0),
        ("possible", "<|thin|g>|</think>", 0),
        ("open", "a|b|</think>|c", 3),
        ("off", "<think>|a|</think>", 0),
    ],
)
def test_reasoning_tokens_are_counted_with_their_tags(state, tokens, count):
    tokens = tokens.split("|")
    whole, streamed = (ReasoningCounter(state, THINK_TAGS, str.encode) for _ in range(2))
    counts = [streamed.count(tokens[:end]) for end in range(len(tokens) + 1)]
    assert whole.count(tokens) == counts[-1] == max(counts) == count


@pytest.mark.parametrize(
    ("output", "count"),
    [
        ("abcdefghijkl", 12),
        ("ab", 2),
        ("abcdXXXefghijkl", 12),
        ("abcdXfghijkl", 11),
        ("abcijkl", 7),
        ("XXghijklabcd", 10),
        ("abcdabcdabcd", 4),
        ("XaXbXc", 0),
    ],
)
def test_accepted_prediction_tokens(output, count):
    assert count_accepted("abcdefghijkl", output) == count


def test_an_edit_to_a_repetitive_text_rejects_little():
    rng = random.Random(0)
    lines = [[0, 0, 0, 0, 1, 2, *rng.choices(range(3, 30), k=4), 30] for _ in range(200)]
    edited = [*lines[:50], [0, 0, 0, 0, 1, 2, 99, 30], *lines[51:120], *lines[125:]]
    prediction, output = ([t for line in text for t in line] for text in (lines, edited))
    assert len(output) - 8 <= count_accepted(prediction, output) < len(output)


def test_the_prompts_of_a_batch_tokenize_a_shared_prediction_once(processor, monkeypatch):
    encode = mock.Mock(wraps=processor.tokenizer.encode)
    monkeypatch.setattr(processor.tokenizer, "encode", encode)
    for token in range(3):
        request_of(processor, [token], prediction="a long file")
    assert encode.call_count == 1
