"""A tokenizer for a model with random weights: a word for every token, so each step has text."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def save_word_tokenizer(folder: Path) -> list[str]:
    vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
    words = [f"w{token}" for token in range(vocab_size)]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = {"bos_token": words[1], "eos_token": words[2]}
    PreTrainedTokenizerFast(tokenizer_object=backend, **ends).save_pretrained(folder)
    return words
