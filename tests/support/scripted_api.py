"""The real HTTP application in this process, over a model that writes a given text."""

import json
from types import SimpleNamespace

import anthropic
import openai
from fastapi.testclient import TestClient

from outrider.cluster.api.app import create_app
from outrider.cluster.api.state import ApiState
from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.ipc.messages import EngineCoreOutput
from outrider.cluster.metrics.request_stats import RequestStats
from outrider.cluster.routing.other_servers import OtherServers
from outrider.configs.engine import resolve
from outrider.configs.settings import Settings
from outrider.workers.model_loader import detect_hardware
from tests.support import tiny

CONTEXT = 1000
# It shows all of a conversation, and is as strict about the order of roles as any real one.
TEMPLATE = (
    "{# <think> </think> <tool_call> #}"
    "{% if tools %}[tools {{ tools | map(attribute='function') | list | tojson }}]{% endif %}"
    "{% if reasoning_effort %}[effort {{ reasoning_effort }}]{% endif %}"
    "{% for m in messages %}"
    "{% if not loop.first and m.role != 'tool' and m.role in ('system', loop.previtem.role) %}"
    "{{ raise_exception('the roles are out of order') }}{% endif %}"
    "[{{ m.role }}{{ ' ' + m.tool_call_id if m.tool_call_id }}]"
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    "[call {{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}]"
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is defined %}<think>{{ '' if enable_thinking else '</think>' }}"
    "{% endif %}{% endif %}"
)


def written_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedClient:
    """Stands in for `EngineClient`. It writes `text` three tokens a step, and then `ending`."""

    def __init__(self):
        self.pool = SimpleNamespace(ready=[], max_length=CONTEXT)
        self.requests, self.stats = {}, RequestStats(False)
        self.rank, self.other_servers, self.weights = 0, OtherServers(), None
        self.text, self.ending, self.num_cached, self.state = "", "stop", 0, None

    def check_accepting(self):
        pass

    async def stream(self, states, in_metrics, on_submit):
        on_submit()
        (state,) = states
        self.state = state
        tokens = state.tokenizer.encode(self.text) + [tiny.EOS] * (self.ending == "stop")
        room = state.request.max_length - len(state.request.prompt)
        tokens, ending = tokens[:room], "length" if len(tokens) > room else self.ending
        while not state.finish_reason:
            step, tokens = tokens[:3], tokens[3:]
            if not step and isinstance(ending, Exception):
                raise ending
            reason = ending if not tokens and isinstance(ending, str) else None
            yield {0: state.extend(EngineCoreOutput(state.id, step, reason, self.num_cached, 0))}


class ScriptedApi:
    def __init__(self, folder, **flags):
        flags |= {"model_path": str(folder), "chat_template": TEMPLATE, "served_model_name": "tiny"}
        config = resolve(Settings.parse(flags), detect_hardware())
        self._model = ScriptedClient()
        processor = InputProcessor(config, Tokenizer.of(config), self._model.pool)
        self.http = TestClient(create_app(ApiState(config, processor, self._model)))
        options = {"api_key": "none", "http_client": self.http, "max_retries": 0}
        self.openai = openai.OpenAI(base_url="http://testserver/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url="http://testserver", **options)

    def will_write(self, text, ending="stop", num_cached=0):
        """`ending` is a finish reason, or an error to raise."""
        self._model.text, self._model.ending, self._model.num_cached = text, ending, num_cached

    @property
    def request(self):
        """What the last request gave the engine core."""
        return self._model.state.request

    @property
    def prompt(self):
        return self._model.state.tokenizer.decode(self.request.prompt).replace("<|end|>", "")

    def named_events(self, path, body):
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        return named_events(response.text)


def named_events(text):
    """Parses a stream in which each event has an `event:` line that names its type."""
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
