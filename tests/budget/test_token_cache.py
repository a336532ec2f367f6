"""Tokenising in pieces, with and without the cache, against the library on the whole text."""

import asyncio
import json
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.chat import cutting
from lockstep.chat.dialect import ChatSettings, Dialect
from lockstep.chat.tokenizer import MAX_UNCUT_BYTES, Text, Tokenizer
from lockstep.frontend.text import TextModel
from lockstep.frontend.token_cache import TokenCache
from lockstep.gguf.splitting import DEEPSEEK_PATTERNS, LLAMA_PATTERN, QWEN_PATTERN
from lockstep.protocol.errors import RequestError
from tests.server.process import V4

TOY = Tokenizer(Path(V4))
SENTENCE = "The lantern swung, and 12 moths followed it.\n"
# What a cut could go wrong beside: contractions, runs of spaces and digits, combining marks, and added tokens.
FRAGMENTS = [
    *"aZ9я北ぁ가कا ,.:;\"()，。\n\r\t'-_<｜>²\u0301\u0338\u1161\u11a8\u093e🙂",
    *("'s", "'ll", "  ", "\n\n", "1234", " the", "self.price", "a b", "b.c", "<think>", "<｜User｜>", "<|im_end|>"),
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=40).map("".join)


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def byte_level(**options):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False} | options


def splitting(*steps):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": list(steps)}}


def with_token(content, **options):
    token = {"id": TOY.size, "content": content, "special": False, "normalized": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    return {"added_tokens": [*json.loads(TOY.source)["added_tokens"], token | flags | options]}


CUTTABLE = {
    "toy": {},
    "deepseek": splitting(*map(split, DEEPSEEK_PATTERNS), byte_level())
    | {"normalizer": {"type": "Sequence", "normalizers": []}},
    "llama": splitting(split(LLAMA_PATTERN), byte_level()),
    "qwen": splitting(split(QWEN_PATTERN), byte_level()) | {"normalizer": {"type": "NFC"}},
    "digits": splitting({"type": "Digits", "individual_digits": False}, byte_level(use_regex=True)),
    "a token with a space": with_token("a b"),
}
UNCUTTABLE = {
    "prefix space": splitting(byte_level(use_regex=True, add_prefix_space=True)),
    "no words": splitting(byte_level()),
    "another pattern": splitting(split(r"\w+ ?"), byte_level()),
    "another normalizer": {"normalizer": {"type": "Prepend", "prepend": "a"}},
    "a token that strips": with_token("<a", rstrip=True),
    "a closing token": {"post_processor": {"type": "BertProcessing", "sep": ["b", 1], "cls": ["a", 0]}},
}


def variant(folder, changes):
    (folder / "tokenizer.json").write_text(json.dumps(json.loads(TOY.source) | changes))
    return Tokenizer(folder)


def cache_for(tokenizer, capacity_bytes=1 << 24):
    dialect = Dialect(ChatSettings(chat_template="deepseek-v4"), {}, tokenizer)
    return TokenCache(TextModel((), {}, dialect), capacity_bytes), dialect


def check_every_cut(tokenizer, num_examples):
    library = tokenizers.Tokenizer.from_buffer(tokenizer.source)
    cache, _ = cache_for(tokenizer, capacity_bytes=1 << 14)

    def words(text):
        text = library.normalizer.normalize_str(text) if library.normalizer else text
        return [word for word, _ in library.pre_tokenizer.pre_tokenize_str(text)]

    @given(TEXTS, st.sampled_from(["opening", "raw"]))
    @settings(max_examples=num_examples, deadline=None)
    def check(text, mode):
        with mock.patch.object(cutting, "PIECE_CHARS", 1):
            ids = cache.encode_blocking([Text(text, mode)], "")
            pieces = list(tokenizer.pieces([Text(text, mode)]))
        assert ids == library.encode(text, add_special_tokens=mode == "opening").ids
        # Equal words give equal tokens under any vocabulary, not just this one.
        assert [word for piece in pieces for word in words(piece.text)] == words(text)

    check()


@pytest.mark.parametrize("name", CUTTABLE)
def test_pieces_have_the_tokens_of_the_whole_text(tmp_path, name):
    tokenizer = variant(tmp_path, CUTTABLE[name])
    assert len(list(tokenizer.pieces([Text(SENTENCE * 1000, "opening")]))) > 1
    check_every_cut(tokenizer, 100)


@pytest.mark.hub
def test_so_do_those_of_a_real_tokenizer():
    from huggingface_hub import hf_hub_download

    tokenizer = Tokenizer(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).parent)
    assert len(list(tokenizer.pieces([Text(SENTENCE * 1000, "opening")]))) > 1
    check_every_cut(tokenizer, 300)


