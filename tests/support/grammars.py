"""Compiles grammars for a tokenizer of bytes, and writes whatever they allow."""

import transformers

from outrider.cluster.frontend.structured_output.grammar import GrammarBuilder
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.text.llguidance import compile_grammar, load_ll_tokenizer
from outrider.configs.text.reasoning_formats import REASONING_FORMATS, THINK_TAGS
from tests.support import tiny
from tests.support.tool_calls import FORMATS

VOCAB_SIZE = 320
_FORMATS = (*FORMATS.values(), *REASONING_FORMATS.values())
TAGS = sorted({tag for fmt in _FORMATS for tag in fmt.tags} - set(THINK_TAGS.tags))


class Grammars:
    def __init__(self, folder, tags):
        tiny.save_tokenizer(folder)
        backend = transformers.AutoTokenizer.from_pretrained(folder)
        backend.add_tokens(list(THINK_TAGS.tags))
        backend.add_special_tokens({"eos_token": "</s>"})  # tiny's own is one of harmony's tags
        backend.add_tokens(tags, special_tokens=True)
        backend.save_pretrained(folder)
        self.tokenizer = Tokenizer(folder, False)
        self._ends = ends = self.tokenizer.eos_token_ids
        self.ll_tokenizer = load_ll_tokenizer(folder, VOCAB_SIZE, ends)
        self.builder = GrammarBuilder(folder, VOCAB_SIZE, ends, self.tokenizer)

    def grammar(self, tools=None, reasoning="off", fmt=THINK_TAGS, is_strict=False, **params):
        return self.builder.grammar(SamplingParams(**params), tools, reasoning, fmt, is_strict)

    def matcher(self, *args, **kwargs):
        return compile_grammar(self.ll_tokenizer, self.grammar(*args, **kwargs).text)

    def allows(self, matcher, text):
        tokens, matcher = self.tokenizer.encode(text), matcher.deep_copy()
        for token in tokens:  # by the masks, which may force more than the grammar asks for
            if not (matcher.compute_logit_bias()[token] and matcher.consume_token(token)):
                return False
        return matcher.is_accepting()

    def sample(self, matcher, rng, endings=()):
        """Random bytes would seldom spell a tag, so it often tries one of the `endings`."""
        matcher, output = matcher.deep_copy(), []
        endings = [self.tokenizer.encode(ending) for ending in endings]
        while True:
            assert not matcher.is_error(), (matcher.get_error(), self.tokenizer.decode(output))
            assert len(output) < 5000, self.tokenizer.decode(output)
            tokens = rng.choice(endings) if endings else []
            if not tokens or matcher.validate_tokens(tokens) < len(tokens):
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
                tokens = [rng.choice(allowed)]
            if tokens[0] in self._ends:
                return self.tokenizer.decode(output)
            matcher.consume_tokens(tokens)
            output += tokens
