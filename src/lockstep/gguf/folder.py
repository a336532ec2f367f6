"""A GGUF file in place of a model's folder: the small files that it stands for are made when they are asked for."""

from pathlib import Path

import msgspec

from lockstep.gguf.config import generation_config, model_config
from lockstep.gguf.file import open_gguf
from lockstep.gguf.tokenizer import has_tokenizer, tokenizer_config, tokenizer_json

_CONFIGS = {"config.json": model_config, "generation_config.json": generation_config}
_TOKENIZER_FILES = {"tokenizer.json": tokenizer_json, "tokenizer_config.json": tokenizer_config}


def stands_for(path: Path, name: str) -> bool:
    return name in _CONFIGS or (name in _TOKENIZER_FILES and has_tokenizer(open_gguf(path)))


def make_file(path: Path, name: str) -> bytes:
    make = (_CONFIGS | _TOKENIZER_FILES)[name]
    return msgspec.json.encode(make(open_gguf(path)))
