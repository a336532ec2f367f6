"""The requests of a serving benchmark: random ones, or prompts from a file."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from lockstep.client.download import Source
from lockstep.client.errors import DataError
from lockstep.client.records import Record, read_records

SHAREGPT = Source(
    "https://huggingface.co/datasets/anon8231489123/ShareGPT_Vicuna_unfiltered/resolve/main/"
    "ShareGPT_V3_unfiltered_cleaned_split.json",
    "sharegpt/ShareGPT_V3_unfiltered_cleaned_split.json",
)
DEFAULT_OUTPUT_TOKENS = 256

_FIRST_ID = 16  # Special tokens often come first.
_CHARS_PER_TOKEN = 4
# Common enough to be one token each in most vocabularies.
_WORDS = (
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were when we "
    "there can an your which their said if do will each about how up out them then she many some so these would other"
)


@dataclass(frozen=True)
class BenchRequest:
    prompt: str | list[int]
    max_tokens: int
    category: str | None = None


def random_items(
    rng: random.Random, count: int, input_tokens: int, output_tokens: int, range_ratio: float, vocab_size: int | None
) -> list[BenchRequest]:
    """Each length is uniform from `range_ratio` of the given one to all of it. Without `vocab_size`, words."""

    def length(longest: int) -> int:
        return rng.randint(max(int(longest * range_ratio), 1), longest)

    def prompt(num_tokens: int) -> str | list[int]:
        if vocab_size is None:
            return " ".join(rng.choices(_WORDS.split(), k=num_tokens))
        return rng.choices(range(_FIRST_ID, vocab_size), k=num_tokens)

    return [BenchRequest(prompt(length(input_tokens)), length(output_tokens)) for _ in range(count)]


def file_items(path: Path, output_tokens: int | None, context_tokens: int | None) -> list[BenchRequest]:
    """Rows with a `prompt` and perhaps a `category`, or ShareGPT's `conversations`."""
    columns = {"prompt": ("question", "conversations", "conversation")}
    records = read_records(path, columns, {"category": ()})
    items = [item for record in records for item in _read(record, output_tokens, context_tokens)]
    if not items:
        raise DataError(f"{path} has no conversation with two turns that fits the model's context")
    return items


def draw(rng: random.Random, items: list[BenchRequest], count: int) -> list[BenchRequest]:
    """`count` items in random order, none twice until all have been used."""
    return list(islice(cycle(rng.sample(items, len(items))), count))


def _read(record: Record, output_tokens: int | None, context_tokens: int | None) -> Iterator[BenchRequest]:
    turns = record.fields["prompt"]
    if not isinstance(turns, list):
        category = record.text("category").strip() if record.fields.get("category") else None
        yield BenchRequest(record.text("prompt"), output_tokens or DEFAULT_OUTPUT_TOKENS, category)
        return
    if not all(isinstance(turn, dict) for turn in turns):
        record.refuse("each turn of a conversation must be an object with a 'value'")
    texts = [_text_of(turn, record.where) for turn in turns[:2]]
    if len(texts) < 2 or not all(text.strip() for text in texts):
        return
    prompt, recorded_reply = texts
    max_tokens = output_tokens or max(len(recorded_reply) // _CHARS_PER_TOKEN, 2)
    # No token is shorter than a byte, so with no tokenizer this is the length that is sure to fit.
    if context_tokens is None or len(prompt.encode()) + max_tokens < context_tokens:
        yield BenchRequest(prompt, max_tokens)


def _text_of(turn: dict[str, object], where: str) -> str:
    value = turn.get("value", turn.get("content"))
    return Record(where, {"value": value}).text("value", may_be_empty=True)
