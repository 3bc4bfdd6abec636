"""Answer prompts in this process, without a server."""

import argparse
import json
import sys

from outrider.cli.flags import add_flags, read_flags
from outrider.cluster.metrics.log_format import take_over_library_logs
from outrider.configs.errors import RequestError, as_flag
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.settings import Settings

_SAMPLING_FLAGS = {
    "max_new_tokens": "maximum output tokens",
    "temperature": "0 is greedy",
    "top_p": "nucleus sampling threshold",
    "top_k": "sample from the k likeliest tokens",
    "min_p": "minimum probability, relative to the likeliest token's",
    "sampling_seed": "random seed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="(default: standard input)")
    parser.add_argument("--prompt", action="append", default=[], help="same as PROMPT")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--json", action="store_true", help="print each result as a JSON line")
    sampling = parser.add_argument_group("sampling, as in `/generate`'s sampling_params")
    for name, meaning in _SAMPLING_FLAGS.items():
        default = SamplingParams.model_fields[name].default
        sampling.add_argument(as_flag(name), metavar="X", help=f"{meaning} (default: {default})")
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="stop string; repeatable")
    sampling.add_argument("--ignore-eos", action="store_true", help="do not stop at the EOS token")
    add_flags(parser, Settings, takes_model=False)


def run(arguments: argparse.Namespace) -> None:
    settings = read_flags(arguments, Settings)
    given = {name: getattr(arguments, name) for name in (*_SAMPLING_FLAGS, "stop", "ignore_eos")}
    params = SamplingParams.parse({name: v for name, v in given.items() if v is not None})
    prompts = arguments.prompts + arguments.prompt or [_read_standard_input()]
    take_over_library_logs(settings.log_format)
    from outrider.cluster.engine import Engine

    with Engine(**settings.model_dump(exclude_unset=True)) as engine:
        if arguments.raw or not engine.has_chat_template:
            results = engine.generate(prompts, params, progress=len(prompts) > 1)
        else:
            conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
            results = engine.chat(conversations, params, progress=len(prompts) > 1)
    for result in results:
        print(json.dumps(result, ensure_ascii=False) if arguments.json else result["text"])


def _read_standard_input() -> str:
    prompt = "" if sys.stdin.isatty() else sys.stdin.read().strip()
    if not prompt:
        raise RequestError("give a prompt as an argument or on standard input")
    return prompt
