"""The seeds that the server chooses. A reply reports its seed, so each must survive a client that reads doubles."""

SEED_BITS = 53

_CHOICE_STRIDE = 0xD1342543DE82EF95  # Odd, and unrelated to the noise's stride between positions.


def seed_of_choice(seed: int, choice: int) -> int:
    """The seed of one of a request's `n` choices. The first has the request's, so any choice can be replayed alone."""
    if choice == 0:
        return seed
    return (seed + choice * _CHOICE_STRIDE) % (1 << SEED_BITS)
