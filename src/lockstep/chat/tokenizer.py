"""A checkpoint's `tokenizer.json`, seen as text going in and bytes coming out."""

import codecs
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tokenizers

from lockstep.chat.cutting import TextCutter
from lockstep.protocol.errors import CheckpointError, RequestError
from lockstep.system.hub import has_file, read_file, read_json

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

MAX_UNCUT_BYTES = 1 << 22  # The library needs over a hundred times as much memory to encode them.

_DECODED_IDS = 1 << 13


class Text(NamedTuple):
    """A text, and how to encode it.

    In the modes "opening" and "raw", the spelling of an added token is that token. "opening" also adds the tokens that
    the tokenizer puts around a prompt. In the mode "literal", nothing is an added token.
    """

    text: str
    mode: Literal["opening", "raw", "literal"]


Segment = Text | int  # A prompt is a series of texts and token ids.


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "tokenizer.json"
        if not has_file(self.file):
            raise CheckpointError(f"{folder} has no tokenizer.json; --tokenizer-path can name another folder")
        try:
            self.source = read_file(self.file)  # Kept for grammars, since the file may be replaced later.
            self._tokenizer = tokenizers.Tokenizer.from_buffer(self.source)
        except Exception as error:  # The library raises nothing more specific.
            raise CheckpointError(f"cannot load the tokenizer {self.file}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._literal_tokenizer = tokenizers.Tokenizer(self._tokenizer.model)  # Knows no added tokens.
        self._literal_tokenizer.normalizer = self._tokenizer.normalizer
        self._literal_tokenizer.pre_tokenizer = self._tokenizer.pre_tokenizer

        config_file = folder / "tokenizer_config.json"
        self.config: dict[str, Any] = read_json(config_file) if has_file(config_file) else {}
        self.named_tokens: dict[str, str] = {  # `bos_token`, `eos_token` and the like.
            name: value["content"] if isinstance(value, dict) else value
            for name, value in self.config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_ids: frozenset[int] = frozenset(id for id, token in added.items() if token.special)
        vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.max_token_chars = max(map(len, vocabulary))
        self._bytes = {id: text.encode() for text, id in self.added_tokens.items()}
        self._spell = _spelling(self._tokenizer.decoder, self.file)
        self._cutter = TextCutter(
            _config_of(self._tokenizer.normalizer), _config_of(self._tokenizer.pre_tokenizer), list(added.values())
        )
        bare_ids = self.encode_piece(Text("a", "raw"))
        self._adds_closing_token = self.encode_piece(Text("a", "opening"))[-1:] != bare_ids[-1:]

    def token_id(self, text: str | None) -> int | None:
        """The id of `text`, if it is a single token."""
        id: int | None = self._tokenizer.token_to_id(text) if text else None
        return id

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Raw text, in which the spelling of a special token is that token."""
        return self.encode_segments([Text(text, "opening" if add_special_tokens else "raw")])

    def encode_segments(self, segments: Iterable[Segment]) -> list[int]:
        ids = []
        for piece in self.pieces(segments):
            ids += self.encode_piece(piece)
        return ids

    def pieces(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        """The same prompt, with its long texts cut where that changes no token."""
        for segment in segments:
            if isinstance(segment, int) or (segment.mode == "opening" and self._adds_closing_token):
                yield segment
                continue
            mode = segment.mode
            for text in self._cutter.cut(segment.text):
                yield Text(text, mode)
                if mode == "opening":
                    mode = "raw"

    def encode_piece(self, piece: Segment) -> list[int]:
        if isinstance(piece, int):
            return [piece]
        tokenizer = self._literal_tokenizer if piece.mode == "literal" else self._tokenizer
        add_special_tokens = piece.mode == "opening"
        ids = _encode(tokenizer, piece.text, add_special_tokens)
        # DeepSeek-V3 asks for its first token in tokenizer_config.json alone.
        bos = self.token_id(self.named_tokens.get("bos_token"))
        if add_special_tokens and self.config.get("add_bos_token") and bos is not None and ids[:1] != [bos]:
            ids.insert(0, bos)
        return ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        text: str = self._tokenizer.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]
        return text

    def decode_in_parts(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> Iterator[str]:
        """The text of `decode`, for any number of ids: each part takes little time and memory."""
        if len(ids) <= _DECODED_IDS:
            yield self.decode(ids, skip_special_tokens=skip_special_tokens)
            return
        skipped = self.special_ids if skip_special_tokens else frozenset()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for start in range(0, len(ids), _DECODED_IDS):
            part = ids[start : start + _DECODED_IDS]
            text = decoder.decode(b"".join([self.token_bytes(id) for id in part if id not in skipped]))
            if start == 0 and not self.decode(part, skip_special_tokens=skip_special_tokens).startswith(" "):
                text = text.removeprefix(" ")  # A sentence-piece decoder drops the space before the first word.
            yield text
        yield decoder.decode(b"", final=True)

    def token_bytes(self, id: int) -> bytes:
        """Empty for the ids that pad a model's vocabulary beyond the tokenizer's."""
        if id not in self._bytes:
            self._bytes[id] = self._spell(self._tokenizer.id_to_token(id) or "")
        return self._bytes[id]

    def token_text(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="replace")


class Detokenizer:
    """Text from tokens, one at a time. It holds back only the bytes of an unfinished character.

    Without a tokenizer, no token has any text.
    """

    def __init__(self, tokenizer: Tokenizer | None, skipped: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, id: int) -> str:
        if self._tokenizer is None or id in self._skipped:
            return ""
        return self._decoder.decode(self._tokenizer.token_bytes(id))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


def to_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError as error:
        raise RequestError("the text is not valid Unicode") from error


def _encode(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    num_bytes = len(to_utf8(text))
    if num_bytes > MAX_UNCUT_BYTES:
        raise RequestError(
            f"the text has {num_bytes} bytes that can only be tokenised at once, above the limit of {MAX_UNCUT_BYTES}"
        )
    # The batch form is the one that releases the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def _config_of(stage: Any) -> dict[str, Any] | None:
    """A normalizer, pre-tokenizer or decoder, as tokenizer.json has it."""
    return None if stage is None else dict(json.loads(stage.__getstate__()))


def _spelling(decoder: Any, file: Path) -> Callable[[str], bytes]:
    """The function that gives the bytes of a token from its entry in the vocabulary."""
    config = _config_of(decoder) or {"type": "none"}
    kinds = {step["type"] for step in config.get("decoders", [config])}
    if "ByteLevel" in kinds:
        return _byte_level
    if kinds <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        return _sentence_piece
    raise CheckpointError(f"{file}: the decoder {', '.join(sorted(kinds))} is not supported")


def _byte_level(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF_CHAR[char] for char in token)
    except KeyError:  # Written into the vocabulary by hand, as itself.
        return token.encode()


def _sentence_piece(token: str) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace("▁", " ").encode()
