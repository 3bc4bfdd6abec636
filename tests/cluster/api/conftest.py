import pytest
import transformers

from tests.support import tiny
from tests.support.engines import make_engine
from tests.support.scripted_api import ScriptedApi
from tests.support.servers import Server

CONTEXT = 32768
LIMITS = f"--max-total-tokens {CONTEXT} --chunked-prefill-size 32"
LIMITS += " --max-queued-requests 2 --watchdog-timeout 10"
TEMPLATE = (
    "{% if tools and not is_blind %}<t>{{ tools | map(attribute='function.name') | join(',') }}"
    "<tool_call>{% endif %}"
    "{% if probe %}{{ messages.append(0) }}{% endif %}"
    + tiny.CHAT_TEMPLATE
    + "{% if enable_thinking is defined %}<think>{{ '' if enable_thinking else '</think>' }}"
    "{% endif %}"
)


@pytest.fixture(scope="package")
def thinker(tmp_path_factory, target):
    """The target, with tokens for reasoning and tools, and a template that uses them."""
    folder = tiny.edited_copy(
        target, tmp_path_factory.mktemp("thinker"), max_position_embeddings=CONTEXT
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "own.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="package")
def start_server(tmp_path_factory, thinker, head):
    def start(more_flags):
        folder = tmp_path_factory.mktemp("server")
        (folder / "flags.yaml").write_text("served-model-name: tiny\nmax_running_requests: 2\n")
        flags = f"--config flags.yaml --model-path {thinker} --dtype float32 --page-size 4"
        flags += f" --speculative-draft-model-path {head} --speculative-algorithm EAGLE3"
        flags += " --speculative-num-steps 4 --speculative-eagle-topk 3"
        flags += " --speculative-num-draft-tokens 10"
        flags += f" --chat-template {thinker}/own.jinja --reasoning-parser qwen3"
        flags += f" --attention-backend fa3 --cuda-graph-max-bs 8 {more_flags}"
        return Server(folder, *flags.split(), key="open-sesame")

    return start


@pytest.fixture(scope="package")
def server(start_server):
    """Two replicas behind a key, for every file in the xdist group "api"."""
    with start_server(f"{LIMITS} --device cpu --dp-size 2 --max-running-requests 32") as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="package")
def scripted(thinker):
    """The routes in this process, with a model that writes what each test tells it to."""
    return ScriptedApi(thinker, speculative_algorithm="NGRAM")


@pytest.fixture(scope="package")
def plain(thinker):
    """The reference: the same model with no server and no speculation."""
    return make_engine(thinker, chat_template=str(thinker / "own.jinja"), device="cpu")
