"""The numbers behind Engram's hashes. None of them is stored in a checkpoint: each is derived as DeepSeek does."""

import math
from functools import cache
from itertools import count, islice
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from lockstep.protocol.errors import CheckpointError

_SEED_STRIDE = 10007  # From one layer's multipliers to the next's.


@cache
def table_primes(least: int, num_primes: int) -> tuple[int, ...]:
    """The first primes from `least` on."""
    primes = (number for number in count(least) if all(number % factor for factor in range(2, math.isqrt(number) + 1)))
    return tuple(islice(primes, num_primes))


def hash_multipliers(layer: int, longest_ngram: int, num_folded: int) -> list[int]:
    """One for each distance back. They are odd, and their products with folded tokens fit in 63 bits."""
    bound = (2**63 - 1) // num_folded // 2
    draws = np.random.default_rng(_SEED_STRIDE * layer).integers(0, bound, longest_ngram, dtype=np.int64)
    return [2 * int(draw) + 1 for draw in draws]


def fold_vocabulary(tokenizer_file: Path) -> list[int]:
    """A number for each token, which those that differ only in case, accents or surrounding spaces share."""
    try:
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(f"{tokenizer_file} cannot be read: {error}") from error
    simplify = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    trim = normalizers.Strip()

    def key_of(token: int) -> str:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # It is a part of a character.
            return str(tokenizer.id_to_token(token))
        key: str = simplify.normalize_str(text)
        if key != " ":
            key = trim.normalize_str(key)
        return key or text

    numbers: dict[str, int] = {}
    return [numbers.setdefault(key_of(token), len(numbers)) for token in range(tokenizer.get_vocab_size())]
