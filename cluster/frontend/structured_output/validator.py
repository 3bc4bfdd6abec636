"""Validates each new grammar by compiling it in a subprocess, before any rank does.

llguidance overflows its stack on a long chain of rules or references, and a short regex can keep it
busy for minutes. Neither can be caught or interrupted from within.
"""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

from llguidance import LLMatcher

from outrider.configs.text.llguidance import compile_grammar, load_ll_tokenizer

_CPU_SECONDS = 3  # of processor time, so that a busy machine refuses nothing more
_MEMORY_BYTES = 4 * 2**30
_STACK_BYTES = 2**20  # less than any thread of a rank has
TOO_SLOW = f"it takes over {_CPU_SECONDS} s to compile"
TOO_LARGE = "it is nested too deeply, or too large to compile"


class GrammarValidator:
    def __init__(self, folder: Path, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._arguments = list(map(str, (folder, vocab_size, *end_tokens)))
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def error_in(self, grammar: str) -> str:
        """Why a grammar does not compile, or "" if it does. `grammar` must be one line."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
            process = self._process
            assert process.stdin
            assert process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(grammar, file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                return json.loads(answer)
            self._end()
            return TOO_SLOW if process.returncode == -signal.SIGPROF else TOO_LARGE

    def _start(self) -> "subprocess.Popen[str]":
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, *self._arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONFAULTHANDLER": ""},
            start_new_session=True,  # Ctrl-C is for the parent to act on
        )
        self._end = weakref.finalize(self, process.communicate)  # it ends with its input
        return process


def _try_rollback(matcher: LLMatcher) -> LLMatcher:
    """Rolls a token back, as masking a draft tree does. Lark's `max_tokens` and `stop` cannot."""
    token = matcher.compute_logit_bias().translate(bytes([0] + [1] * 255)).find(1)
    if token >= 0 and matcher.consume_token(token):
        matcher.rollback(1)
    return matcher


def _serve(folder: str, vocab_size: str, *end_tokens: str) -> None:
    ll_tokenizer = load_ll_tokenizer(Path(folder), int(vocab_size), frozenset(map(int, end_tokens)))
    assert ll_tokenizer
    for grammar in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # whose signal ends the process
        error = _try_rollback(compile_grammar(ll_tokenizer, grammar)).get_error()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(error), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=sys.argv[1:]).start()
