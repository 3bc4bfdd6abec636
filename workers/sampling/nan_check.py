"""--enable-nan-detection: finds the requests for which a step computed NaN or infinity."""

import torch
import torch.nn.functional as F

from outrider.workers.batch.input_batch import InputBatch, concat
from outrider.workers.batch.node_budget import VerifiedNodes
from outrider.workers.batch.step_output import Logits
from outrider.workers.distributed.groups import Group


class NanCheck:
    def __init__(self, num_rows: int, group: Group, device: torch.device) -> None:
        self._group = group
        self.counts = torch.zeros(num_rows + 1, dtype=torch.int32, device=device)  # by row

    def count(self, inputs: InputBatch, logits: Logits, nodes: VerifiedNodes | None) -> None:
        """Sets `counts` for the step's rows. A row's count stands until its next step."""
        size, starts = inputs.size, inputs.chunk_starts
        num_nodes = size.num_trees * size.shape.size
        # Minus infinity is allowed: it is how a token is ruled out.
        is_bad = ~(logits.values.amax(1) < torch.inf)
        by_tree = is_bad[nodes.indices] if nodes else is_bad[:num_nodes].view(-1, size.shape.size)
        # Every token of a chunk counts, or a sliding window could hide one whose KV is then cached.
        so_far = F.pad((~logits.hidden[num_nodes:].isfinite().all(1)).cumsum(0), (1, 0))
        in_chunks = so_far.index_select(0, starts).diff() + is_bad[num_nodes:]
        counts = self._group.all_reduce(concat(by_tree.sum(1), in_chunks).int())
        self.counts.index_copy_(0, inputs.rows.long(), counts)
