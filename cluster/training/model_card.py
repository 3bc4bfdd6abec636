"""The README of a trained draft head, as a Hugging Face model card."""

import os
import shlex

import yaml

from outrider.cluster.training.checkpoint.corpus import Corpus
from outrider.cluster.training.checkpoint.output_dir import OutputDir
from outrider.configs.checkpoint import hub
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import as_flag
from outrider.configs.speculative.trainable import head_config
from outrider.configs.training import TrainingSettings
from outrider.workers.training.loss import EvalResult

_TITLES = {"EAGLE3": "EAGLE-3 head", "DFLASH": "DFlash drafter", "DSPARK": "DSpark drafter"}
# Cards get published, and these flags describe the user's machines, not the head.
_LEFT_OUT = {
    *("download_dir", "save_every"),
    *("nnodes", "ray_address", "dist_init_addr", "node_rank", "dist_timeout"),
}


def model_card(
    settings: TrainingSettings,
    config: EngineConfig,
    corpus: Corpus,
    output: OutputDir,
    evaluation: EvalResult,
) -> str:
    model, progress = settings.model_path, output.progress
    algorithm = config.draft.algorithm if config.draft else settings.algorithm
    start = _public_name(settings.speculative_draft_model_path)
    layout, started = "SpecForge's format", ""
    if start:
        layout, before = f"the format of `{start}`", progress.tokens_a_step_before
        started = f"It started from `{start}`, whose chain gave {before:.2f} tokens a step. "
    header: dict[str, object] = {"tags": [algorithm.lower(), "speculative-decoding"]}
    if not _is_folder(model):
        header["base_model"] = model
    source = "The model generated all of them itself"
    if settings.data:
        source = f"They come from `{os.path.basename(settings.data)}`"
    ranks = f"{settings.num_ranks} {config.device.replace('cuda', 'gpu').upper()}"
    return f"""---
{yaml.safe_dump(header)}---

# {_TITLES[algorithm]} for {model}

A draft head for speculative decoding, in {layout}. It works only with the model above.

```sh
outrider serve --model-path {shlex.quote(model)} --speculative-draft-model-path THIS_FOLDER
```

## Training

The flags of the run's last start:

```sh
{_command(settings, config, corpus)}
```

{started}It was trained on {progress.num_tokens:,} answer tokens in {progress.step:,} steps. \
The run took {output.seconds / 60:.1f} minutes on {ranks} rank(s).
There were {len(corpus):,} conversations, with {corpus.num_answer_tokens:,} answer tokens. {source}.

## On held-out conversations

Held out: {len(corpus.held_out()):,} of those conversations, with {evaluation.num_tokens:,} tokens \
to predict.

- The head's top token is the model's this often, by draft step: {evaluation.by_step}.
- From that, a greedy chain of {len(evaluation.hits)} would give about \
{evaluation.tokens_a_step:.2f} tokens a step. A tree gives more.
"""


def _is_folder(model: str) -> bool:
    return os.path.isdir(os.path.expanduser(model))


def _public_name(drafter: str | None) -> str | None:
    """A Hugging Face name whole, and only a folder's last part."""
    if drafter and hub.is_local(drafter):
        return os.path.basename(os.path.abspath(drafter))
    return drafter


def _command(settings: TrainingSettings, config: EngineConfig, corpus: Corpus) -> str:
    """The command line with the flags that were given, each with its effective value."""
    size, count = settings.draft_vocab_size, settings.num_conversations
    flags = settings.model_dump(exclude_unset=True, exclude=_LEFT_OUT) | {
        "output": "THIS_FOLDER",
        "speculative_draft_model_path": _public_name(settings.speculative_draft_model_path),
        "data": settings.data and os.path.basename(settings.data),
        "revision": None if _is_folder(settings.model_path) else settings.revision,
        "num_conversations": count and corpus.counts.num_asked,
        "draft_vocab_size": size and head_config(config.model, size).draft_vocab_size,
    }
    if "max_length" in flags:
        flags["max_length"] = config.context_length
    words = ["outrider", "train-draft"]
    for name, value in flags.items():
        if value is not False and value is not None:
            words += [as_flag(name), *([] if value is True else [str(value)])]
    return shlex.join(words)
