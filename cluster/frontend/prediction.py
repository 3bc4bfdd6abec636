"""Counts how much of a predicted output came true, for `usage`."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

_ANCHOR = 4  # tokens that must agree for the output to rejoin the prediction


def count_accepted(prediction: Sequence[int], output: Sequence[int]) -> int:
    """The number of the prediction's tokens that appear in the output. It is not a full diff.

    The output follows the prediction until they differ. It rejoins at the next place where a few
    tokens agree, or else at an earlier one, so the count takes linear time.
    """
    places = defaultdict(list)
    for start in range(len(prediction) - _ANCHOR + 1):
        places[tuple(prediction[start : start + _ANCHOR])].append(start)
    accepted, place, is_following = set(), 0, True
    for index, token in enumerate(output):
        is_following = is_following and place < len(prediction) and prediction[place] == token
        if not is_following and (starts := places.get(tuple(output[index : index + _ANCHOR]))):
            place, is_following = starts[min(bisect_left(starts, place), len(starts) - 1)], True
        if is_following:
            accepted.add(place)
            place += 1
    return len(accepted)
