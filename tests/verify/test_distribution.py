"""Text that is sampled under speculation has the target's distribution."""

import math
from collections import Counter

import pytest
import torch

from lockstep.chat.tokenizer import Tokenizer
from lockstep.protocol.messages import LogprobQuery
from tests.engine.driving import TOYS, request, run, start

NUM_SAMPLES = 1500
NUM_TOKENS = 3
TOP_K = 3
TEMPERATURE = 1.5
PROMPT = "<｜User｜>Tell a story about the lantern.<｜Assistant｜></think>Then the lantern"


def exact_distribution(core, prompt, temperature):
    """The probability of every continuation, from the logprobs of prefills alone."""
    odds = {(): 1.0}
    for _ in range(NUM_TOKENS):
        query = LogprobQuery(num_top=TOP_K)
        replies = run(core, [request(text, [*prompt, *text], max_new_tokens=1, logprobs=query) for text in odds])
        weights = [{token: math.exp(p / temperature) for token, p in reply.output[0].top} for reply in replies]
        odds = {
            (*text, token): chance * weight / sum(top.values())
            for (text, chance), top in zip(odds.items(), weights, strict=True)
            for token, weight in top.items()
        }
    return odds


def p_value(counts, odds):
    """Of Pearson's test. The rarest texts are pooled until they are expected 5 times."""
    cells = []
    seen = 0
    expected = 0.0
    for text in sorted(odds, key=odds.get):
        seen += counts[text]
        expected += odds[text] * NUM_SAMPLES
        if expected >= 5:
            cells.append((seen - expected) ** 2 / expected)
            seen = 0
            expected = 0.0
    return float(torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), torch.tensor(sum(cells) / 2)))


@pytest.mark.parametrize(
    ("toy", "algorithm"),
    [("deepseek-v3", "NEXTN"), pytest.param("deepseek-v4-dspark", "DSPARK", marks=pytest.mark.slow)],
)
def test_sampled_text_has_the_targets_distribution(toy, algorithm):
    core = start(toy, speculative_algorithm=algorithm, speculative_num_steps=2, max_running_requests=64, cpu_threads=1)
    prompt = Tokenizer(TOYS / toy).encode(PROMPT)
    sampling = {"max_new_tokens": NUM_TOKENS, "temperature": TEMPERATURE, "top_k": TOP_K}
    replies = run(core, [request(seed, prompt, seed=seed, **sampling) for seed in range(NUM_SAMPLES)])
    verdicts = Counter(reply.accepted[0] for reply in replies)
    assert min(verdicts[0] + verdicts[1], verdicts[2]) > 30  # Drafts were rejected, and accepted.

    counts = Counter(tuple(reply.tokens) for reply in replies)
    odds = exact_distribution(core, prompt, TEMPERATURE)
    assert counts.keys() <= odds.keys()
    assert p_value(counts, odds) > 0.001
    assert p_value(counts, exact_distribution(core, prompt, TEMPERATURE * 0.7)) < 1e-6  # The test can tell.
