"""Small engines in float32: on the GPU where there is one, with kernels and graphs."""

from outrider.cluster import Engine

GREEDY = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}
SEEDED = GREEDY | {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "sampling_seed": 7}


def make_engine(target, head=None, shape=(4, 3, 10), **settings):
    """With a head and no shape, it tunes itself."""
    settings = {
        "dtype": "float32",
        "max_running_requests": 8,
        "max_total_tokens": 4096,
        "chunked_prefill_size": 60,
        "speculative_ngram_merge": "off",  # which would hide a broken drafter
    } | settings
    if head or "speculative_algorithm" in settings:
        flags = ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens")
        settings = dict(zip(flags, shape or [None] * 3, strict=True)) | settings
        settings["speculative_draft_model_path"] = head and str(head)
    return Engine(model_path=str(target), **settings)


def client_of(engine):
    """The one place where tests reach past `Engine`'s public members."""
    return engine._client


def config_of(engine):
    return client_of(engine).config


def coordinator_of(engine):
    return client_of(engine).core.coordinator


def worker_of(engine):
    return client_of(engine).executor.worker


def step_of(engine):
    return worker_of(engine).runner


def recorded_texts(engine):
    """What online training holds, held out or not, in the order in which the requests started."""
    recorder = client_of(engine).core.training.planner.recorder
    pooled = sorted((*recorder.trained_on, *recorder.held_out), key=lambda each: each.number)
    return [each.text for each in pooled]


def output_ids(results):
    return [result["output_ids"] for result in results]


def verify_steps(results):
    return [result["meta_info"]["spec_verify_ct"] for result in results]


def tokens_a_step(results):
    return sum(map(len, output_ids(results))) / sum(verify_steps(results))


def record_calls(monkeypatch, owner, method):
    """The list that each result of `owner.method` is appended to. Needs graphs off."""
    results, original = [], getattr(owner, method)

    def recording(*arguments):
        results.append(original(*arguments))
        return results[-1]

    monkeypatch.setattr(owner, method, recording)
    return results
