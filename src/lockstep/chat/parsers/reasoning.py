"""Reads the thinking block that may open a reply."""

from collections.abc import Mapping
from dataclasses import dataclass

from lockstep.chat.formats import ThinkState
from lockstep.chat.formats.markers import THINK, THINK_END
from lockstep.chat.parsers.scanner import Reading, Scanner


@dataclass(frozen=True)
class ReasoningFormat:
    thinks_unasked: bool = False  # The model reasons where the prompt leaves it undecided...
    may_omit_tag: bool = False  # ...and may do so without writing the opening tag.
    pads_tags: bool = False  # Newlines after either tag are markup.

    tokens = (THINK, THINK_END)  # The detokeniser must keep these.
    end_token = THINK_END

    def expects_reasoning(self, state: ThinkState) -> bool:
        """Whether the reply will start with reasoning, so that a grammar has to wait for `end_token`."""
        return state == "open" or (state == "undecided" and self.thinks_unasked)

    def starts_inside(self, state: ThinkState) -> bool:
        """Whether the reply is reasoning from its first character, even without an opening tag."""
        return state == "open" or (self.may_omit_tag and self.expects_reasoning(state))

    def read_opening(self, scanner: Scanner, state: ThinkState) -> Reading[bool]:
        """Read the opening tag, if there is one. Returns whether reasoning follows."""
        spaces: list[str] = []
        yield from scanner.spaces(spaces.append)
        if (yield from scanner.accept(THINK)):
            yield from self.skip_padding(scanner)
            return True
        scanner.put_back("".join(spaces))
        return self.starts_inside(state)

    def skip_padding(self, scanner: Scanner) -> Reading[None]:
        while self.pads_tags and (yield from scanner.accept("\n")):
            pass


# By `--reasoning-parser` name.
REASONING_PARSERS: Mapping[str, ReasoningFormat] = {
    "deepseek-r1": ReasoningFormat(thinks_unasked=True, may_omit_tag=True, pads_tags=True),
    "deepseek-v3": ReasoningFormat(),
    "deepseek-v4": ReasoningFormat(),
    "deepseek-v41": ReasoningFormat(),
    "qwen3": ReasoningFormat(thinks_unasked=True, pads_tags=True),
}
