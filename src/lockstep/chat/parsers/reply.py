"""What parsers produce: the parts of a reply, and the writer that collects them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class CallDelta:
    index: int  # Calls are numbered from 0 and come one after another.
    name: str | None  # Set in a call's first delta only.
    arguments: str  # The next part of the JSON text.


@dataclass(frozen=True)
class Delta:
    """The part of a reply that some text completed. It is false when empty, and has one entry at most per call."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[CallDelta, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)

    @classmethod
    def join(cls, deltas: Iterable["Delta"]) -> Self:
        """The sum of consecutive deltas."""
        reasoning = []
        content = []
        calls: dict[int, list[CallDelta]] = {}
        for delta in deltas:
            reasoning.append(delta.reasoning)
            content.append(delta.content)
            for call in delta.calls:
                calls.setdefault(call.index, []).append(call)
        joined = []
        for index, parts in calls.items():
            joined.append(CallDelta(index, parts[0].name, "".join(part.arguments for part in parts)))
        return cls("".join(reasoning), "".join(content), tuple(joined))


@dataclass
class Writer:
    """Takes a parser's output.

    Text that looks like markup is *held* until the parser knows. Then it is either dropped as markup or released as
    content, so nothing else can go missing.
    """

    num_calls: int = 0
    num_closed_calls: int = 0
    in_reasoning: bool = False
    _deltas: list[Delta] = field(default_factory=list)
    _held: list[str] = field(default_factory=list)

    def reasoning(self, text: str) -> None:
        self._deltas.append(Delta(reasoning=text))

    def content(self, text: str) -> None:
        self._deltas.append(Delta(content=text))

    def call(self, name: str) -> None:
        """Start a call. What is held was its markup."""
        self.drop()
        self._deltas.append(Delta(calls=(CallDelta(self.num_calls, name, ""),)))
        self.num_calls += 1

    def arguments(self, text: str) -> None:
        if text:
            self._deltas.append(Delta(calls=(CallDelta(self.num_calls - 1, None, text),)))

    def hold(self, text: str) -> None:
        self._held.append(text)

    def drop(self) -> None:
        self._held.clear()

    def release(self) -> None:
        self.content("".join(self._held))
        self.drop()

    def take(self) -> Delta:
        """All that was written since the last time."""
        delta = Delta.join(self._deltas)
        self._deltas.clear()
        return delta
