import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from lockstep.chat import tokenizer as module
from lockstep.chat.tokenizer import Detokenizer, Tokenizer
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


@given(st.lists(st.integers(0, TOY.size + 5)), st.booleans())
def test_any_tokens_in_parts_give_the_librarys_text(ids, skip):
    with mock.patch.object(module, "_DECODED_IDS", 3):
        assert "".join(TOY.decode_in_parts(ids, skip_special_tokens=skip)) == TOY.decode(ids, skip_special_tokens=skip)


def test_errors(tmp_path):
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)
    with pytest.raises(RequestError, match="Unicode"):
        TOY.encode("\ud800")
