"""The many ways in which clients switch thinking on, say how hard to think, and limit it."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

# SGLang's clients name a budget's processor by the hex of its pickle. That is only searched here, and never loaded.
_BUDGET_PROCESSOR = b"ThinkingBudgetLogitProcessor".hex()


class Reasoning(Struct):
    """OpenRouter's object, which SGLang also reads."""

    effort: str | int | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool | None = False


class CustomParams(Struct, forbid_unknown_fields=True):
    """The arguments of SGLang's logit processors. Only the thinking budget is built in."""

    thinking_budget: int | None = None


def without_budget_processor(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A body without the `custom_logit_processor` that asks for what the engine does by itself."""
    processor = fields.get("custom_logit_processor")
    if isinstance(processor, str) and _BUDGET_PROCESSOR in processor:
        return {**fields, "custom_logit_processor": None}
    return dict(fields)


def lowest_budget(budgets: Mapping[str, int | None]) -> tuple[str, int] | None:
    """Of the budgets that a request gives, by field, the one that keeps within them all. -1 stands for none."""
    given = [(field, budget) for field, budget in budgets.items() if budget is not None and budget != -1]
    return min(given, key=lambda entry: entry[1], default=None)
