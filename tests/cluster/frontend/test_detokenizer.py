import itertools
import random

import pytest
import transformers

from outrider.cluster.frontend.detokenizer import IncrementalDetokenizer
from outrider.cluster.frontend.output_processor import RequestState
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.ipc.messages import EngineCoreOutput, EngineCoreRequest
from outrider.configs.checkpoint import hub
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.settings import DEFAULT_MODEL
from outrider.workers.messages import SamplerParams


@pytest.fixture(scope="module", params=["byte-level", "byte fallback"])
def tokenizer(request, tmp_path_factory):
    if request.param == "byte-level":
        return Tokenizer(hub.fetch(hub.Origin(DEFAULT_MODEL), hub.METADATA_FILES, None), False)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    folder = tmp_path_factory.mktemp("sentencepiece")
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    transformers.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")]).save_pretrained(folder)
    return Tokenizer(folder, False)


def splits(tokens):
    """Every way to cut `tokens` into steps."""
    for cuts in itertools.product([False, True], repeat=len(tokens) - 1):
        ends = [0, *(index + 1 for index, cut in enumerate(cuts) if cut), len(tokens)]
        yield [tokens[start:end] for start, end in itertools.pairwise(ends)]


def detokenize(tokenizer, steps, **params):
    state = RequestState(
        EngineCoreRequest("", [0], SamplerParams(0), 99), SamplingParams(**params), tokenizer
    )
    deltas = []
    for index, step in enumerate(steps):
        deltas.append(
            state.extend(
                EngineCoreOutput("", step, "length" if index == len(steps) - 1 else None, 0, 0)
            )
        )
        if state.finish_reason:
            break
    return deltas, state


@pytest.mark.parametrize("text", ["한국어", "你好 a", "a 🦄🎉"])
def test_characters_split_over_steps_in_every_way(tokenizer, text):
    for steps in splits(tokenizer.encode(text, add_special_tokens=False)):
        # SentencePiece starts a text with a space, which an answer that continues a prompt keeps.
        assert "".join(detokenize(tokenizer, steps)[0]).removeprefix(" ") == text


def test_a_whole_step_gives_the_text_of_its_tokens_one_by_one(tokenizer):
    """A stop string makes it take them one by one. Random tokens have many broken characters."""
    rng = random.Random(0)
    for _ in range(50):
        steps = [rng.choices(range(262), k=rng.randint(1, 6)) for _ in range(5)]
        whole, singly = (
            detokenize(tokenizer, steps, stop=stop)[1] for stop in ([], ["\U0010fffd"])
        )
        assert (whole.step_texts, whole.tokens) == (singly.step_texts, singly.tokens)


def test_a_stop_string_within_a_step_and_over_steps(tokenizer):
    tokens = tokenizer.encode("x a-a-b cd", add_special_tokens=False)
    counts = set()
    for steps in splits(tokens):
        deltas, state = detokenize(tokenizer, steps, stop=["a-b", "never"])
        assert "".join(deltas).removeprefix(" ") == "x a-"
        assert (state.finish_reason, state.matched_stop) == ("stop", "a-b")
        counts.add(len(state.tokens))
    assert len(counts) == 1
    assert counts.pop() < len(tokens)


def test_special_tokens_are_shown_only_on_request(tokenizer):
    step = list(tokenizer.eos_token_ids)
    assert detokenize(tokenizer, [step])[1].text == ""
    assert detokenize(tokenizer, [step], skip_special_tokens=False)[1].text in (
        "<|im_end|>",
        "</s>",
    )


def test_what_was_held_back_is_released_at_the_end():
    detokenizer = IncrementalDetokenizer(["abc"])
    assert [detokenizer.feed(b"xab"), detokenizer.feed(b"\xe4", is_last=True)] == ["x", "ab\ufffd"]


def test_invalid_bytes_are_held_back_for_a_moment_at_most():
    rng, detokenizer, text = random.Random(0), IncrementalDetokenizer([]), ""
    data = bytes(rng.choice([0x80, 0xE4, 0xF0, 0x9F, 0xFF]) for _ in range(2000))
    for end in range(1, len(data) + 1):
        text += detokenizer.feed(data[end - 1 : end])
        assert len(data[:end].decode(errors="replace")) - len(text) <= 1
    assert text + detokenizer.feed(b"", is_last=True) == data.decode(errors="replace")


@pytest.mark.parametrize(
    ("reasoning", "stop", "text", "expected"),
    [
        ("open", "\n", "a\nb\n</think>\n\nc\nd", "a\nb\n</think>\n\nc"),
        ("possible", "\n", "\n<think>\n</think>\nc\nd", "\n<think>\n</think>\nc"),
        ("possible", "\n", " \nc", " "),
        ("possible", "<t", "<thin", ""),
        ("open", "b", "a b c", "a b c"),
        ("open", "</think>", "a</think>b", "a"),
        ("off", "b", "<think>a b", "<think>a "),
    ],
)
def test_stop_strings_spare_the_reasoning(reasoning, stop, text, expected):
    for pieces in ([text], list(text)):
        detokenizer, output = IncrementalDetokenizer([stop], reasoning=reasoning), ""
        for index, piece in enumerate(pieces, 1):
            if not detokenizer.matched_stop:
                output += detokenizer.feed(piece.encode(), is_last=index == len(pieces))
        assert output == expected
