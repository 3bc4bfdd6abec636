"""A small GRPO loop: transformers trains, and Outrider generates the rollouts.

The reward is for an answer of about ten words that ends by itself. Each step samples a group of
answers to each prompt, moves the policy toward the better ones of each group, and loads the new
weights into the engine in place.

    python examples/grpo.py --steps 12
"""

import argparse
import random
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider import Engine

TOPICS = [
    *("a volcano", "a compiler", "inflation", "a glacier", "a vaccine", "jazz", "a black hole"),
    *("chess", "a coral reef", "a lighthouse", "yeast", "a democracy", "a telescope", "origami"),
]
WANTED_WORDS = 10


def reward(result: dict[str, Any]) -> float:
    has_ended = result["meta_info"]["finish_reason"]["type"] == "stop"
    distance = abs(len(result["text"].split()) - WANTED_WORDS)
    return (has_ended + WANTED_WORDS / (WANTED_WORDS + distance)) / 2


def policy_loss(policy: Any, prompt: list[int], group: list[dict[str, Any]]) -> Tensor:
    """With one update for each batch of rollouts, the policy ratio is 1 and needs no clipping."""
    rewards = torch.tensor([reward(result) for result in group], device=policy.device)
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
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--prompts", type=int, default=2, help="in each step")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--train-draft", action="store_true", help="let the draft head learn too")
    flags = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(flags.model_path)
    policy: Any = AutoModelForCausalLM.from_pretrained(flags.model_path, dtype=torch.float32)
    policy.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(policy.parameters(), flags.learning_rate, weight_decay=0)
    params = {"temperature": 1, "top_p": 1, "n": flags.group_size, "max_new_tokens": 32}
    topics = random.Random(0)

    # A small KV cache leaves the device's memory to the trainer.
    settings = {"max_total_tokens": 8192, "speculative_online_training": flags.train_draft}
    with Engine(model_path=flags.model_path, seed=0, **settings) as engine:
        for step in range(1, flags.steps + 1):
            results = []
            for topic in topics.sample(TOPICS, flags.prompts):
                chat = [{"role": "user", "content": f"What is {topic}?"}]
                encoded: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
                group = engine.generate(input_ids=encoded["input_ids"], sampling_params=params)
                policy_loss(policy, encoded["input_ids"], group).backward()
                results += group
            optimizer.step()
            optimizer.zero_grad()
            engine.update_weights_from_tensor(policy.state_dict(), weight_version=str(step))
            if flags.train_draft:
                engine.train_draft(seconds=5)

            mean_reward = sum(map(reward, results)) / len(results)
            num_tokens, num_steps = (
                sum(result["meta_info"][key] for result in results)
                for key in ("completion_tokens", "spec_verify_ct")
            )
            accept_length = num_tokens / max(num_steps, 1)
            print(f"step {step}: reward {mean_reward:.2f}, accept length {accept_length:.2f}")


if __name__ == "__main__":
    main()
