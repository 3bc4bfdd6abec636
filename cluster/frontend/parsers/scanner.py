"""Parsing primitives for a text that is still growing.

Each is a generator that yields when it needs more text. A parser built from them reads as if it had
the whole text, so its result cannot depend on how the text was chunked.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parser = Generator[None, None, T]
Sink = Callable[[str], object]

_NAME = re.compile(r'[^<>"\n]*')
_WORD_BREAK = re.compile(r"\s+|(?<=[>\]])(?=<)")  # tags that touch are words of their own
_SCALAR = re.compile(r"[\w.+-]*")


def discard(_: str) -> None:
    pass


def untrimmed(text: str) -> str:
    return text


def partial_match_start(text: str, marker: str) -> int:
    """The index of the longest suffix of `text` that is a prefix of `marker`, or `len(text)`."""
    start = text.find(marker[0], max(len(text) - len(marker), 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.sink_end = 0  # of the text that `until` has emitted
        self.is_complete = False

    def peek(self) -> Parser[str]:
        """The next character after any white space, which is skipped. Empty at the end."""
        while True:
            while self.text[self.position : self.position + 1].isspace():
                self.position += 1
            if self.position < len(self.text) or self.is_complete:
                return self.text[self.position : self.position + 1]
            yield

    def take(self, literal: str, may_be_cut: bool = False) -> Parser[bool]:
        """Moves past `literal` if that comes next, with any white space around its words.

        If it `may_be_cut`, a beginning of it that ends the text is skipped too, but gives False.
        """
        start = self.position
        for word in filter(None, _WORD_BREAK.split(literal)):
            yield from self.peek()
            while not self.text.startswith(word, self.position):
                has_begun = word.startswith(self.text[self.position :])
                if self.is_complete or not has_begun:
                    self.position = len(self.text) if has_begun and may_be_cut else start
                    return False
                yield
            self.position += len(word)
        return True

    def take_exactly(self, character: str) -> Parser[None]:
        """Moves past one `character`, if that comes next."""
        while self.position == len(self.text) and not self.is_complete:
            yield
        self.position += self.text.startswith(character, self.position)

    def until(
        self, marker: str | None, sink: Sink, trim: Callable[[str], str] = str.rstrip
    ) -> Parser[bool]:
        """Emits the text before `marker`, less what `trim` takes off its end. False if none."""
        while True:
            rest = self.text[self.position :]
            if marker and marker in rest:
                sink(before := trim(rest[: rest.index(marker)]))
                self.sink_end = self.position + len(before)
                self.position += rest.index(marker) + len(marker)
                return True
            if marker and not self.is_complete:
                rest = trim(rest[: partial_match_start(rest, marker)])
            sink(rest)
            self.position = self.sink_end = self.position + len(rest)
            if self.is_complete:
                return False
            yield

    def name(self, characters: re.Pattern[str] = _NAME) -> Parser[str]:
        """A tool's name or a key, without the white space around it. Empty if the text ends."""
        parts = list[str]()
        return "".join(parts).strip() if (yield from self.run_of(characters, parts.append)) else ""

    def json_value(self, sink: Sink) -> Parser[bool]:
        """Emits one value. False if the text ends in it."""
        if (yield from self.peek()) not in ("{", "[", '"'):
            return (yield from self.run_of(_SCALAR, sink))
        depth, in_string, is_escaped = 0, False, False
        while True:
            start = self.position
            while self.position < len(self.text):
                character = self.text[self.position]
                self.position += 1
                if in_string:
                    in_string = is_escaped or character != '"'
                    is_escaped = not is_escaped and character == "\\"
                else:
                    in_string = character == '"'
                    depth += (character in "{[") - (character in "}]")
                if not (depth or in_string):
                    sink(self.text[start : self.position])
                    return True
            sink(self.text[start:])
            if self.is_complete:
                return False
            yield

    def run_of(self, characters: re.Pattern[str], sink: Sink) -> Parser[bool]:
        """Emits what a pattern such as `[0-9]*` matches. False if the text ends in it."""
        while True:
            match = characters.match(self.text, self.position)
            assert match
            sink(match[0])
            self.position = match.end()
            if self.position < len(self.text) or self.is_complete:
                return self.position < len(self.text)
            yield
