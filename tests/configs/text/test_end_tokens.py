import json

import pytest

from outrider.configs.text.end_tokens import read_eos_token_ids


@pytest.mark.parametrize(
    ("eos", "expected"),
    [("<|end|>", {3}), ({"content": "<|return|>"}, {1, 2}), ("</s>", {0}), ("<other>", set())],
)
def test_the_tokenizers_end_tokens(tmp_path, eos, expected):
    names = ["<|return|>", "<|call|>", "<|end|>"]
    added = [{"id": id_, "content": name} for id_, name in enumerate(names, 1)]
    tokenizer = {"added_tokens": added, "model": {"vocab": {"</s>": 0}}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    assert read_eos_token_ids(tmp_path) == expected
