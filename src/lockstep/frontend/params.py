"""A request's sampling parameters, under SGLang's names."""

from typing import Any

from msgspec import Struct

from lockstep.frontend import limits
from lockstep.protocol.errors import RequestError


class SamplingParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to choose tokens and when to stop. At most one of the four grammars may be given."""

    max_new_tokens: int | None = 128  # None runs until the context is full; 0 only reads the prompt.
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    sampling_seed: int | None = None

    stop: str | list[str] = []
    stop_regex: str | list[str] = []
    stop_token_ids: list[int] = []
    no_stop_trim: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None

    def check_sizes(self) -> None:
        """What can be refused without looking at the prompt."""
        stops, patterns = as_list(self.stop), as_list(self.stop_regex)
        limits.at_most("the number of stop strings", len(stops), limits.MAX_STOPS)
        limits.at_most("the number of stop_regex patterns", len(patterns), limits.MAX_STOP_PATTERNS)
        limits.at_most("the length of a stop", max(map(len, stops + patterns), default=0), limits.MAX_STOP_CHARS)
        limits.at_most("the number of stop_token_ids", len(self.stop_token_ids), limits.MAX_STOP_TOKEN_IDS)
        if len(grammars := self.grammars()) > 1:
            raise RequestError(f"{' and '.join(grammars)} cannot be combined")

    def grammars(self) -> dict[str, str | dict[str, Any]]:
        kinds = ("json_schema", "regex", "ebnf", "structural_tag")
        return {kind: value for kind in kinds if (value := getattr(self, kind)) not in (None, "")}


def as_list(value: str | list[str]) -> list[str]:
    return value if isinstance(value, list) else [value] if value else []
