"""Recognises a DSML tag in any release's spelling, and when it is misspelt, cut short or oddly quoted."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from lockstep.chat.formats.markers import DSML, JSON_VALUE, RAW_VALUE, V4_TAGS, V32_TAGS, V41_TAGS, DsmlTags
from lockstep.chat.parsers.scanner import Reading, Scanner, shared_length
from lockstep.chat.parsers.spelling import NAME
from lockstep.chat.parsers.tags import Role, Tag, Vocabulary, closest_name, lex_stump

_ROLES: Mapping[str, Role] = {
    "toolcalls": Role.BLOCK,
    "functioncalls": Role.BLOCK,
    "calls": Role.BLOCK,
    "invoke": Role.CALL,
    "parameter": Role.PARAMETER,
}
TAG_STARTS = (f"<{DSML}", f"</{DSML}")

# The most that may belong to a tag up to the end of its first word, and from the start of that word.
_HEAD_WINDOW = re.compile(r"[</｜| ]{0,8}(?:[\w:▁-]{0,32}[｜|/ ]{0,5}){0,3}")
_HEAD = re.compile(
    r"""
    (?P<bracket><?) [ /]*
    (?P<marker> \w? [｜|]+ [/\w ]{2,7} [｜|]+ | [｜|]* [ ]? (?i:dsml) [｜|:]* )?
    [ /]* (?P<word>[\w▁-]*)
    """,
    re.VERBOSE,
)
_REST_WINDOW = re.compile(r'[\w▁-]{0,64}(?: name="[^"\n｜]{0,256}"?)?[^<>]{0,256}')
_ATTRIBUTE = re.compile(
    r"""
    [\s,]*+ (?P<key>[\w-]*+) \s*+ (?P<equals>[=:]++ \s*+)?
    (?:
        (?P<quoted> "[^"\n]*+(?<!=)" | '[^'\n]*+(?<!=)' | “[^”\n]*+” )
      | (?(equals)|(?!)) \\?["'“”]* (?P<unquoted>[^\s"'“”<>\\]*?) (?: \\?["'“”]++ | (?=[\s<>\\]|/>|\Z) )
    )
    | [ \t]++ [\w-]++
    """,
    re.VERBOSE,
)
_CUT_NAME = re.compile(r' name="(?:(?P<whole>[^"\n<>]*)"(?= s|\s|\Z)|(?P<start>[\w.-]*)(?P<quote>"?))')
_TAG_END = re.compile(r"""[\s"'｜]*+(?P<slash>/?)\s*+>""")


def _tags_of(release: DsmlTags) -> Iterator[Tag]:
    marked = partial(Tag, is_marked=True)
    yield marked(Role.BLOCK, release.block)
    yield marked(Role.BLOCK, release.block_end, closes=True)
    yield marked(Role.CALL, f'{release.invoke}{NAME}">')
    yield marked(Role.CALL, f'{release.invoke}{NAME}"/>', closes_itself=True)
    yield marked(Role.CALL, release.invoke_end, closes=True)
    yield marked(Role.PARAMETER, release.parameter + NAME + RAW_VALUE, is_string=True)
    yield marked(Role.PARAMETER, release.parameter + NAME + JSON_VALUE, is_string=False)
    yield marked(Role.PARAMETER, release.parameter_end, closes=True)


VOCABULARY = Vocabulary(
    [tag for release in (V4_TAGS, V32_TAGS, V41_TAGS) for tag in _tags_of(release)],
    starts=("<", "｜", "/｜", "/<｜", "DSML｜"),
)


def lex_dsml(scanner: Scanner, open_key: str | None) -> Reading[Tag | None]:
    """`open_key` is that of the parameter that is being read, which a model may close by that name."""
    window, next_char = yield from scanner.window(_HEAD_WINDOW)
    head = _HEAD.match(window)
    assert head is not None
    is_marked = DSML in head[0]
    closes = "/" in head[0]
    role = Role.PARAMETER if closes and head["word"] == open_key else _role(head["word"], is_marked)
    looks_like_tag = role is not Role.UNKNOWN and bool(head["marker"] or head["bracket"])
    if not (is_marked or looks_like_tag):
        return lex_stump(scanner, window + next_char, TAG_STARTS)

    text = scanner.take(head.start("word"))
    tag = Tag(role, text, closes=closes, is_marked=is_marked)
    word = head["word"]
    window, next_char = yield from scanner.window(_REST_WINDOW)
    rest = (window + next_char).removeprefix(word)
    length, tag = _read_whole(tag, word, rest) or _read_cut(tag, word, rest)
    return replace(tag, text=text + scanner.take(length))


def _role(word: str, is_marked: bool) -> Role:
    """After the DSML token, one letter is enough to tell a tag by."""
    name = closest_name(word, tuple(_ROLES))
    letters = word.lower().replace("_", "")
    if name is None and len(letters) >= (1 if is_marked else 4):
        name = next((name for name in _ROLES if name.startswith(letters)), None)
    return _ROLES[name] if name else Role.UNKNOWN


def _read_whole(tag: Tag, word: str, rest: str) -> tuple[int, Tag] | None:
    """Reads the attributes in `rest`, up to the closing bracket. Returns the length from the start of `word`, too."""
    values: dict[str, str] = {}
    position = 0
    while not (end := _TAG_END.match(rest, position)):
        attribute = _ATTRIBUTE.match(rest, position)
        if attribute is None:
            # After a parameter's opening tag that is cut short, what is no attribute is the value.
            may_have_value = tag.role in (Role.PARAMETER, Role.UNKNOWN) and not tag.closes
            if may_have_value or not tag.is_marked or rest[position : position + 1] in ("", "\r", "\n", "{", "<"):
                return None
            position += 1
            continue
        position = attribute.end()
        if attribute["key"] is not None:
            values.setdefault(closest_name(attribute["key"], ("name", "string", "value")) or "", _value(attribute))

    name = values.get("name")
    if name is None and not tag.closes:  # It may have lost its key, or stand in place of the tag's own word.
        name = values.get("", word if tag.role is Role.UNKNOWN and word else None)
    string = values.get("string", "")
    is_string = {"true": True, "false": False}.get(string.strip().lower())
    return len(word) + end.end(), replace(
        tag,
        name=name,
        is_string=is_string,
        value=values.get("value", string if is_string is None else ""),
        closes_itself=bool(end["slash"]),
    )


def _read_cut(tag: Tag, word: str, rest: str) -> tuple[int, Tag]:
    """A tag without its bracket ends where the text stops going on as the tag would. A value may follow at once."""
    tag = replace(tag, is_whole=False)
    name = None if tag.closes else _CUT_NAME.match(rest)
    if name is None:
        is_word_whole = tag.closes or rest[:1] in ("", "\r", "\n")
        length = shared_length(word + rest, ['parameter name="', 'invoke name="'])
        return max(length, len(word)) if is_word_whole else length, tag
    if name["whole"] is None and not name["quote"]:
        return len(word) + name.end(), replace(tag, name=name["start"], name_is_cut=True)
    after_name = rest[name.end() :]
    length = shared_length(after_name, [' string="true"', ' string="false"']) if tag.role is Role.PARAMETER else 0
    is_string = {"t": True, "f": False}.get(after_name[:length].partition('"')[2][:1])
    return len(word) + name.end() + length, replace(tag, name=name["whole"] or name["start"], is_string=is_string)


def _value(attribute: re.Match[str]) -> str:
    return str(attribute["quoted"][1:-1] if attribute["quoted"] else attribute["unquoted"])
