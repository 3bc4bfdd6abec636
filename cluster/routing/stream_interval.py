"""The least time between two chunks of a stream. A chunk carries all the text since the last.

A process writes only so many chunks a second, and opens requests in the time that is left.
"""

from collections import deque

# For all of an API server's streams together.
_CHUNKS_PER_SECOND = 6000
_PROXY_CHUNKS_PER_SECOND = 1500
_MAX_INTERVAL = 0.1
_BURST = 8  # so many requests that open within `_MAX_INTERVAL` are a burst


class StreamInterval:
    def __init__(self, is_behind_proxy: bool) -> None:
        self._is_behind_proxy = is_behind_proxy
        self._open_times = deque[float](maxlen=_BURST)

    def on_open(self, now: float) -> None:
        self._open_times.append(now)

    def seconds(self, num_streams: int, now: float) -> float:
        if not self._is_behind_proxy:
            return min(num_streams / _CHUNKS_PER_SECOND, _MAX_INTERVAL)
        # In a burst, more requests are likely queued in the proxy while the batch has room.
        if len(self._open_times) == _BURST and now - self._open_times[0] < _MAX_INTERVAL:
            return _MAX_INTERVAL
        return min(num_streams / _PROXY_CHUNKS_PER_SECOND, _MAX_INTERVAL)
