"""A request's sampling parameters, under SGLang's names."""

from typing import Any

from lockstep.frontend import limits
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import SamplerFields

_GRAMMAR_FIELDS = ("json_schema", "regex", "ebnf", "structural_tag")


class SamplingParams(SamplerFields, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to choose tokens and when to stop. At most one of the four grammars may be given.

    It inherits `temperature`, `top_k`, `top_p`, `min_p`, the three penalties and `logit_bias`.
    """

    n: int = 1  # Replies to each prompt.
    max_new_tokens: int | None = 128  # None runs until the context is full; 0 only reads the prompt.
    min_new_tokens: int = 0
    max_thinking_tokens: int | None = None  # After so many tokens of reasoning, the model must answer. -1 is off.
    sampling_seed: int | None = None

    stop: str | list[str] = []  # noqa: RUF012
    stop_regex: str | list[str] = []  # noqa: RUF012
    stop_token_ids: list[int] = []  # noqa: RUF012
    no_stop_trim: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None

    @property
    def thinking_budget(self) -> int | None:
        return None if self.max_thinking_tokens == -1 else self.max_thinking_tokens

    def check_sizes(self) -> None:
        """What can be refused without looking at the prompt."""
        stops = as_list(self.stop)
        patterns = as_list(self.stop_regex)
        limits.at_most("stop: the number of stop strings", len(stops), limits.MAX_STOPS)
        limits.at_most("stop_regex: the number of patterns", len(patterns), limits.MAX_STOP_PATTERNS)
        limits.at_most("stop_token_ids: their number", len(self.stop_token_ids), limits.MAX_STOP_TOKEN_IDS)
        for name, texts in {"stop": stops, "stop_regex": patterns}.items():
            limits.at_most(f"{name}: the length of an entry", max(map(len, texts), default=0), limits.MAX_STOP_CHARS)
            if "" in texts:
                raise RequestError(f"{name} must not hold an empty string")
        if self.thinking_budget is not None and self.thinking_budget < 0:
            raise RequestError(f"max_thinking_tokens must be -1 (off) or at least 0, not {self.thinking_budget}")
        grammars = self.grammars()
        if len(grammars) > 1:
            raise RequestError(f"{' and '.join(grammars)} cannot be combined")

    def grammars(self) -> dict[str, str | dict[str, Any]]:
        """The grammars that were given, by field name."""
        values = {name: getattr(self, name) for name in _GRAMMAR_FIELDS}
        return {name: value for name, value in values.items() if value not in (None, "")}


def as_list(value: str | list[str]) -> list[str]:
    if isinstance(value, list):
        return value
    return [value] if value else []
