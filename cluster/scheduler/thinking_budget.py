"""Follows a request's reasoning, to find where its thinking budget forces the end of it.

The scheduler keeps a step's tokens only up to that place, and queues the request again, as after a
preemption. Its prefill then ends with the forced token in place of a sampled one. So the place does
not depend on speculation, and a budget costs nothing until it is used up.
"""

from collections.abc import Sequence

from outrider.cluster.ipc.messages import ThinkingBudget


class ThinkingTracker:
    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget, self._num_left = budget, budget.num_tokens
        self._awaited = budget.start_tokens  # what is left of the opening tag
        self._is_answering = False

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, if the budget is used up."""
        is_thinking = not (self._awaited or self._is_answering)
        return self._budget.end_token if is_thinking and not self._num_left else None

    def advance(self, tokens: Sequence[int]) -> int:
        """Takes the output's next tokens, and returns how many of them the budget allows."""
        for index, token in enumerate(tokens):
            if self._is_answering:
                break
            if self._awaited and token == self._awaited[0]:
                self._awaited = self._awaited[1:]
            elif self._awaited:
                self._is_answering = token not in self._budget.blank_tokens
            elif token == self._budget.end_token:
                self._is_answering = True
            elif self._num_left:
                self._num_left -= 1
            else:
                return index
        return len(tokens)
