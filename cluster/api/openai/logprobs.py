"""Logprobs as OpenAI's routes show them."""

from collections.abc import Iterable, Iterator

from outrider.cluster.api.http.body import Json
from outrider.cluster.frontend.output_processor import TokenWithLogprobs
from outrider.cluster.frontend.tokenizer import Tokenizer


def token_text(data: bytes) -> str:
    """Parts of characters are escaped, so that they stay distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(tokenizer: Tokenizer, tokens: Iterable[TokenWithLogprobs]) -> Iterator[Json]:
    def item(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

    return (
        item(token, logprobs.logprob) | {"top_logprobs": [item(*pair) for pair in logprobs.top]}
        for token, logprobs in tokens
        if logprobs
    )
