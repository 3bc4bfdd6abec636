"""The feature store: the target's hidden states of the requests that online training records.

It is paged like the KV cache, and the engine core hands out its pages. The final hidden state
stands for the target's distribution, which would be tens of times as large.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.configs.engine import EngineConfig
from outrider.kernels.attention.metadata import PageTable
from outrider.workers.batch.request_table import RequestTable, host_tensor
from outrider.workers.batch.step_output import StepOutput
from outrider.workers.messages import SCRATCH_PAGE, NewRequest, RecordedText


class FeatureStore:
    def __init__(self, config: EngineConfig) -> None:
        """It has only its scratch page at first, since its size depends on the trainer's."""
        self._config = config
        self.allocate(0)

    def allocate(self, num_pages: int) -> None:
        config = self._config
        assert config.draft
        page_size, width = config.settings.page_size, config.model.hidden_size
        self.num_pages, num_slots = num_pages, (num_pages + 1) * page_size
        dtype, num_aux_layers = getattr(torch, config.dtype), len(config.draft.config.aux_layers)
        # [num_slots, hidden_size] and [num_slots, num_aux_layers * hidden_size]
        self.hidden = torch.empty(num_slots, width, dtype=dtype, device=config.device)
        self.features = self.hidden.new_empty(num_slots, num_aux_layers * width)
        for states in (self.hidden, self.features):
            states[:page_size] = 1  # the scratch page, which the trial step at start-up reads

    @property
    def num_bytes(self) -> int:
        return self.hidden.nbytes + self.features.nbytes

    def read(self, texts: Sequence[RecordedText]) -> tuple[Tensor, Tensor]:
        """The final and the aux hidden states of the texts, laid end to end."""
        # A text's last token has none and is only ever padding, but a NaN there would spread.
        slots = [slot for text in texts for slot in (*text.slots, text.slots[-1])]
        device = self.hidden.device
        indices = host_tensor(slots, torch.int64, device).to(device, non_blocking=True)
        return self.hidden.index_select(0, indices), self.features.index_select(0, indices)


class FeatureWriter:
    """A step's part: it stores the states of the entries that have a page, inside the CUDA graph.

    All others go to the scratch page. A path's padding is overwritten by later steps, like its KV.
    """

    def __init__(self, store: FeatureStore, requests: RequestTable) -> None:
        self._store, self._requests, kv_table = store, requests, requests.page_table
        self._table = PageTable(torch.full_like(kv_table.pages, SCRATCH_PAGE), kv_table.page_size)
        self._recorded_rows: set[int] = set()

    def add_requests(self, requests: Sequence[NewRequest]) -> None:
        """A row loses its last request's pages, which may by now belong to another text."""
        pages, upload = self._table.pages, self._requests.upload
        if rows := self._recorded_rows.intersection(request.row for request in requests):
            pages.index_fill_(0, upload([*rows], torch.int64), SCRATCH_PAGE)
            self._recorded_rows -= rows
        new: dict[int, int] = {}  # by index in the flattened table
        for request in requests:
            if request.feature_pages:
                self._recorded_rows.add(request.row)
                first = request.row * pages.shape[1]
                new |= {first + column: page for column, page in request.feature_pages.items()}
        if new:
            indices, values = upload([*new], torch.int64), upload([*new.values()], torch.int32)
            pages.view(-1).index_copy_(0, indices, values)

    def write(
        self,
        output: StepOutput,
        hidden: Tensor,  # [num_entries, hidden_size]
        features: Tensor,  # [num_entries, num_aux_layers * hidden_size]
    ) -> None:
        inputs, longest = output.inputs, output.inputs.size.shape.max_accept_length
        slots = inputs.forward_batch(self._table, output.old_lengths, longest).slots
        self._store.hidden.index_copy_(0, slots, hidden)
        self._store.features.index_copy_(0, slots, features)
