"""The flags for prompts and answers each reach a running engine."""

import json

import pytest

from outrider.configs.errors import ConfigError
from tests.support import tiny
from tests.support.engines import GREEDY, client_of, config_of, make_engine, output_ids
from tests.support.servers import Server

SAMPLED = {"max_new_tokens": 12, "ignore_eos": True}


def test_a_seed_repeats_a_run_but_not_a_request(target):
    def run(seed):
        with make_engine(target, seed=seed) as engine:
            params = [SAMPLED, SAMPLED, SAMPLED | {"sampling_seed": 5}]
            return output_ids(engine.generate(["ha"] * 3, params))

    first, again, other = run(0), run(0), run(1)
    assert first == again
    assert len({tuple(ids) for ids in (*first[:2], *other[:2])}) == 4
    assert first[2] == other[2]


def test_sampling_defaults_yield_to_a_request(target):
    with make_engine(target, override_generation_config='{"temperature": 0}') as engine:
        hot = SAMPLED | {"temperature": 1, "sampling_seed": 0}
        params = [SAMPLED, SAMPLED | {"temperature": 0}, hot]
        default, greedy, sampled = output_ids(engine.generate(["ha"] * 3, params))
    assert default == greedy != sampled


def test_template_arguments_yield_to_a_request(target):
    template = "{{ messages[0].content }} {{ a }} {{ b }}"
    defaults = '{"a": "one", "b": false}'
    with make_engine(
        target, chat_template=template, default_chat_template_kwargs=defaults
    ) as engine:
        chat, processor = [{"role": "user", "content": "ha"}], client_of(engine).input_processor
        answer, expected = engine.chat(chat, GREEDY), engine.generate("ha one False", GREEDY)
        assert answer["output_ids"] == expected["output_ids"]
        prompt = processor.encode_chat(chat, template_kwargs={"b": 2})
        assert processor.tokenizer.decode(prompt) == "ha one 2"


def test_another_tokenizer_encodes_decodes_and_holds_grammars(target, tmp_path):
    tiny.save_tokenizer(tmp_path)
    fields = json.loads((tmp_path / "tokenizer.json").read_text())
    ids = fields["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(fields))
    with make_engine(target, tokenizer=tmp_path) as engine:
        by_ids = engine.generate(None, GREEDY, [ids["a"]] * 3)
        assert engine.generate("aaa", GREEDY)["output_ids"] == by_ids["output_ids"]
        answer = engine.generate("ha", {"regex": "a{3}"})
    assert (answer["text"], answer["output_ids"]) == ("aaa", [ids["a"]] * 3 + [tiny.EOS])


def test_a_model_without_a_tokenizer_gets_the_others_end_token(target, tmp_path):
    bare = tiny.save_target(tmp_path, tokenizer=False)
    with make_engine(bare, tokenizer=target) as engine:
        assert config_of(engine).eos_token_ids == {tiny.EOS}
    with pytest.raises(ConfigError, match="has no tokenizer"):
        make_engine(target, tokenizer=bare)


@pytest.mark.slow
def test_a_vllm_line_reaches_every_process_of_a_server(target, tmp_path):
    model = tiny.save_target(tmp_path / "moe", "Qwen3Moe", tokenizer=False)
    line = (
        f"{model} -dp 2 -ep --tokenizer {target} --served-model-name a b --max-model-len 1k "
        "--hf-overrides.max_position_embeddings 1024 --max_num_seqs 2 --max-total-tokens 2K "
        "-sc.method ngram -sc.num_speculative_tokens 3 --async-scheduling --device cpu"
    )
    with Server(tmp_path, *line.split()) as server:
        info = server.wait_until_ready().info()
        messages = [{"role": "user", "content": "ha"}]
        reply = server.client.chat.completions.create(
            model="b", messages=messages, extra_body={"regex": "a{3}"}
        )
    assert (reply.model, reply.choices[0].message.content) == ("a", "aaa")
    assert [rank["attention_group"] for rank in info["ranks"]] == [0, 1]
    assert (info["context_length"], info["ep_size"], info["tree_shape"]) == (1000, 2, [3, 1, 4])
