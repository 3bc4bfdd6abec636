"""The routes of RL frameworks, on servers whose weights change and whose ranks die."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import tiny
from tests.support.engines import make_engine
from tests.support.servers import Server, wait_until
from tests.support.trainer import GROUP, Trainer, in_buckets, perturbed, tensors_of

pytestmark = pytest.mark.slow

PROMPT = tiny.prompts(40)[0]
PARAMS = {"temperature": 1, "sampling_seed": 3, "max_new_tokens": 16, "ignore_eos": True}
LONG = PARAMS | {"max_new_tokens": 460}
FLAGS = """--device cpu --dtype float32 --max-total-tokens 4096 --enable-weight-updates
--enable-memory-saver --admin-api-key admin --watchdog-timeout 20"""
ADMIN = {"Authorization": "Bearer admin"}
INCOMPLETE = "the weights are incomplete"


class Rollouts(Server):
    def ask(self, route, **fields):
        status, reply = self.call(f"/{route}", fields, ADMIN)
        if status != 200:
            raise ValueError(reply["error"]["message"])
        return reply

    def generate(self, params=PARAMS, prompt=PROMPT):
        return self.ask("generate", input_ids=prompt, sampling_params=params, return_logprob=True)

    def trainer(self):
        return Trainer(self.ask, self.call("/get_world_size")[1]["world_size"])

    def start_long_request(self, threads):
        before = self.info()["num_output_tokens"]
        future = threads.submit(self.generate, LONG)
        wait_until(lambda: self.info()["num_output_tokens"] > before, pause=0)
        return future

    def kill_a_rank(self):
        rank = self.info()["ranks"][-1]
        (process,) = {psutil.Process(rank["pid"])} & set(self.processes())
        process.kill()
        return rank["replica"]

    def wait_for_replacement(self, of, world_size):
        def is_replaced():
            names = [replica["name"] for replica in self.info().get("replicas", [{"name": of}])]
            return of not in names and self.call("/get_world_size")[1]["world_size"] == world_size

        wait_until(is_replaced, 180, 0.5)


def rows(result):
    return [row[:2] for row in result["meta_info"]["output_token_logprobs"]]


def fresh(folder, params=PARAMS, prompt=PROMPT):
    engine = make_engine(folder, device="cpu")
    result = engine.generate(input_ids=prompt, sampling_params=params, return_logprob=True)
    return [[pytest.approx(logprob, abs=1e-4), token] for logprob, token in rows(result)]


@pytest.fixture(scope="module")
def new(target, tmp_path_factory):
    return perturbed(target, tmp_path_factory.mktemp("new") / "model")


@pytest.fixture(scope="module")
def _started(tmp_path_factory, target, head):
    models = ["--model-path", target, "--speculative-draft-model-path", head]
    shape = ["--speculative-num-steps", 1, "--speculative-eagle-topk", 1]
    with Rollouts(tmp_path_factory.mktemp("server"), *FLAGS.split(), *models, *shape) as server:
        yield server.wait_until_ready()


@pytest.fixture
def live(_started, target):
    _started.ask("update_weights_from_disk", model_path=str(target), weight_version=0)
    _started.ask("continue_generation")
    return _started


def test_slimes_sequence_of_calls(live, target, new):
    assert live.call("/health_generate")[0] == 200
    assert live.call("/get_server_info")[1]["tp_size"] == 1
    trainer = live.trainer()
    for version, folder in (("1", new), ("2", target)):
        with ThreadPoolExecutor() as threads:
            unfinished = live.start_long_request(threads)
            live.ask("pause_generation")
            assert unfinished.result()["meta_info"]["finish_reason"]["type"] == "abort"
        assert live.call("/flush_cache", None, ADMIN)[0] == 200
        for bucket in in_buckets(tensors_of(folder)):
            assert trainer.send(bucket, flush_cache=False, weight_version=version)["success"]
        assert live.call("/health_generate")[0] == 200
        live.ask("continue_generation")
        assert live.call("/get_weight_version")[1] == {"weight_version": version}
        result = live.generate()
        assert rows(result) == fresh(folder)
        meta = result["meta_info"]
        assert (meta["weight_version"], meta["cached_tokens"]) == (version, 0)
        assert meta["spec_draft_token_num"] == meta["spec_verify_ct"]  # a chain of one
        assert meta["spec_accept_token_num"] == 16 - 1 - meta["spec_verify_ct"] > 0
    live.ask("destroy_weights_update_group", group_name=GROUP)
    trainer.close()


@pytest.mark.parametrize("route", ["pause_generation", "pause?mode=keep"])
def test_a_retracted_request_goes_on_with_no_kv_of_the_old_weights(live, new, route):
    with ThreadPoolExecutor() as threads:
        before = live.info()["num_output_tokens"]
        running = live.start_long_request(threads)
        live.ask(route, **{} if "?" in route else {"mode": "retract"})
        num_old = live.info()["num_output_tokens"] - before
        waiting = threads.submit(live.generate)
        wait_until(lambda: live.info()["requests"] == {"running": 0, "waiting": 2})
        live.ask("update_weights_from_disk", model_path=str(new), weight_version="new")
        assert live.call("/is_paused")[1] == {"is_paused": True}
        assert live.info()["num_output_tokens"] == before + num_old
        live.ask("resume")
    result, rest = running.result(), LONG | {"max_new_tokens": 460 - num_old}
    assert rows(result)[num_old:] == fresh(new, rest, PROMPT + result["output_ids"][:num_old])
    assert result["meta_info"]["weight_version"] == "new"
    assert rows(waiting.result()) == fresh(new)


@pytest.mark.parametrize("is_vllm", [False, True])
def test_requests_outlast_a_sleep_with_an_update_in_it(live, new, is_vllm):
    def wake(*tags):
        if is_vllm:
            live.ask(f"wake_up?tags={tags[0]}")
        else:
            live.ask("resume_memory_occupation", tags=tags)

    with ThreadPoolExecutor() as threads:
        before = live.info()["num_output_tokens"]
        running = live.start_long_request(threads)
        live.ask("sleep?level=2&mode=keep" if is_vllm else "release_memory_occupation")
        num_old = live.info()["num_output_tokens"] - before
        with pytest.raises(ValueError, match="resume it before an update"):
            live.ask("update_weights_from_disk", model_path=str(new))
        wake("weights")
        live.ask("update_weights_from_disk", model_path=str(new))
        assert live.call("/is_sleeping")[1] == {"is_sleeping": True}
        assert live.call("/health_generate")[0] == 200
        assert live.info()["num_output_tokens"] == before + num_old
        wake("kv_cache", "cuda_graph")
    result, rest = running.result(), LONG | {"max_new_tokens": 460 - num_old}
    assert rows(result)[num_old:] == fresh(new, rest, PROMPT + result["output_ids"][:num_old])
    assert live.call("/is_sleeping")[1] == {"is_sleeping": False}


def test_only_the_admin_puts_it_to_sleep_and_a_replacement_sleeps_too(live, target):
    for route in ("/sleep", "/wake_up", "/release_memory_occupation", "/resume_memory_occupation"):
        assert live.call(route, {})[0] == 401
    for route in ("/sleep?level=3", "/sleep?mode=no", "/wake_up?tags=all"):
        assert live.call(route, {}, ADMIN)[0] == 400
    with ThreadPoolExecutor() as threads:
        unfinished = live.start_long_request(threads)
        live.ask("sleep")
        assert unfinished.result()["meta_info"]["finish_reason"]["type"] == "abort"
        live.wait_for_replacement(live.kill_a_rank(), 1)
        waiting = threads.submit(live.generate)
        wait_until(lambda: live.info()["requests"] == {"running": 0, "waiting": 1})
        assert live.info()["num_output_tokens"] == 0
        live.ask("wake_up")
    assert rows(waiting.result()) == fresh(target)


def test_a_pause_in_place_or_after_waiting_loses_nothing(live, target):
    with ThreadPoolExecutor() as threads:
        running = live.start_long_request(threads)
        live.ask("pause_generation", mode="in_place")
        assert live.info()["requests"] == {"running": 1, "waiting": 0}
        live.ask("continue_generation")
        live.ask("pause?mode=wait")
        assert rows(running.result(20)) == fresh(target, LONG)


def test_nothing_is_served_inside_a_bracket_or_after_a_broken_broadcast(live, new):
    trainer, (first, second, third) = live.trainer(), in_buckets(tensors_of(new))
    with ThreadPoolExecutor() as threads:
        live.ask("begin_weight_update", selector="target")
        waiting = threads.submit(live.generate)
        wait_until(lambda: live.info()["requests"]["waiting"])
        trainer.send(first)
        with pytest.raises(ValueError, match="the broadcast broke off"):
            trainer.send(second, fault=trainer.close)
        with pytest.raises(ValueError, match=INCOMPLETE):
            live.ask("end_weight_update")
        trainer = live.trainer()
        for bucket in (second, third, first):
            with pytest.raises(ValueError, match=INCOMPLETE):
                live.generate()
            assert (live.call("/health")[0], live.call("/flush_cache", {}, ADMIN)[0]) == (503, 200)
            trainer.send(bucket)
        trainer.close()
        assert rows(waiting.result()) == rows(live.generate()) == fresh(new)


def test_a_refusal_in_the_middle_of_a_bracket_leaves_no_mixture(live, target):
    trainer, buckets = live.trainer(), in_buckets(tensors := tensors_of(target))
    live.ask("begin_weight_update")
    trainer.send(next(iter(buckets)))
    with pytest.raises(ValueError, match="no use for"):
        trainer.send({"unknown": tensors["model.norm.weight"]})
    with pytest.raises(ValueError, match=INCOMPLETE):
        live.ask("end_weight_update")
    trainer.send(tensors)
    trainer.close()
    assert rows(live.generate()) == fresh(target)


def test_a_refusal_in_the_middle_of_a_pause_leaves_no_mixture(live, target, new):
    trainer, tensors = live.trainer(), tensors_of(new)

    def refuse_and_continue():
        with pytest.raises(ValueError, match="no use for"):
            trainer.send({"unknown": tensors["model.norm.weight"]})
        live.ask("continue_generation")

    trainer.send(tensors_of(target))
    live.ask("pause_generation")
    refuse_and_continue()  # the first call of an update, which changes nothing
    assert rows(live.generate()) == fresh(target)
    live.ask("pause_generation")
    trainer.send(next(iter(in_buckets(tensors))))
    refuse_and_continue()
    with pytest.raises(ValueError, match=INCOMPLETE):
        live.generate()
    trainer.send(tensors)
    trainer.close()
    assert rows(live.generate()) == fresh(new)


def test_bad_calls_are_refused_and_change_nothing(live, target, tmp_path):
    one = {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]]}
    group = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 2, "world_size": 2}
    for route, fields, cause in [
        ("update_weights_from_disk", {"model_path": str(tmp_path)}, "not a folder with"),
        ("update_weights_from_distributed", one, "not in the group weight_update_group"),
        ("update_weights_from_distributed", one | {"shapes": []}, "equally long"),
        ("update_weights_from_distributed", one | {"dtypes": ["load"]}, "dtypes.0"),
        ("update_weights_from_distributed", one | {"load_format": "delta"}, "load_format"),
        ("update_weights_from_tensor", {"serialized_named_tensors": ["x"]}, "pickles"),
        ("init_weights_update_group", group, "rank_offset plus 1 ranks"),
        ("init_weights_update_group", group | {"rank_offset": 1}, "nccl needs GPUs"),
        ("pause?mode=never", {}, "mode must be"),
    ]:
        with pytest.raises(ValueError, match=cause):
            live.ask(route, **fields)
    assert live.call("/model_info")[1]["weight_version"] == "0"
    live.ask("update_weight_version", new_version="renamed")
    result = live.generate()
    assert (rows(result), result["meta_info"]["weight_version"]) == (fresh(target), "renamed")


def test_the_routes_need_the_flag_and_the_admin_key(live, scripted):
    paths = live.call("/openapi.json")[1]["paths"]
    words = ("weight", "pause", "resume", "continue", "release", "sleep", "wake")
    posts = [p for p in paths if "post" in paths[p] and any(word in p for word in words)]
    assert len(posts) == 15
    for path in [*posts, "/update_weights_from_tensor"]:
        assert live.call(path, {})[0] == 401, path
        assert "--enable-weight-updates" in scripted.http.post(path).json()["error"]["message"]


def test_a_replacement_never_serves_an_older_version(tmp_path, target, new):
    layout = ["--model-path", target, "--dp-size", 2]
    saved = shutil.copytree(new, tmp_path / "saved")
    with Rollouts(tmp_path, *FLAGS.split(), *layout) as server:

        def check_all_serve(folder, version, num_replicas):
            before = {r["name"]: r["num_steps"] for r in server.info()["replicas"]}
            prompts = tiny.prompts(20, 21, 22, 23)
            results = server.generate(prompt=prompts)
            assert list(map(rows, results)) == [fresh(folder, prompt=own) for own in prompts]
            assert {result["meta_info"]["weight_version"] for result in results} == {version}
            after = server.info()["replicas"]
            assert sum(r["num_steps"] > before[r["name"]] for r in after) == num_replicas

        server.wait_until_ready()
        wait_until(lambda: server.call("/get_world_size")[1]["world_size"] == 2, 120)
        server.ask("update_weights_from_disk", model_path=str(saved), weight_version="disk")
        server.wait_for_replacement(server.kill_a_rank(), 2)
        check_all_serve(new, "disk", 2)

        shutil.copy(target / "model.safetensors", saved)  # a trainer that reuses its folder
        server.wait_for_replacement(server.kill_a_rank(), 2)
        check_all_serve(new, "disk", 1)

        trainer, killed = server.trainer(), []
        last = server.info()["ranks"][-1]

        def kill_during_the_broadcast():
            psutil.Process(last["pid"]).kill()
            killed.append(last["replica"])
            trainer.close()

        with pytest.raises(ValueError, match=r"broke off|failed during the update"):
            trainer.send(tensors_of(target), fault=kill_during_the_broadcast)
        server.wait_for_replacement(killed[0], 2)
        with pytest.raises(ValueError, match=INCOMPLETE):
            server.generate()
        trainer = server.trainer()
        trainer.send(tensors_of(target), weight_version="sent")
        trainer.close()
        check_all_serve(target, "sent", 2)


def test_a_lone_replica_that_dies_after_a_broadcast_waits_for_the_next(tmp_path, target, new):
    with Rollouts(tmp_path, *FLAGS.split(), "--model-path", target, "--tp", 2) as server:
        server.wait_until_ready()
        for is_last in (False, True):
            trainer = server.trainer()
            trainer.send(tensors_of(new))
            trainer.close()
            assert rows(server.generate()) == fresh(new)
            if not is_last:
                server.wait_for_replacement(server.kill_a_rank(), 2)
                with pytest.raises(ValueError, match=INCOMPLETE):
                    server.generate()
