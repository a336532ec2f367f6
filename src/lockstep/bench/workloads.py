"""The requests of a serving benchmark: random ones, agents' conversations, or prompts from a file."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

from lockstep.client.download import Source
from lockstep.client.errors import DataError
from lockstep.client.generation import Prompt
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
    prompt: Prompt
    max_tokens: int
    category: str | None = None
    turn: int | None = None  # From 1, in a conversation.
    later_inputs: tuple[str | list[int], ...] = ()  # What each later turn adds to the history.

    def next_turn(self, reply_text: str) -> "BenchRequest | None":
        if not self.later_inputs:
            return None
        assert self.turn
        new_input = self.later_inputs[0]
        history: Prompt
        if isinstance(new_input, str):
            assert isinstance(self.prompt, tuple)
            answer = _message("assistant", reply_text or "Done.")  # Some servers refuse an empty message.
            history = (*self.prompt, answer, _message("user", new_input))
        else:
            assert isinstance(self.prompt, list)
            history = self.prompt + new_input
        return replace(self, prompt=history, turn=self.turn + 1, later_inputs=self.later_inputs[1:])


@dataclass(frozen=True, kw_only=True)
class AgentWorkload:
    """Conversations that share a system prompt, and send their whole history with each new tool result."""

    num_turns: int
    system_tokens: int
    input_tokens: int
    output_tokens: int
    vocab_size: int | None  # Without it, the conversations are chats in words.

    def first_turns(self, rng: random.Random, count: int) -> list[BenchRequest]:
        if self.vocab_size is None:
            system = _message("system", _random_words(rng, self.system_tokens))
            return [self._chat(rng, system) for _ in range(count)]
        shared_ids = _random_ids(rng, self.system_tokens, self.vocab_size)
        return [self._completion(rng, shared_ids, self.vocab_size) for _ in range(count)]

    def _chat(self, rng: random.Random, system: dict[str, str]) -> BenchRequest:
        task, *results = (_random_words(rng, self.input_tokens) for _ in range(self.num_turns))
        return BenchRequest((system, _message("user", task)), self.output_tokens, turn=1, later_inputs=tuple(results))

    def _completion(self, rng: random.Random, shared_ids: list[int], vocab_size: int) -> BenchRequest:
        """OpenAI's route does not return a reply's ids, so random ones stand for it in the history."""
        task = _random_ids(rng, self.input_tokens, vocab_size)
        growth = self.output_tokens + self.input_tokens
        later_inputs = tuple(_random_ids(rng, growth, vocab_size) for _ in range(self.num_turns - 1))
        return BenchRequest(shared_ids + task, self.output_tokens, turn=1, later_inputs=later_inputs)


def random_items(
    rng: random.Random, count: int, input_tokens: int, output_tokens: int, range_ratio: float, vocab_size: int | None
) -> list[BenchRequest]:
    """Each length is uniform from `range_ratio` of the given one to all of it. Without `vocab_size`, words."""

    def length(longest: int) -> int:
        return rng.randint(max(int(longest * range_ratio), 1), longest)

    def prompt(num_tokens: int) -> str | list[int]:
        return _random_words(rng, num_tokens) if vocab_size is None else _random_ids(rng, num_tokens, vocab_size)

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


def _random_words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=count))


def _random_ids(rng: random.Random, count: int, vocab_size: int) -> list[int]:
    return rng.choices(range(_FIRST_ID, vocab_size), k=count)


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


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
