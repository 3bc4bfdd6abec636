"""The first stage of a run: the corpus grows in rounds, each of which is kept."""

import logging
import math
import random
from functools import partial
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from ...configs.engine import EngineConfig
from ...configs.errors import ConfigError, OutriderError, RequestError
from ...configs.training import TrainingSettings
from ..requests import Request
from ..tokenizer import Tokenizer
from .authors import Author, Model, from_records, split_at_answer
from .corpus import Corpus
from .datafile import read_records
from .folder import RunFolder
from .rank import Team

logger = logging.getLogger(__name__)

# Rounds start small and double, so that a short budget is not overrun by the first.
_ROUND_SIZES = {"cuda": (512, 16_384), "cpu": (8, 256)}
_SHARE_OF_TIME = 0.3


def count_records(path: Path, tokenizer: Tokenizer) -> int:
    """Reads the whole file, so that a bad line is named before anything is spent."""
    count, forms = 0, set()
    for count, (line, messages) in enumerate(read_records(path), 1):  # noqa: B007
        # Templates refuse by the order of roles, so one record of each order will do.
        if (form := hash(tuple(message["role"] for message in messages))) not in forms:
            forms.add(form)
            try:
                split_at_answer(tokenizer, messages)
            except RequestError as error:
                raise ConfigError(f"{path}, line {line}: {error}") from None
    if count < 2:
        raise ConfigError(f"{path} must hold two or more conversations or prompts")
    return count


def write_corpus(
    team: Team,
    config: EngineConfig,
    settings: TrainingSettings,
    tokenizer: Tokenizer,
    folder: RunFolder,
    num_records: float,
) -> Corpus:
    corpus = Corpus(folder.checkpoint)
    if folder.progress.training_began is not None:
        return corpus
    folder.save()
    model = Model(
        partial(_generate, team),
        tokenizer,
        config.model.vocab_size,
        config.eos_token_ids | tokenizer.eos_token_ids,
        min(team.call("max_length")),
        settings.max_answer_tokens,
    )
    author, (smallest, largest) = Author(model), _ROUND_SIZES[config.device]
    records = (
        islice(read_records(Path(settings.data)), corpus.num_asked, None) if settings.data else None
    )
    total, pace = min(num_records, settings.max_conversations), 0.0  # seconds for one
    with tqdm(desc="Writing", total=total, initial=corpus.num_asked, unit="conversation") as bar:
        while corpus.num_asked < total and corpus.num_answer_tokens < settings.max_corpus_tokens:
            size = int(min(max(corpus.num_asked, smallest), largest, total - corpus.num_asked))
            if settings.minutes and len(corpus) > 1:
                spare = 60 * settings.minutes * _SHARE_OF_TIME - folder.seconds
                if spare <= pace * smallest:
                    break
                size = min(size, int(spare / pace)) if pace else min(size, smallest)
            start, rng = folder.seconds, random.Random(f"{settings.seed} {corpus.num_asked}")
            if records:
                corpus.add(
                    from_records(model, (r.messages for r in islice(records, size)), rng), size
                )
            else:
                corpus.add(author.write(size, rng), size)
            pace = (folder.seconds - start) / size
            folder.save()
            bar.update(size)
            if math.isinf(total) and len(corpus) < 2 and corpus.num_asked >= largest:
                break

    if len(corpus) < 2:
        raise OutriderError(
            "fewer than two conversations have an answer of two or more tokens within --max-length"
        )
    if records and (num_lost := corpus.num_asked - len(corpus)):
        logger.warning("Left out %d records that have no answer within --max-length", num_lost)
    return corpus


def _generate(team: Team, requests: list[Request]) -> list[list[int]]:
    tokens = {id_: own for share in team.call("generate", requests) for id_, own in share.items()}
    return [tokens[request.id] for request in requests]
