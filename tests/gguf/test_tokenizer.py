"""Tokenizers that are rebuilt from a file's vocabulary."""

import json
import os
from pathlib import Path

import pytest

from lockstep.chat.tokenizer import Tokenizer
from lockstep.frontend.text import FrontendSettings, load_text_model
from lockstep.protocol.errors import CheckpointError
from lockstep.protocol.settings import Settings
from tests.engine.driving import TOYS
from tests.gguf import files
from tests.gguf.files import Contents, read

TEXTS = [
    *(json.loads(line)["prompt"] for line in (TOYS / "prompts.jsonl").read_text(encoding="utf-8").splitlines()),
    "  two spaces,\ttabs\r\n and   123456 digits, it's  😀 中文 e\u0301",
    "<｜User｜>hello<｜Assistant｜><think>a</think>｜DSML｜<｜end▁of▁sentence｜>",
]
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP_SOURCE", "/nonexistent"))


def text_model(path, **settings):
    return load_text_model(Settings(model_path=str(path), **settings), FrontendSettings())


@pytest.mark.parametrize(("path", "toy"), [(files.V4, "deepseek-v4"), (files.V3, "deepseek-v3")])
def test_it_equals_the_original(path, toy):
    ours = text_model(path)
    original = text_model(TOYS / toy)
    assert ours.eos_ids == original.eos_ids
    assert ours.dialect.selection == original.dialect.selection
    assert ours.tokenizer.added_tokens == original.tokenizer.added_tokens
    assert ours.tokenizer.special_ids == original.tokenizer.special_ids  # So tool-call markers reach the text.
    for text in TEXTS:
        ids = original.tokenizer.encode(text)
        assert ours.tokenizer.encode(text) == ids
        assert ours.tokenizer.decode(ids) == original.tokenizer.decode(ids)
    messages = [{"role": "user", "content": "Hello"}]
    prompts = [model.dialect.tokenize(model.dialect.render(model.dialect.read(messages))) for model in (ours, original)]
    assert prompts[0] == prompts[1]


def test_the_keys_for_sampling_and_for_the_ends_of_a_prompt(tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 2}
    keys |= {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}
    model = text_model(read(files.V4).with_keys(keys).write(tmp_path / "x.gguf"))
    assert model.chat_sampling == {"temperature": 0.6, "top_p": 1.0, "top_k": 20}
    assert model.eos_ids == (1, 2)
    assert model.tokenizer.encode("!") == [3, 1]


def small_vocabulary(tmp_path, tokens, architecture="llama", **keys):
    metadata = {f"tokenizer.ggml.{name}": value for name, value in ({"tokens": tokens} | keys).items()}
    return Tokenizer(Contents(metadata | {"general.architecture": architecture}, {}).write(tmp_path / "x.gguf"))


@pytest.mark.parametrize(
    ("pre", "architecture", "text", "expected"),
    [
        ("gpt-2", "llama", "1111", ["1111"]),
        ("smollm", "llama", "1111", ["1"] * 4),
        ("qwen2", "qwen2", "1111", ["1"] * 4),
        ("deepseek-v3", "deepseek2", "1111", ["11", "1", "1"]),
        ("joyai-llm", "deepseek4", "1111", ["11", "1", "1"]),
        ("llama-bpe", "llama", "1111", ["111", "1"]),
        ("refact", "llama", "  1", ["ĠĠ", "1"]),
        ("refact", "granitemoe", "  1", ["Ġ", "Ġ", "1"]),
    ],
)
def test_a_rule_splits_as_its_name_says(pre, architecture, text, expected, tmp_path):
    tokens = ["1", "Ġ", "11", "111", "1111", "ĠĠ"]
    tokenizer = small_vocabulary(tmp_path, tokens, architecture, model="gpt2", pre=pre, merges=["1 1", "11 11", "Ġ Ġ"])
    assert [tokens[id] for id in tokenizer.encode(text)] == expected


def test_sentence_pieces_join_by_score_and_fall_back_to_bytes(tmp_path):
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    scores = [0.0] * 8 + [-2.0, -1.0, -3.0]
    types = [2, 3, 6, 6] + [1] * 7
    tokenizer = small_vocabulary(tmp_path, tokens, model="llama", scores=scores, token_type=types, bos_token_id=1)
    ids = tokenizer.encode("abc é")
    assert [tokens[id] for id in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "abc é"


def test_an_unknown_rule_is_refused_unless_another_tokenizer_is_given(tmp_path):
    path = read(files.V4).with_keys({"tokenizer.ggml.pre": "tekken"}).write(tmp_path / "x.gguf")
    with pytest.raises(CheckpointError, match=r"tokenizer\.ggml\.pre is 'tekken'.*--tokenizer-path"):
        text_model(path)
    assert text_model(path, tokenizer_path=str(TOYS / "deepseek-v4")).tokenizer.size == 768


@pytest.mark.slow
@pytest.mark.skipif(not LLAMA_CPP.is_dir(), reason="LLAMA_CPP_SOURCE does not name llama.cpp's source")
@pytest.mark.parametrize(
    "name", ["deepseek-coder", "deepseek-llm", "gpt-2", "llama-bpe", "llama-spm", "qwen2", "refact", "starcoder"]
)
def test_the_vocabularies_that_llama_cpp_tests_with(name):
    """Their expected ids are those of the original tokenizers."""
    path = LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = Tokenizer(path)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
