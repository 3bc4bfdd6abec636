"""A predicted output saves steps, and never changes the output."""

import pytest

from outrider.cluster import Engine
from tests.support import tiny
from tests.support.engines import GREEDY, coordinator_of, make_engine, output_ids, verify_steps

# Hot, so that the tiny model writes a "file" that does not repeat itself.
PARAMS = GREEDY | {"temperature": 30, "sampling_seed": 3, "max_new_tokens": 80}
PROMPT = tiny.prompts(20)[0]
NGRAM = {"speculative_algorithm": "NGRAM", "shape": (7, 3, 8)}


def run(engine, prediction, **params):
    return engine.generate(None, PARAMS | params | {"prediction": prediction}, PROMPT)


def counts(result):
    return [
        result["meta_info"].get(f"{kind}_prediction_tokens") for kind in ("accepted", "rejected")
    ]


@pytest.fixture(scope="module")
def plain(target):
    return make_engine(target)


@pytest.fixture(scope="module")
def ngram(target):
    return make_engine(target, page_size=4, max_total_tokens=150, **NGRAM)


@pytest.fixture(scope="module")
def new_file(plain):
    return run(plain, None)["output_ids"]


@pytest.fixture(scope="module")
def old_file(new_file):
    """The output replaces 5 of its tokens by 3, and inserts 6 further on."""
    return [*new_file[:25], *[259] * 5, *new_file[28:50], *new_file[56:]]


@pytest.fixture(
    params=["ngram", "beside a head", pytest.param("dedicated", marks=pytest.mark.slow)]
)
def engine(request, target, ngram, tmp_path):
    if request.param == "ngram":
        yield ngram
        return
    placement = {"speculative_draft_placement": "dedicated", "device": "cpu"}
    settings = {"speculative_ngram_merge": "on"} | (
        placement if request.param == "dedicated" else {}
    )
    with make_engine(target, tiny.save_random_head(tmp_path, target), (1, 8, 9), **settings) as own:
        yield own


def test_a_small_edit_takes_half_the_steps_or_fewer(engine, old_file, new_file):
    # The last takes over the row, and must not find the prediction there.
    results = [run(engine, prediction) for prediction in (None, old_file, None)]
    assert output_ids(results) == [new_file] * 3
    without, predicted, afterwards = verify_steps(results)
    assert predicted <= without / 2
    assert afterwards == without
    assert list(map(counts, results)) == [[None, None], [71, 5], [None, None]]


def test_any_prediction_gives_the_same_output_through_preemptions(ngram, old_file, new_file):
    predictions = [old_file, new_file[::-1], None, "Not this \ud800", new_file[:1], new_file * 99]
    params = [PARAMS | {"prediction": prediction} for prediction in predictions]
    results = ngram.generate(input_ids=[PROMPT] * len(params), sampling_params=params)
    assert output_ids(results) == [new_file] * len(params)
    assert coordinator_of(ngram).counts().num_preemptions > 0
    assert max(verify_steps(results)[::5]) < min(verify_steps(results)[1:5]) / 2


def test_a_prediction_that_nothing_reads_is_not_counted(plain, ngram, new_file):
    for engine, speculative in [(plain, True), (ngram, False)]:
        result = run(engine, new_file, max_new_tokens=3, speculative=speculative)
        assert (result["output_ids"], counts(result)) == (new_file[:3], [None, None])


@pytest.mark.slow
def test_a_real_model_rewrites_a_file_in_half_the_steps():
    """The file is only in the prediction: one in the prompt is already searched."""
    chat = [{"role": "user", "content": "Write a Python class for a stack, with docstrings."}]
    params = {"temperature": 0, "max_new_tokens": 160}
    shape = {"speculative_num_steps": 5, "speculative_eagle_topk": 4}
    with Engine(dtype="float32", max_running_requests=1, max_total_tokens=1024, **shape) as engine:
        without = engine.chat(chat, params)
        lines = without["text"].splitlines(keepends=True)
        lines[len(lines) // 2] = "        raise NotImplementedError\n"
        predicted = engine.chat(chat, params | {"prediction": "".join(lines)})
    assert predicted["text"] == without["text"]
    assert verify_steps([predicted])[0] <= verify_steps([without])[0] / 2
