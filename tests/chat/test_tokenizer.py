import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from lockstep.chat import tokenizer as module
from lockstep.chat.tokenizer import SAMPLE_CHARS, Detokenizer, Tokenizer
from lockstep.protocol.errors import CheckpointError, RequestError
from tests.server.process import V3

TOY = Tokenizer(Path(V3))


def one_by_one(tokenizer, ids, skipped=()):
    detokenizer = Detokenizer(tokenizer, skipped)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@given(st.lists(st.integers(0, TOY.size + 5)), st.booleans())
def test_any_tokens_one_by_one_give_the_librarys_text(ids, skip):
    pieces = one_by_one(TOY, ids, TOY.special_ids if skip else ())
    assert "".join(pieces) == TOY.decode(ids, skip_special_tokens=skip)


@given(st.text())
def test_a_split_character_is_held_until_it_is_whole(text):
    assert "".join(one_by_one(TOY, TOY.encode(text), TOY.special_ids)) == text


def test_sentence_pieces_keep_their_spaces_and_join_their_bytes(tmp_path):
    vocabulary = {"▁a": 0, "b": 1, "<0xE5>": 2, "<0x8C>": 3, "<0x97>": 4}
    built = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    built.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    built.save(str(tmp_path / "tokenizer.json"))
    assert one_by_one(Tokenizer(tmp_path), range(5)) == [" a", "b", "", "", "北", ""]

    built.decoder = decoders.WordPiece()
    built.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(CheckpointError, match="WordPiece"):
        Tokenizer(tmp_path)


def test_the_first_token_is_added_once_whichever_file_asks_for_it(tmp_path):
    spec = json.loads(TOY.file.read_text()) | {"post_processor": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    bare = Tokenizer(tmp_path).encode("hi")
    shutil.copy(Path(V3) / "tokenizer_config.json", tmp_path)
    assert Tokenizer(tmp_path).encode("hi") == TOY.encode("hi") == [0, *bare]


@pytest.mark.parametrize("unit", ["the lantern ", " ", "北京🙂", "<｜begin▁of▁sentence｜>"])
def test_a_text_that_just_fits_never_exceeds(unit):
    text = unit * (3 * SAMPLE_CHARS // len(unit))
    num_tokens = len(TOY.encode(text, add_special_tokens=False))
    assert not TOY.exceeds(text, num_tokens)
    assert TOY.exceeds(text, num_tokens // 4)


def test_a_text_that_is_far_too_long_is_not_read_to_its_end(monkeypatch):
    read, encode = [], module._encode

    def record_and_encode(tokenizer, text, add_special_tokens):
        read.append(text)
        return encode(tokenizer, text, add_special_tokens)

    monkeypatch.setattr(module, "_encode", record_and_encode)
    text, limit = "q" * (20 * SAMPLE_CHARS), 2 * SAMPLE_CHARS
    assert len(text) < limit * TOY.max_token_chars  # Or the longest token alone would decide.
    assert TOY.exceeds(text, limit)
    assert sum(map(len, read)) == 3 * SAMPLE_CHARS


def test_errors(tmp_path):
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)
    with pytest.raises(RequestError, match="Unicode"):
        TOY.encode("\ud800")
