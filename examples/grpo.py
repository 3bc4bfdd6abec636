"""A small GRPO loop: transformers trains, and Outrider generates the rollouts.

The reward is for an answer of about ten words that ends by itself. Each step samples a group of
answers to each prompt, moves the policy toward the better ones of each group, and loads the new
weights into the engine in place.

    python examples/grpo.py --steps 12

With --train-draft, the draft head follows the policy. It needs a few hundred rollouts to start:

    python examples/grpo.py --steps 42 --prompts 12 --words 30 --learning-rate 2e-5 --train-draft
"""

import argparse
import random
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider import Engine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # which comes with a draft head
TOPICS = [
    *("a volcano", "a compiler", "inflation", "a glacier", "a vaccine", "jazz", "a black hole"),
    *("chess", "a coral reef", "a lighthouse", "yeast", "a democracy", "a telescope", "origami"),
    *("a rainbow", "a battery", "gravity", "a desert", "a sonnet", "an eclipse", "a bank", "DNA"),
    *("a submarine", "a tornado", "an opera", "a fossil", "a magnet", "a passport", "the internet"),
]
QUESTIONS = ["What is {}?", "Describe {}.", "Explain {} to a child.", "Why does {} matter?"]
ENGINE: dict[str, Any] = {
    "seed": 0,
    "dtype": "float32",  # as the policy is. Then a draft can change only a rare near-tie
    "max_total_tokens": 16384,  # which leaves the device's memory to the trainer
    "max_running_requests": 64,
}
# A fixed tree with no n-gram branch, so that the accept length measures the draft head.
TREE = {
    "speculative_num_steps": 4,
    "speculative_eagle_topk": 4,
    "speculative_num_draft_tokens": 8,
    "speculative_ngram_merge": "off",
}


def reward(result: dict[str, Any], num_words: int) -> float:
    has_ended = result["meta_info"]["finish_reason"]["type"] == "stop"
    length = len(result["text"].split())
    # A product, or the policy would learn to say almost nothing, which always ends in time.
    return min(length, num_words) / max(length, num_words) * (1 if has_ended else 0.5)


def policy_loss(policy: Any, prompt: list[int], group: list[dict], rewards: Tensor) -> Tensor:
    """With one update for each batch of rollouts, the policy ratio is 1 and needs no clipping."""
    rewards = rewards.to(policy.device)  # [group_size]
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)  # [group_size]
    outputs = [torch.tensor(result["output_ids"], device=policy.device) for result in group]
    labels = torch.nn.utils.rnn.pad_sequence(outputs, batch_first=True, padding_value=-100)
    prompts = torch.tensor([prompt] * len(group), device=policy.device)
    tokens = torch.cat([prompts, labels[:, :-1].clamp(min=0)], dim=1)
    logits = policy(tokens, logits_to_keep=labels.shape[1]).logits  # [group_size, length, vocab]
    losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
    return (advantages * losses.sum(1) / (labels >= 0).sum(1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model-path", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--prompts", type=int, default=2, help="in each step")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--words", type=int, default=10, help="in the best answer")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--train-draft", action="store_true", help="let the draft head learn too")
    flags = parser.parse_args()
    if flags.group_size < 2:  # one reward's standard deviation is NaN, and so would the policy be
        parser.error("--group-size must be at least 2")

    tokenizer = AutoTokenizer.from_pretrained(flags.model_path)
    policy: Any = AutoModelForCausalLM.from_pretrained(flags.model_path, dtype=torch.float32)
    policy.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(policy.parameters(), flags.learning_rate, weight_decay=0)
    chats = [[{"role": "user", "content": q.format(t)}] for q in QUESTIONS for t in TOPICS]
    encoded: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True)
    questions, rng = encoded["input_ids"], random.Random(0)
    params = {"temperature": 1, "top_p": 1, "n": flags.group_size}
    params["max_new_tokens"] = 3 * flags.words + 2

    settings = {"model_path": flags.model_path, "speculative_online_training": flags.train_draft}
    if flags.train_draft or flags.model_path == DEFAULT_MODEL:
        settings |= TREE
    with Engine(**ENGINE | settings) as engine:
        for step in range(1, flags.steps + 1):
            prompts = rng.sample(questions, flags.prompts)
            results = engine.generate(input_ids=prompts, sampling_params=params)
            rewards = torch.tensor([reward(result, flags.words) for result in results])
            for number, prompt in enumerate(prompts):
                group = slice(number * flags.group_size, (number + 1) * flags.group_size)
                policy_loss(policy, prompt, results[group], rewards[group]).backward()
            optimizer.step()
            optimizer.zero_grad()
            engine.update_weights_from_tensor(policy.state_dict(), weight_version=str(step))

            num_tokens = sum(len(result["output_ids"]) for result in results)
            num_steps = sum(result["meta_info"]["spec_verify_ct"] for result in results)
            line = f"step {step}: reward {rewards.mean():.2f}, {num_tokens} tokens"
            line += f", accept length {num_tokens / max(num_steps, 1):.2f}"
            if flags.train_draft:  # on the features that the rollouts left
                line += ", {steps} draft steps, {swaps} swaps".format(**engine.train_draft())
            print(line, flush=True)


if __name__ == "__main__":
    main()
