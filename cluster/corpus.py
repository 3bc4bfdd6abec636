"""Training conversations that a chat model writes by itself.

Given its template up to where the user speaks, such a model writes a user's message (the Magpie
method, Xu et al. 2024). It then answers that message, so the head learns the model's own style.
"""

import random
from collections.abc import Sequence

from ..configs.errors import ConfigError
from ..configs.training import TrainingSettings
from ..workers.training.data import Conversation
from .engine import Engine
from .tokenizer import Tokenizer

MAX_PROMPT_TOKENS = 160
_PLACEHOLDER = "\x00user\x00"
# Left alone, a model asks the same few kinds of question. Half the prompts start with one of these.
_OPENERS = """
    Write a|Write an|Write a story|Write a poem|Write a function|Write a program|Write an email
    Create|Design|Develop|Draft|Compose|Generate|Implement|Explain|Describe|Discuss|Compare
    Analyze|Evaluate|Summarize|Rewrite|Edit|Translate|Extract|Classify|Identify|List|Suggest
    Solve|Find|Calculate|Prove|Given|If|Suppose|Consider|Imagine|Pretend|You are|Act as
    What|Why|How|How many|Which|Who|When|Here is|Read the following|In|A|The|There are
"""


def write_conversations(
    engine: Engine, tokenizer: Tokenizer, settings: TrainingSettings, context_length: int
) -> list[Conversation]:
    if not tokenizer.has_chat_template:
        raise ConfigError(f"{settings.model_path} has no chat template to write conversations with")
    rng = random.Random(settings.seed)
    template = tokenizer.render_chat([{"role": "user", "content": _PLACEHOLDER}])
    before_user = template.partition(_PLACEHOLDER)[0]
    choices = [
        opener for line in _OPENERS.split("\n") for opener in line.strip().split("|") if opener
    ]
    openers = [
        rng.choice(choices) if rng.random() < 0.5 else "" for _ in range(settings.num_conversations)
    ]

    starts = [tokenizer.encode(before_user + text, add_special_tokens=False) for text in openers]
    asked = _generate(engine, starts, [0.9] * len(starts), MAX_PROMPT_TOKENS, rng)
    questions = dict.fromkeys(
        (opener + result["text"]).strip() for opener, result in zip(openers, asked, strict=True)
    )
    prompts = [tokenizer.encode_chat([{"role": "user", "content": q}]) for q in questions if q]
    prompts = [prompt for prompt in prompts if len(prompt) < context_length]

    # The head will draft for greedy and for sampled requests.
    temperatures = [rng.choice((0.0, 0.0, 0.7, 1.0)) for _ in prompts]
    answers = _generate(engine, prompts, temperatures, settings.max_answer_tokens, rng)
    return [
        Conversation(prompt + answer["output_ids"], len(prompt))
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def _generate(
    engine: Engine,
    prompts: list[list[int]],
    temperatures: Sequence[float],
    max_tokens: int,
    rng: random.Random,
) -> list[dict]:
    params = [
        {"temperature": t, "max_new_tokens": max_tokens, "sampling_seed": rng.getrandbits(63)}
        for t in temperatures
    ]
    return (
        engine.generate(input_ids=prompts, sampling_params=params, progress=True) if params else []
    )
