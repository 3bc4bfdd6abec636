import tracemalloc

from outrider.cluster.training.checkpoint import corpus
from outrider.cluster.training.checkpoint.corpus import Corpus, CorpusCounts
from outrider.workers.messages import TrainingSample


def test_tokens_stay_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_SORT_WINDOW", 16)
    shard = [TrainingSample(list(range(200)) * 5, 10)] * 500  # 2 MB as int32
    written = Corpus(tmp_path)
    for _ in range(8):
        written.add(shard, CorpusCounts(num_asked=len(shard)))

    tracemalloc.start()
    opened = Corpus(tmp_path)
    assert opened.token_uses(200).tolist() == [4000 * 4] * 10 + [4000 * 5] * 190
    assert next(opened.batches(4096, seed=0, skip_tokens=0))[0] == shard[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6  # of 16 MB
