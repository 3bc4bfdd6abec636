"""The size of online training's feature store, and of the texts that a store of that size takes."""

_MIN_TEXTS, _USEFUL_TEXTS = 16, 64  # of the longest kind, in the smallest and the largest store
_MAX_TOKENS = 2**18
_SHORTEST_LIMIT = 64  # tokens of a text
_PARTIAL_PAGES = 3  # a text is two runs of tokens, which start and end anywhere in a page


def store_page_range(max_length: int, page_size: int) -> tuple[int, int]:
    """The fewest pages that training works with, and the most that it has a use for."""
    least = _MIN_TEXTS * (-(-_SHORTEST_LIMIT // page_size) + _PARTIAL_PAGES)
    useful = _USEFUL_TEXTS * (max_length // page_size + _PARTIAL_PAGES)
    return least, max(min(useful, _MAX_TOKENS // page_size), least)


def longest_text(num_pages: int, page_size: int) -> int:
    """In tokens. Several must fit at once, to be mixed in a batch and to be held out."""
    return (num_pages // _MIN_TEXTS - _PARTIAL_PAGES) * page_size
