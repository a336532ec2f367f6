"""What all tool-call formats share: a block of calls among the content, read by a parser or forced by a grammar."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.chat.formats import Tool
from lockstep.chat.formats.tools import TOOL_NAME
from lockstep.chat.parsers.lark import LarkBuilder
from lockstep.chat.parsers.reply import Writer
from lockstep.chat.parsers.scanner import Reading, Scanner
from lockstep.protocol.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    tokens: tuple[str, ...]  # The markers that are single tokens. The detokeniser must keep them.
    block: str = ""  # Opens a group of calls, in formats that have groups.
    block_end: str = ""
    call: str  # Opens a call.
    padding: str = ""  # What the model writes just inside `block` and `block_end`.
    separator: str  # What it writes between calls.
    # Reads on from `call`. Returns False, with all that it read still held, if that was no call after all.
    read_call: Callable[[Scanner, Writer], Reading[bool]]
    # The Lark expression of one call of a tool, from `call` on.
    call_rule: Callable[[LarkBuilder, Tool], str]

    def read(self, scanner: Scanner, out: Writer) -> Reading[None]:
        """Read content and calls to the end of the text. A call counts even if its block was never opened."""
        openers = [gap + marker for marker in (self.block, self.call) if marker for gap in ("\n\n", "\n", "")]
        while True:
            marker = yield from scanner.until(out.content, *openers)
            if not marker:
                return
            out.hold(marker)
            if not marker.endswith(self.call):
                marker = yield from hold_next(scanner, out, self.call)
            if marker:
                yield from self._read_calls(scanner, out)
            out.release()

    def _read_calls(self, scanner: Scanner, out: Writer) -> Reading[None]:
        """Read on from a call's opener, for as long as one call follows another."""
        followers = [marker for marker in (self.call, self.block_end) if marker]
        while (yield from self.read_call(scanner, out)):
            out.num_closed_calls += 1
            marker = yield from hold_next(scanner, out, *followers)
            if marker == self.call:
                continue
            if marker:  # The block's end.
                out.drop()
            return

    def grammar(
        self,
        tools: Sequence[Tool],
        token_id: Callable[[str], int | None],
        *,
        name: str | None = None,
        parallel: bool = True,
    ) -> str:
        """An llguidance grammar that forces calls, which `read` parses into arguments that fit their schemas.

        It allows the tool `name`, or any of `tools`; one call, or with `parallel` one or more. `token_id` looks a
        marker up in the vocabulary. Raises RequestError if there is no such tool. Whether llguidance supports the
        schemas shows only when it compiles the grammar.
        """
        allowed = [tool for tool in tools if name in (None, tool.name)]
        if not allowed:
            raise RequestError(f"tool_choice names {name!r}, which is not in tools" if name else "tools is empty")
        ids = {token: token_id(token) for token in self.tokens}
        lark = LarkBuilder({token: found for token, found in ids.items() if found is not None})
        call = lark.rule(" | ".join(self.call_rule(lark, tool) for tool in allowed))
        more = f"({lark.text(self.separator)} {call})*" if parallel else ""
        opening = lark.text(self.block + self.padding)
        # As one literal, these would take the separator and the next call's "<" with them: the lexer never backs up.
        closing = f"{lark.text(self.padding)} {lark.text(self.block_end)}"
        return lark.source(rf"/\n\n?/? {opening} {call} {more} {closing}")


def hold_next(scanner: Scanner, out: Writer, *markers: str) -> Reading[str]:
    """Hold white space and then one of `markers`. Returns that marker, or "" if something else comes."""
    yield from scanner.spaces(out.hold)
    marker = yield from scanner.accept(*markers)
    out.hold(marker)
    return marker


def hold_until(scanner: Scanner, out: Writer, *markers: str) -> Reading[tuple[str, str]]:
    """Hold text up to and with the first of `markers`. Returns the text and the marker."""
    parts: list[str] = []
    marker = yield from scanner.until(parts.append, *markers)
    text = "".join(parts)
    out.hold(text + marker)
    return text, marker


def start_call(scanner: Scanner, out: Writer, end: str) -> Reading[bool]:
    """Read a tool's name and the marker `end`, and start a call if both are there."""
    name, marker = yield from hold_until(scanner, out, *dict.fromkeys((end, "\n")))
    if marker != end or not TOOL_NAME.fullmatch(name):
        return False
    out.call(name)
    return True
