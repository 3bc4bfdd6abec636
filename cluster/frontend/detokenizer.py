"""Incremental detokenization: turns tokens' bytes into text, and finds stop strings in it."""

import codecs
from collections.abc import Sequence

from outrider.cluster.frontend.parsers.reasoning import ReasoningSplitter, ReasoningState
from outrider.cluster.frontend.parsers.scanner import partial_match_start
from outrider.configs.text.reasoning_formats import THINK_TAGS, ReasoningFormat


class IncrementalDetokenizer:
    """Holds back only an unfinished character, and whatever could be the start of a stop string."""

    def __init__(
        self,
        stops: Sequence[str],
        keeps_stop: bool = False,
        reasoning: ReasoningState = "off",
        fmt: ReasoningFormat = THINK_TAGS,
    ) -> None:
        """Stop strings apply to the answer after any `reasoning`, unless one names its end."""
        self.stops, self._keeps_stop = stops, keeps_stop
        spares_reasoning = reasoning != "off" and not any(fmt.end in stop for stop in stops)
        self._splitter = ReasoningSplitter(reasoning, fmt) if spares_reasoning else None
        self._partial_character = b""
        self._held = ""
        self._partial_matches = [""] * len(stops)  # the end of `_held` that begins each stop
        self.matched_stop: str | None = None

    def feed(self, data: bytes, *, is_last: bool = False, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send. Must not be called after a stop string."""
        # codecs' incremental decoder is these three lines behind one more call, for every token.
        data = self._partial_character + data
        text, num_used = codecs.utf_8_decode(data, "replace", is_last)
        self._partial_character = data[num_used:]
        if not self.stops:
            return text
        reasoning, answer = self._splitter.feed(text, is_last) if self._splitter else ("", text)
        return reasoning + self._until_stop(answer, is_last, may_stop)

    def _until_stop(self, new: str, is_last: bool, may_stop: bool) -> str:
        text = self._held + new
        found = [(text.find(stop), stop) for stop in self.stops if stop in text]
        if found and may_stop:
            end, self.matched_stop = min(found)
            return text[: end + self._keeps_stop * len(self.matched_stop)]
        # Each search goes on from that stop's own match, or it would repeat for every token.
        for index, stop in enumerate(self.stops):
            tail = "" if is_last or found else self._partial_matches[index] + new
            self._partial_matches[index] = tail[partial_match_start(tail, stop) :]
        self._held = max(self._partial_matches, key=len)
        return text[: len(text) - len(self._held)]
