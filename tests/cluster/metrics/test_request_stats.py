from types import SimpleNamespace

import pytest

from outrider.cluster.frontend.output_processor import RequestState
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.ipc.messages import EngineCoreRequest
from outrider.cluster.metrics import request_stats
from outrider.cluster.metrics.request_stats import RequestStats
from outrider.configs.sampling_params import SamplingParams
from outrider.workers.messages import SamplerParams
from tests.support.replicas import Cluster


@pytest.mark.parametrize("logs_requests", [False, True])
def test_log_lines_have_the_id_and_the_prompt_only_on_request(target, caplog, logs_requests):
    tokenizer = Tokenizer(target, False)
    request = EngineCoreRequest("internal", tokenizer.encode("a secret"), SamplerParams(0), 99)
    state = RequestState(request, SamplingParams(), tokenizer)
    state.id = "mine"
    (stats := RequestStats(logs_requests)).on_submit([state])
    with caplog.at_level("INFO"):
        stats.on_finish(state, 1.0, "it broke")
    assert caplog.messages[0] == "Request mine failed: it broke"
    full = "Request mine: error after 8 + 0 tokens and 1.00 s. Prompt: 'a secret'"
    assert caplog.messages[1:] == [full] * logs_requests


def test_queue_time_ends_with_the_start_that_led_to_the_first_token(monkeypatch):
    clock = SimpleNamespace(now=100, monotonic=lambda: clock.now)
    monkeypatch.setattr(request_stats, "time", clock)
    cluster = Cluster(1, 1, length=4)
    clock.now = 101
    cluster.start_requests()  # as when its grammar is sent to the ranks
    for clock.now in (107, 120, 130):  # each of these steps starts it again
        cluster.step()
    stats = cluster.stats
    assert (sum(stats.queue_time.counts), stats.queue_time.total) == (1, 7)
    assert (stats.prompt_lengths.total, stats.output_lengths.total) == (1, 3)
