"""Errors in the client's words.

The message of an error about one field begins with that field, under the name that `SamplingParams` or `/generate` has
for it. A protocol that calls it something else passes its own names with each request.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from lockstep.protocol.errors import LockstepError, RequestError

FieldNames = Mapping[str, str]  # The client's names by ours, where they differ.

# A message's first word, and any other name with an underscore that is not quoted or part of a path.
_FIELD_NAME = re.compile(r"""^\w+|(?<![\w.'"`])\w+_\w+""")
_LEADING_PATH = re.compile(r"\w+(?:\.\w+|\[\d+\])*")
_DECODER_PATH = re.compile(r" - at (?:`key` in )?`\$\.(.+)`$|^Object missing required field `(\w+)`$")


def rename_fields(error: LockstepError, names: FieldNames) -> None:
    if isinstance(error, RequestError):
        error.args = (_FIELD_NAME.sub(lambda word: names.get(word[0], word[0]), str(error)),)


@contextmanager
def errors_naming(names: FieldNames) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        rename_fields(error, names)
        raise


def field_of(error: LockstepError, fields: Collection[str]) -> str | None:
    """The path that an error is about, such as `messages[2].role`, if that lies within one of `fields`."""
    if not isinstance(error, RequestError):
        return None
    message = str(error)
    if decoder_error := _DECODER_PATH.search(message):
        message = decoder_error[1] or decoder_error[2]
    path = _LEADING_PATH.match(message)
    if path and re.split(r"[.\[]", path[0])[0] in fields:
        return path[0]
    return None
