"""A scripted drafter, so that a test decides what is accepted."""

from dataclasses import replace

import torch

from outrider.workers.drafters import Candidates, Drafter
from outrider.workers.runner.step_graphs import StepGraphs
from tests.support.engines import make_engine, step_of, worker_of


class Script(Drafter):
    """Drafts `tokens` as the last of `topk` siblings at every depth."""

    def __init__(self, tokens):
        self.tokens = [*tokens, *[0] * 64]

    def propose(self, progress, roots, shape, kv):
        levels = [(d, offset) for d in range(shape.depth) for offset in reversed(range(shape.topk))]
        tokens = [
            [(self.tokens[position + 1 + depth] + offset) % 260 for depth, offset in levels]
            for position in roots.positions.tolist()
        ]
        parents = [[depth * shape.topk - 1 for depth, _ in levels]] * len(tokens)
        tokens, parents = (torch.tensor(x, device=kv.device).int() for x in (tokens, parents))
        return Candidates(tokens, parents, torch.zeros_like(tokens, dtype=torch.float32))


def scripted(target, head, tokens, **settings):
    engine = make_engine(target, head, (4, 3, 13), disable_cuda_graph=True, **settings)
    runner = step_of(engine)
    draft_runner = replace(runner.draft_runner, drafter=Script(tokens))
    worker = worker_of(engine)
    worker.runner = replace(runner, draft_runner=draft_runner)
    worker.graphs = StepGraphs(worker.runner, [])
    return engine
