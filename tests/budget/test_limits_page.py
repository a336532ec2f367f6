import re
from pathlib import Path

from lockstep.chat import grammar, grammar_checker, stops, tokenizer
from lockstep.chat.formats import escaping
from lockstep.frontend import limits
from lockstep.frontend.text import FrontendSettings
from lockstep.protocol import messages
from lockstep.server import body, connections


def test_the_page_of_limits_is_current():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    stated = [int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+) \|", page)]
    modules = (messages, limits, grammar, grammar_checker, stops, tokenizer, body, connections)
    coded = [value for module in modules for name, value in vars(module).items() if name.startswith("MAX_")]
    assert sorted(stated) == sorted([*coded, escaping.MAX_ESCAPED_TOKENS, FrontendSettings().max_queued_requests])
