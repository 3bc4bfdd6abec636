"""SGLang's flags that mean something that Outrider's flags say in another way."""

from collections.abc import Callable
from typing import Any

from outrider.configs.flag_values import read_count

# Each returns Outrider's flags for a value.
CONVERTERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    # DFlash's block size counts the root, and this one does not.
    "speculative_dspark_block_size": lambda size: {
        "speculative_num_draft_tokens": read_count(size) + 1
    },
}
