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
        self._is_thinking = budget.start_token is None
        self._is_answering = False

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, if the budget is used up."""
        return self._budget.end_token if self._is_thinking and not self._num_left else None

    def advance(self, tokens: Sequence[int]) -> int:
        """Takes the output's next tokens, and returns how many of them the budget allows."""
        budget = self._budget
        for index, token in enumerate(tokens):
            if self._is_answering:
                break
            if not self._is_thinking:
                self._is_thinking = token == budget.start_token
                self._is_answering = not (self._is_thinking or token in budget.blank_tokens)
            elif token == budget.end_token:
                self._is_thinking, self._is_answering = False, True
            elif self._num_left:
                self._num_left -= 1
            else:
                return index
        return len(tokens)
