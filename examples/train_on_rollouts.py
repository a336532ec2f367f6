"""Teach SmolLM2-135M to write digits, by REINFORCE on rollouts from Lockstep.

    pip install transformers
    python examples/train_on_rollouts.py --seed 0 --speculative-algorithm NGRAM

The trainer is this process, and the engine is its child. After each step the trainer broadcasts its weights over Gloo.
The same seed prints the same lines, whatever the speculation.
"""

import argparse
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, PreTrainedModel

from lockstep import Completion, Engine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Room 1, Room"
GROUP = "trainer"
NUM_ROLLOUTS = 12
NUM_TOKENS = 8
LEARNING_RATE = 1e-4


def reward(rollout: Completion) -> float:
    """The share of digits in the text."""
    return sum(character.isdigit() for character in rollout.text) / max(len(rollout.text), 1)


def connect(engine: Engine, threads: ThreadPoolExecutor) -> dist.ProcessGroupGloo:
    """A group of two, in which the trainer is rank 0. Each side waits for the other, so one runs on a thread."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    joining = threads.submit(engine.init_weights_update_group, host, port, 1, 2, GROUP, "gloo")
    store = dist.TCPStore(host, port, 2, is_master=True, master_listen_fd=listener.detach())
    for prefix in (GROUP, f"{GROUP}/", "cpu/"):  # As PyTorch names the keys of a group that it makes.
        store = dist.PrefixStore(prefix, store)
    group = dist.ProcessGroupGloo(store, 0, 2)
    joining.result()
    return group


def learn(model: PreTrainedModel, optimizer: torch.optim.Optimizer, rollouts: list[Completion]) -> None:
    """Make the rollouts that beat the mean reward likelier, and the others less so."""
    rewards = torch.tensor([reward(rollout) for rollout in rollouts])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    ids = torch.tensor([rollout.prompt_token_ids + rollout.token_ids for rollout in rollouts])
    logits = model(ids[:, :-1], logits_to_keep=NUM_TOKENS).logits
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, -NUM_TOKENS:, None]).sum((1, 2))
    optimizer.zero_grad()
    (-advantages * logprobs).mean().backward()
    optimizer.step()


def send_weights(
    model: PreTrainedModel, engine: Engine, group: dist.ProcessGroupGloo, threads: ThreadPoolExecutor, version: str
) -> None:
    tensors = {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}
    dtypes = [tensor.dtype for tensor in tensors.values()]
    shapes = [tensor.shape for tensor in tensors.values()]
    engine.begin_weight_update()
    receiving = threads.submit(
        engine.update_weights_from_distributed, list(tensors), dtypes, shapes, GROUP, weight_version=version
    )
    for tensor in tensors.values():
        group.broadcast(tensor, 0).wait()
    receiving.result()
    engine.end_weight_update()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train SmolLM2-135M on rollouts from Lockstep.")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--speculative-algorithm", choices=["NONE", "NGRAM"], default="NGRAM")
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    engine = Engine(
        MODEL,
        device="cpu",
        context_length=256,
        max_total_tokens=4096,
        speculative_algorithm=arguments.speculative_algorithm,
        speculative_ngram_min_match=1,  # With this and the next, even such short replies have drafts.
        speculative_adaptive=False,
    )
    num_accepted = 0
    with engine, ThreadPoolExecutor(1) as threads:
        group = connect(engine, threads)
        for step in range(arguments.steps + 1):
            seed = arguments.seed * 1000 + step
            params = SamplingParams(n=NUM_ROLLOUTS, max_new_tokens=NUM_TOKENS, ignore_eos=True, sampling_seed=seed)
            rollouts = engine.generate(PROMPT, params).choices
            num_accepted += sum(rollout.accepted_drafts for rollout in rollouts)
            mean_reward = sum(map(reward, rollouts)) / NUM_ROLLOUTS
            weights = rollouts[0].fingerprint[-16:]
            print(f"step {step}  reward {mean_reward:.3f}  weights {weights}  {rollouts[0].text!r}", flush=True)
            if step < arguments.steps:
                learn(model, optimizer, rollouts)
                send_weights(model, engine, group, threads, version=str(step + 1))
    print(f"{num_accepted} drafts were accepted", file=sys.stderr)


if __name__ == "__main__":
    main()