@pytest.mark.parametrize("name", UNCUTTABLE)
def test_a_tokenizer_that_might_look_across_a_cut_gets_the_text_whole(tmp_path, name):
    whole = [Text(SENTENCE * 1000, "opening")]
    assert list(variant(tmp_path, UNCUTTABLE[name]).pieces(whole)) == whole


@pytest.fixture
def tokenised():
    """The number of characters that have reached the library since the last call."""
    with mock.patch.object(TOY, "encode_piece", wraps=TOY.encode_piece) as encode_piece:

        def count():
            num_chars = sum(len(call.args[0].text) for call in encode_piece.call_args_list)
            encode_piece.reset_mock()
            return num_chars

        yield count


@pytest.mark.parametrize("aside", ["", "<think>"], ids=["plain", "with a token's spelling"])
def test_a_turn_tokenises_only_what_is_new_and_only_for_its_own_salt(tokenised, aside):
    cache, dialect = cache_for(TOY)
    messages = []
    for turn in range(21):
        content = "".join(f"{turn}.{line} {SENTENCE}" for line in range(100))
        messages.append({"role": "assistant" if turn % 2 else "user", "content": aside + content})
    earlier, later = (dialect.render(dialect.read(some)) for some in (messages[:-2], messages))

    asyncio.run(cache.encode(dialect.segments(earlier), "ours"))
    tokenised()
    ids = asyncio.run(cache.encode(dialect.segments(later), "ours"))
    assert tokenised() < later.num_chars - earlier.num_chars + 2 * cutting.PIECE_CHARS
    assert asyncio.run(cache.encode(dialect.segments(later), "theirs")) == ids
    assert tokenised() > 0.99 * later.num_chars
    with mock.patch.object(cutting, "PIECE_CHARS", later.num_chars):
        assert ids == dialect.tokenize(later)


def test_the_cache_drops_the_piece_that_was_used_longest_ago(tokenised):
    cache, _ = cache_for(TOY, capacity_bytes=600)  # Two short pieces.
    for text, is_cached in zip("abacab", [False, False, True, False, True, False], strict=True):
        cache.encode_blocking([Text(text, "raw")], "")
        assert tokenised() == (0 if is_cached else 1)


def test_a_text_that_is_far_too_long_is_not_read_to_its_end(tokenised):
    cache, _ = cache_for(TOY)
    text = "".join(f"{line} {SENTENCE}" for line in range(50_000))
    assert len(asyncio.run(cache.encode([Text(text, "raw")], "", max_tokens=1000))) > 1000
    assert tokenised() < 100_000


def test_a_hang_up_ends_the_work_on_a_long_text(tokenised):
    cache, _ = cache_for(TOY)
    text = "".join(f"{line} {SENTENCE}" for line in range(50_000))

    async def hang_up():
        encoding = asyncio.create_task(cache.encode([Text(text, "raw")], ""))
        await asyncio.sleep(0)
        encoding.cancel()

    asyncio.run(hang_up())  # It waits for its threads.
    assert tokenised() < 100_000


def test_a_text_with_nowhere_to_cut_is_limited():
    with pytest.raises(RequestError, match=f"limit of {MAX_UNCUT_BYTES}"):
        TOY.encode(SENTENCE + "北" * (MAX_UNCUT_BYTES // 3 + 1))
