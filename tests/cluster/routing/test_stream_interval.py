from outrider.cluster.routing.stream_interval import StreamInterval


def after_openings(count, seconds_apart, is_behind_proxy=True):
    interval = StreamInterval(is_behind_proxy)
    for number in range(count):
        interval.on_open(-seconds_apart * (count - 1 - number))
    return interval


def test_streams_share_the_chunks_and_none_waits_over_a_tenth_of_a_second():
    assert [StreamInterval(True).seconds(count, 0) for count in (3, 75, 5000)] == [0.002, 0.05, 0.1]
    assert [StreamInterval(False).seconds(count, 0) for count in (12, 5000)] == [0.002, 0.1]


def test_streams_give_way_only_while_a_burst_opens():
    assert after_openings(20, 0.005).seconds(15, 0) == 0.1
    assert after_openings(20, 0.005).seconds(15, 0.1) == 0.01
    assert after_openings(20, 0.03).seconds(15, 0) == 0.01
    assert after_openings(3, 0.005).seconds(15, 0) == 0.01
    assert after_openings(20, 0.005, is_behind_proxy=False).seconds(12, 0) == 0.002
