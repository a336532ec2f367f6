"""How much one request may ask for. Each limit lies above real use; docs/limits.md lists them all."""

from lockstep.protocol.errors import RequestError

MAX_CHOICES = 128
MAX_SEQUENCES = 4096  # Prompts times choices.
MAX_MESSAGES = 1 << 16
MAX_PROMPT_CHARS = 1 << 24
MAX_PROMPT_TOKENS = 1 << 24  # Summed over the sequences.
MAX_PROMPT_LOGPROBS = 1 << 22  # Entries, summed over the sequences.
MAX_OUTPUT_LOGPROBS = 1 << 25  # Top logprobs and those of given tokens, summed over the sequences.
MAX_REPEATED_OUTPUT_LOGPROBS = 1 << 22  # The same, in a stream whose every event has them all.
MAX_ROUTED_EXPERTS = 1 << 29  # Positions times layers times chosen experts, summed over the sequences.
MAX_BATCH_GRAMMAR_CHARS = 1 << 28  # Summed over the prompts.
MAX_DECODED_CHARS = 1 << 25  # Of /detokenize, or of `echo` summed over the sequences.
MAX_STOPS = 256
MAX_STOP_CHARS = 1024
MAX_STOP_PATTERNS = 32
MAX_STOP_TOKEN_IDS = 1024
MAX_NAME_CHARS = 1024  # Of a rid or a model's name, which every event of a stream repeats.


def at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise RequestError(f"{name} is {value}, above the limit of {limit}")
