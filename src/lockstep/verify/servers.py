"""Comparing the greedy replies of two OpenAI-compatible servers.

Two engines round differently, so their texts may part at a near-tie. The logprobs tell that from corruption.
"""

import asyncio
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from lockstep.client.connection import Address, connect
from lockstep.verify.answers import Answer, Token, ask
from lockstep.verify.report import table

Verdict = Literal["identical", "same text", "near-tie", "corrupt", "unexplained"]

_BURST_REQUESTS = 32
_SHOWN_CHARS = 24


class Finding(Struct, frozen=True, kw_only=True):
    prompt: int  # Counted from 1.
    load: str  # "alone" or "burst".
    verdict: Verdict
    index: int | None = None  # Of the first token that differs; without logprobs, of the first character.
    got: str | None = None
    expected: str | None = None
    margin: float | None = None  # The larger of the two servers' leads there, in nats.
    drift: float | None = None  # The median distance between the logprobs of the tokens before it.

    def row(self) -> tuple[object, ...]:
        drift = "" if self.drift is None else f"{self.drift:.3g}"
        margin = "" if self.margin is None else f"{self.margin:.3g}"
        difference = "" if self.index is None else f"at {self.index}: {self.got!r} for {self.expected!r}"
        return self.prompt, self.load, self.verdict, drift, margin, difference


class Comparison(Struct, frozen=True, kw_only=True):
    url: str
    against: str
    exact: bool
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        allowed = ("identical",) if self.exact else ("identical", "same text", "near-tie")
        return all(finding.verdict in allowed for finding in self.findings)

    def lines(self) -> Iterator[str]:
        yield f"{self.url} against {self.against}\n"
        headings = ("Prompt", "Load", "Result", "Drift", "Margin", "First difference")
        yield from table(headings, [finding.row() for finding in self.findings])
        verdicts = Counter(finding.verdict for finding in self.findings)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        outcome = "OK" if self.ok else "FAILED"
        yield f"\n{outcome}: {counts}."
        if "unexplained" in verdicts:
            yield "Without logprobs from both servers, a near-tie cannot be told from corruption."


async def compare(
    tested: Address, trusted: Address, prompts: Sequence[str], max_new_tokens: int, margin: float, *, exact: bool
) -> Comparison:
    """The trusted server answers one prompt at a time. The tested one does too, and then in bursts."""
    async with connect(tested) as tested_server, connect(trusted) as trusted_server:
        expected = [await ask(trusted_server, prompt, max_new_tokens) for prompt in prompts]
        alone = [await ask(tested_server, prompt, max_new_tokens) for prompt in prompts]
        in_bursts: list[Answer] = []
        for start in range(0, len(prompts), _BURST_REQUESTS):
            burst = prompts[start : start + _BURST_REQUESTS]
            in_bursts += await asyncio.gather(*(ask(tested_server, prompt, max_new_tokens) for prompt in burst))

    findings = []
    for load, answers in (("alone", alone), ("burst", in_bursts)):
        for index, answer in enumerate(answers):
            findings.append(judge(answer, expected[index], margin, index + 1, load))
    return Comparison(url=tested.url, against=trusted.url, exact=exact, findings=findings)


def judge(got: Answer, expected: Answer, max_margin: float, prompt: int, load: str) -> Finding:
    """Nothing after the first differing token is compared, since the servers then continue different texts."""
    if got.tokens is None or expected.tokens is None:
        return _judge_texts(got.text, expected.text, prompt, load)

    index = _common_prefix_length([token.text for token in got.tokens], [token.text for token in expected.tokens])
    distances = [abs(got.tokens[i].logprob - expected.tokens[i].logprob) for i in range(index)]
    drift = statistics.median(distances) if distances else None
    is_finite = all(math.isfinite(distance) for distance in distances)
    prefix_agrees = is_finite and (drift or 0) <= max_margin

    if got.text == expected.text:  # One server may still list a closing token that the other leaves out.
        verdict: Verdict = "same text"
        if not prefix_agrees:
            verdict = "corrupt"
        elif got.tokens == expected.tokens:
            verdict = "identical"
        return Finding(prompt=prompt, load=load, verdict=verdict, drift=drift)

    got_token = got.tokens[index] if index < len(got.tokens) else None
    expected_token = expected.tokens[index] if index < len(expected.tokens) else None
    # Greedy decoding never takes a token that trails, so a negative lead is as wrong as a large one.
    leads = []
    if got_token:
        leads.append(abs(_lead(got_token, expected_token)))
    if expected_token:
        leads.append(abs(_lead(expected_token, got_token)))
    is_near_tie = bool(leads) and all(lead <= max_margin for lead in leads)
    return Finding(
        prompt=prompt,
        load=load,
        verdict="near-tie" if prefix_agrees and is_near_tie else "corrupt",
        index=index,
        got=got_token.text if got_token else None,
        expected=expected_token.text if expected_token else None,
        margin=max(leads, default=None),
        drift=drift,
    )


def _judge_texts(got: str, expected: str, prompt: int, load: str) -> Finding:
    """Without logprobs, a difference can only be shown."""
    if got == expected:
        return Finding(prompt=prompt, load=load, verdict="same text")
    index = _common_prefix_length(got, expected)
    shown = slice(index, index + _SHOWN_CHARS)
    return Finding(
        prompt=prompt, load=load, verdict="unexplained", index=index, got=got[shown], expected=expected[shown]
    )


def _lead(chosen: Token, rival: Token | None) -> float:
    """How much likelier a server found the token that it chose than the other server's, in nats."""
    if rival is None:  # The other text ended. Servers spell the end as they like, so the runner-up stands in for it.
        others = [logprob for text, logprob in chosen.top.items() if text != chosen.text]
        return chosen.logprob - max(others, default=-math.inf)
    if rival.text in chosen.top:
        return chosen.logprob - chosen.top[rival.text]
    if len(chosen.top) > 1:  # The rival is no likelier than the last listed token, so this is a lower bound.
        return chosen.logprob - min(chosen.top.values())
    return math.inf


def _common_prefix_length(first: Sequence[str], second: Sequence[str]) -> int:
    length = min(len(first), len(second))
    for index in range(length):
        if first[index] != second[index]:
            return index
    return length
