"""Runs a split step with the features that need the host: penalties, grammars and logprobs.

They run outside the CUDA graphs, so a step in which no request asks for one pays nothing.
"""

import torch
from torch import Tensor

from outrider.configs.engine import EngineConfig
from outrider.configs.speculative.tree_shape import NO_SPECULATION
from outrider.configs.text.llguidance import load_ll_tokenizer
from outrider.workers.batch.async_output import LaunchedStep, Readback
from outrider.workers.batch.request_table import RequestTable
from outrider.workers.batch.step_output import Logits
from outrider.workers.layers.embedding import ParallelLMHead
from outrider.workers.messages import LogitsParams, NewRequest, SamplerParams, StepPlan, StepSize
from outrider.workers.runner.split_step import SplitStep
from outrider.workers.sampling.grammar_masks import GrammarMasks
from outrider.workers.sampling.logprobs import LogprobsComputer
from outrider.workers.sampling.penalties import LogitsProcessor


class HostSampler:
    def __init__(
        self, config: EngineConfig, lm_head: ParallelLMHead, requests: RequestTable
    ) -> None:
        vocab_size = config.model.vocab_size
        ll_tokenizer = load_ll_tokenizer(config.tokenizer_folder, vocab_size, config.eos_token_ids)
        self._penalties = LogitsProcessor(requests, vocab_size, lm_head.shard.start)
        is_processed = config.settings.logprobs_mode == "processed_logprobs"
        self._logprobs = LogprobsComputer(requests, lm_head, is_processed)
        self._grammars = GrammarMasks(requests, ll_tokenizer) if ll_tokenizer else None
        self.num_bytes = self._penalties.num_bytes + self._logprobs.num_bytes
        if requests.device.type == "cuda":
            self._compile_kernels(requests.scratch_row, lm_head)

    def prepare(self, plan: StepPlan) -> tuple[str, ...]:
        """Takes in any plan's new requests. Returns the requests whose grammars are ready."""
        compiled = self._grammars.update_grammars(plan) if self._grammars else ()
        for request in plan.new_requests:
            self._penalties.add_request(request)
            self._logprobs.add_request(request)
            if self._grammars:
                self._grammars.add_request(request)
        return compiled

    def run(self, plan: StepPlan, size: StepSize, step: SplitStep) -> tuple[Tensor, LaunchedStep]:
        """Returns the packed `StepOutput` on the device, and the handle for the host to read it."""
        grammars = self._grammars
        trees = grammars.prepare_trees(plan) if grammars else dict
        logits = step.verify()
        masks = grammars.masks(plan, trees()) if grammars else None
        bits, root_masks = (masks.bits, masks.root_masks) if masks else (None, {})
        self._penalties.apply(logits, plan, size, bits, root_masks)
        finished = step.finish()

        self._penalties.count_output(finished.output, plan)
        logprobs = self._logprobs.compute(plan, logits, finished, self._penalties.active_rows)
        output = Readback.start(finished.packed)
        launched = LaunchedStep(plan, size, output, logprobs.read if logprobs else None)
        if grammars and masks:
            launched.failures = masks.failures
            grammars.advance_later(launched, masks)
        return finished.packed, launched

    def _compile_kernels(self, row: int, lm_head: ParallelLMHead) -> None:
        self._penalties.add_request(NewRequest(row, SamplerParams(0), LogitsParams()))
        values = torch.zeros(1, lm_head.weight.shape[0], dtype=lm_head.dtype, device=lm_head.device)
        logits = Logits(values, values.new_zeros(1, dtype=torch.int32), values)
        plan = StepPlan(0, NO_SPECULATION, [], {}, [row], [])
        self._penalties.apply(logits, plan, plan.size, None, {})
        self._logprobs.compile_kernels(values)
