"""What requests under a JSON schema cost the others in their batch: `lockstep bench decode --schema-share`."""

import json
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lockstep.bench.steps import NUM_SETTLING_STEPS, DirectDriver, Load, checked_step
from lockstep.engine.core import Core
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.messages import Grammar, Request, Sampling

# Keys, strings and numbers take turns, and no reply is long enough to end the array.
_RECORDS = {
    "type": "array",
    "minItems": 10_000,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 40},
            "kind": {"enum": ["file", "folder", "link"]},
            "size": {"type": "integer", "minimum": 0, "maximum": 1_000_000},
        },
        "required": ["name", "kind", "size"],
        "additionalProperties": False,
    },
    "x-guidance": {"whitespace_flexible": False},
}
# A lone rank draws from its own slice of the vocabulary, so fixed text must be allowed in any tokens that spell it.
_GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json ' + json.dumps(_RECORDS)


class Speeds(NamedTuple):
    """Mean tokens per second of one sequence."""

    first: float  # Of those that have the schema when any do.
    others: float


def print_table(core: Core, loads: Sequence[Load], share: float, num_rounds: int) -> None:
    """Rounds with and without the schema take turns. Each figure is the median round's."""
    grammar = Grammar(_GRAMMAR)
    _read_tokenizer(core, grammar)
    print("batch  with schema  tokens/s without  others' tokens/s  others keep  constrained keep")
    for load in loads:
        num_constrained = max(round(share * load.batch_size), 1)
        if num_constrained >= load.batch_size:
            raise SettingsError(f"--schema-share leaves no other request in a batch of {load.batch_size}")
        mixed_load = replace(load, grammars=[grammar] * num_constrained)
        free = []
        mixed = []
        for _ in range(num_rounds):
            free.append(_speeds(core, load, num_constrained))
            mixed.append(_speeds(core, mixed_load, num_constrained))
        without = Speeds(*map(statistics.median, zip(*free, strict=True)))
        beside = Speeds(*map(statistics.median, zip(*mixed, strict=True)))
        print(
            f"{load.batch_size:5} {num_constrained:12} {without.others:17.1f} {beside.others:17.1f} "
            f"{beside.others / without.others:12.1%} {beside.first / without.first:17.1%}",
            flush=True,
        )


def _read_tokenizer(core: Core, grammar: Grammar) -> None:
    """The first grammar parses it, which takes a second."""
    core.submit(Request(id="", input_ids=[0], sampling=Sampling(max_new_tokens=1, grammar=grammar)))
    while core.busy:
        checked_step(core)


def _speeds(core: Core, load: Load, num_first: int) -> Speeds:
    """Over all the timed steps, so that an occasional wait for a mask counts."""
    tokens: Counter[str] = Counter()
    with DirectDriver(core).decoding(load) as step:
        for _ in range(NUM_SETTLING_STEPS):
            step()
        began = time.perf_counter()
        for _ in range(load.num_steps):
            for update in step():
                tokens[update.id] += len(update.output)
        seconds = time.perf_counter() - began
    rates = [tokens[str(index)] / seconds for index in range(load.batch_size)]
    return Speeds(statistics.mean(rates[:num_first]), statistics.mean(rates[num_first:]))
