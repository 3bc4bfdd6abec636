"""The example of docs/plugins.md, as it is written there."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from outrider.configs import drafter_registry
from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from outrider.kernels.speculative.tree import select
from outrider.workers.drafters import (
    FINAL_HIDDEN,
    Candidates,
    Drafter,
    list_speculative_algorithms,
    register_speculative_algorithm,
)
from outrider.workers.profiling.step_costs import _cache_path
from outrider.workers.runner import draft_runner
from tests.support import tiny
from tests.support.draft_heads import DIALECTS
from tests.support.engines import GREEDY, make_engine, output_ids, tokens_a_step
from tests.support.servers import Server, wait_until

PAGE = (Path(__file__).parents[3] / "docs" / "plugins.md").read_text()


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(drafter_registry, "_registered", {})


@pytest.fixture
def package(tmp_path):
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(code)
    return tmp_path


@pytest.fixture(scope="module")
def stuttering(target, tmp_path_factory):
    """With its embedding as its head, a model says its last token again."""
    folder = tmp_path_factory.mktemp("stuttering")
    return tiny.edited_copy(target, folder, {"lm_head.weight": None}, tie_word_embeddings=True)


def test_the_example_runs(package, stuttering):
    command = [sys.executable, package / "main.py", stuttering]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert printed.stdout == "a" * 128 + "\n"


def declare_entry_point(package):
    ((group, entry),) = re.findall(r'entry-points."(.*)"\]\n(.*)', PAGE)
    (info := package / "stutter-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: stutter\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))


def test_an_entry_point_is_found(package, stuttering, monkeypatch):
    declare_entry_point(package)
    monkeypatch.syspath_prepend(package)
    engine = make_engine(stuttering, shape=(3, 1, 4), speculative_algorithm="Stutter")
    result = engine.generate("ha", GREEDY)
    assert (result["text"], result["meta_info"]["spec_verify_ct"]) == ("a" * 40, 10)


@pytest.mark.slow
def test_an_entry_point_reaches_the_rank_actors(package, stuttering, monkeypatch):
    declare_entry_point(package)
    monkeypatch.setenv("PYTHONPATH", str(package), prepend=os.pathsep)
    flags = "--speculative-algorithm Stutter --speculative-num-steps 3 --max-total-tokens 512"
    with Server(package, "--model-path", stuttering, *flags.split()) as server:
        server.wait_until_ready()
        _, result = server.call("/generate", {"text": "ha", "sampling_params": GREEDY})
        assert (result["text"], result["meta_info"]["spec_verify_ct"]) == ("a" * 40, 10)

        hot = GREEDY | {"temperature": 1000, "max_new_tokens": 100}
        server.call("/generate", {"text": "ha", "sampling_params": hot})
        wait_until(lambda: "Speculation gives only" in server.log.read_text())


class Guesser(Drafter):
    """Reads the target's head off its last hidden state, and so proposes the root again."""

    taps = (FINAL_HIDDEN,)

    def __init__(self, setup):
        head = torch.load(setup.folder / "head.pt")
        self.head = head.to(setup.device, setup.dtype)

    def propose(self, progress, roots, shape, kv):
        return Candidates.chain(
            (progress.features[roots.last_entries] @ self.head.T).argmax(1, True)
        )


def test_a_plugin_gets_its_folder_and_its_taps(stuttering, tmp_path):
    tensors = tiny.load_file(stuttering / "model.safetensors")
    torch.save(tensors["model.embed_tokens.weight"], tmp_path / "head.pt")
    register_speculative_algorithm("Guess", Guesser)
    engines = (
        make_engine(stuttering),
        make_engine(stuttering, tmp_path, speculative_algorithm="gUESS"),
    )
    plain, results = (
        e.generate(input_ids=tiny.prompts(5, 9), sampling_params=GREEDY) for e in engines
    )
    assert output_ids(results) == output_ids(plain)
    assert tokens_a_step(results) == 2


class Repeater(Drafter):
    def propose(self, progress, roots, shape, kv):
        return self.change(Candidates.chain(roots.tokens[:, None].expand(-1, 3)))


