"""What parsers produce: the parts of a reply, and the writer that collects them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lockstep.chat import schemas, validation
from lockstep.chat.formats import Tool
from lockstep.chat.formats.fields import parse_json, to_json
from lockstep.chat.parsers.arguments import ArgumentsFilter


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


@dataclass(frozen=True)
class _UncheckedCall:
    name: str
    arguments: list[str]


class Writer:
    """Takes a parser's output. With `single_call`, it takes nothing after the first call has closed.

    A grammar keeps calls to the `allowed` tools and to strict schemas, but only from the format's `marker` on. A call
    that no grammar has bound is checked here instead. If it breaks either promise, it becomes content.
    """

    def __init__(
        self, tools: Sequence[Tool], marker: str, *, allowed: Collection[str] | None, single_call: bool
    ) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.marker = marker
        self.marker_binds = True  # It does not within reasoning.
        self.num_calls = 0
        self.num_closed_calls = 0
        self.has_content = False  # Other than white space.
        self._allowed = allowed
        self._single_call = single_call
        self._num_backticks = 0
        self._parameters: dict[str, Mapping[str, Any]] = {}
        self._filter: ArgumentsFilter | None = None
        self._unchecked: _UncheckedCall | None = None
        self._deltas: list[Delta] = []

    @property
    def is_in_code(self) -> bool:
        """Whether the content so far has opened Markdown code and not closed it."""
        return self._num_backticks % 2 == 1

    def parameters(self, name: str) -> Mapping[str, Any]:
        """The schema of each parameter of a tool."""
        if name not in self._parameters:
            self._parameters[name] = schemas.declared_parameters(self.tools[name].parameters)
        return self._parameters[name]

    def reasoning(self, text: str) -> None:
        self._deltas.append(Delta(reasoning=text))

    def content(self, text: str) -> None:
        if text and not self._is_finished:
            self.has_content = self.has_content or not text.isspace()
            self._num_backticks += text.count("`")
            self._deltas.append(Delta(content=text))

    def call(self, name: str, *, follows_marker: bool) -> None:
        if self._is_finished:
            return
        tool = self.tools.get(name)
        is_bound = follows_marker and self.marker_binds
        if not is_bound and (not self._is_allowed(name) or (tool and tool.strict)):
            self._unchecked = _UncheckedCall(name, [])
        else:
            self._add_call(name)
        self._filter = ArgumentsFilter(tool, self.parameters(name) if tool else {})

    def arguments(self, text: str) -> None:
        if self._filter:
            self._add_arguments(self._filter.push(text))

    def close_call(self) -> None:
        self._end_call(is_closed=True)
        self.num_closed_calls = self.num_calls

    def flush(self) -> None:
        """Release whatever is held back of a call that was cut short."""
        self._end_call(is_closed=False)

    def take(self) -> Delta:
        """All that was written since the last time."""
        delta = Delta.join(self._deltas)
        self._deltas.clear()
        return delta

    @property
    def _is_finished(self) -> bool:
        return self._single_call and self.num_closed_calls > 0

    def _is_allowed(self, name: str) -> bool:
        return self._allowed is None or name in self._allowed

    def _end_call(self, *, is_closed: bool) -> None:
        if self._filter:
            self._add_arguments(self._filter.finish())
        self._filter = None
        call = self._unchecked
        if call is None:
            return
        self._unchecked = None
        arguments = "".join(call.arguments)
        if self._is_allowed(call.name) and (not is_closed or self._fits(call.name, arguments)):
            self._add_call(call.name)
            self._add_arguments(arguments)
        elif is_closed:
            self.content(f'{{"name": {to_json(call.name)}, "arguments": {arguments}}}')

    def _fits(self, name: str, arguments: str) -> bool:
        return validation.fits(parse_json(arguments), self.tools[name].parameters)

    def _add_call(self, name: str) -> None:
        self._deltas.append(Delta(calls=(CallDelta(self.num_calls, name, ""),)))
        self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if self._unchecked:
            self._unchecked.arguments.append(text)
        elif text:
            self._deltas.append(Delta(calls=(CallDelta(self.num_calls - 1, None, text),)))