def repeater(target, change):
    drafter = type("Mine", (Repeater,), {"change": staticmethod(change)})
    register_speculative_algorithm("mine", drafter)
    return make_engine(target, speculative_algorithm="mine")


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda _: None, "NoneType, not Candidates"),
        (lambda c: c._replace(parents=[-1, 0, 1]), "parents as list, not as a tensor"),
        (lambda c: c._replace(tokens=c.tokens.long()), "tokens in torch.int64, not torch.int32"),
        (lambda c: c._replace(scores=c.scores.to("meta")), "scores on meta"),
        (lambda c: c._replace(tokens=c.tokens[0]), "tokens of shape [3]"),
        (lambda c: Candidates(*(x.repeat(2, 1) for x in c)), "tokens of shape"),
        (lambda c: Candidates(*(x[:, :0] for x in c)), "tokens of shape"),
        (lambda c: c._replace(scores=c.scores[:, :2]), "2 scores for 3 tokens"),
    ],
)
def test_a_malformed_proposal_is_named_at_the_start(target, change, fault):
    with pytest.raises(ConfigError, match=re.escape(f"Mine.propose returned {fault}")):
        repeater(target, change)


def test_a_proposal_may_be_a_view(stuttering, monkeypatch):
    def as_view(chain):
        return chain._replace(tokens=chain.tokens[:, :1].expand(-1, 3))

    def as_a_gpu_reads(roots, candidates, size):
        assert all(column.is_contiguous() for column in candidates)
        return select(roots, candidates, size)

    monkeypatch.setattr(draft_runner, "select", as_a_gpu_reads)
    engine = repeater(stuttering, as_view)
    assert tokens_a_step(engine.generate(["ha", "ho"], GREEDY)) == 4


@pytest.mark.parametrize("taps", [FINAL_HIDDEN, ("a",)])
def test_taps_must_be_a_tuple_of_ints(target, taps):
    register_speculative_algorithm("bare", type("Bare", (Guesser,), {"taps": taps}))
    with pytest.raises(ConfigError, match=r"Bare\.taps must be a tuple"):
        make_engine(target, speculative_algorithm="bare")


def test_each_checkpoint_of_a_plugin_has_its_own_step_costs(target, head):
    register_speculative_algorithm("guess", Guesser)
    flags = {"model_path": str(target), "speculative_algorithm": "guess"}
    settings = [Settings(**flags, speculative_draft_model_path=str(f)) for f in (target, head)]
    assert len({_cache_path(resolve(each, Hardware(0, False))) for each in settings}) == 2


def test_names(target):
    assert list_speculative_algorithms() == [
        "DFLASH",
        "DSPARK",
        "EAGLE",
        "EAGLE3",
        "MTP",
        "NEXTN",
        "NGRAM",
        "STANDALONE",
    ]
    with pytest.raises(ConfigError, match="NEXTN exists already"):
        register_speculative_algorithm("mine", Guesser, aliases=["nextn"])
    with pytest.raises(ConfigError, match="not a subclass of Drafter"):
        register_speculative_algorithm("mine", dict)
    with pytest.raises(ConfigError, match="not a subclass of Drafter"):
        register_speculative_algorithm("mine", type("Alike", (), {"taps": (), "propose": print}))
    with pytest.raises(ConfigError, match="Idle does not define propose"):
        register_speculative_algorithm("mine", type("Idle", (Drafter,), {}))
    register_speculative_algorithm("ngram", Guesser, aliases=["mine"], override=True)
    assert (
        drafter_registry.find_algorithm("Mine").plugin
        is drafter_registry.find_algorithm("NGRAM").plugin
        is Guesser
    )
    known = "these are: NONE, DFLASH, DSPARK, EAGLE, EAGLE3, MINE, MTP, NEXTN"
    with pytest.raises(ConfigError, match=known):
        make_engine(target, speculative_algorithm="other")


@pytest.mark.parametrize("name", [None, "eagle", "nextn"])
def test_an_override_holds_however_the_algorithm_is_chosen(target, tmp_path, name):
    register_speculative_algorithm("eagle", Guesser, override=True)
    settings = Settings(
        model_path=str(target),
        speculative_algorithm=name,
        speculative_draft_model_path=str(DIALECTS["eagle"].save(tmp_path)),
    )
    assert resolve(settings, Hardware(0, False)).draft.plugin is Guesser


def test_an_override_takes_the_aliases_too():
    register_speculative_algorithm("nextn", Guesser, override=True)
    assert drafter_registry.find_algorithm("mtp").plugin is Guesser
