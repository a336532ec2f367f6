"""The tokenizer.json and tokenizer_config.json that a GGUF file stands for."""

import re
from typing import Any

from lockstep.gguf.file import GgufFile
from lockstep.gguf.splitting import splitting_rule

Json = dict[str, Any]

_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_ADDED = 4
_UNUSED = 5

_NAMED_TOKENS = {"bos": "bos_token", "eos": "eos_token", "padding": "pad_token", "unknown": "unk_token"}
# A file names one token that ends a reply. llama.cpp also stops at these, which generation_config.json would list.
_END_TOKENS = frozenset(("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"))
# The converter calls all such tokens control tokens. To DeepSeek, those for roles and tool calls are text.
_DEEPSEEK_MARKUP = re.compile("<｜(?!.*(?:sentence|pad|place▁holder)).*｜>")
_SPACE = "▁"
_MAX_TOKEN_CHARS = 1 << 12


def tokenizer_json(file: GgufFile) -> Json:
    kind = file.get("tokenizer.ggml.model", str)
    if kind not in ("gpt2", "llama"):
        raise file.error(
            f"tokenizer.ggml.model is {kind!r:.60}, and only gpt2 and llama are supported; "
            "--tokenizer-path can name the original model's tokenizer"
        )
    tokens, types = _tokens(file)
    vocabulary = {token: id for id, token in enumerate(tokens) if types[id] != _UNUSED}
    added = [
        _added_token(id, tokens[id], token_type)
        for id, token_type in enumerate(types)
        if token_type in (_UNKNOWN, _CONTROL, _ADDED) and vocabulary[tokens[id]] == id
    ]
    stages = _byte_level(file, vocabulary) if kind == "gpt2" else _sentence_piece(file, vocabulary, types)
    return {"version": "1.0", "added_tokens": added, "post_processor": _closing(file, tokens), **stages}


def tokenizer_config(file: GgufFile) -> Json:
    tokens, _ = _tokens(file)
    config: Json = {}
    for name, ours in _NAMED_TOKENS.items():
        id = _token_id(file, name, tokens)
        if id is not None:
            config[ours] = tokens[id]
    is_byte_level = file.get("tokenizer.ggml.model", str) == "gpt2"
    adds_bos = splitting_rule(file).adds_bos if is_byte_level else True
    config["add_bos_token"] = file.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
    config["chat_template"] = file.get("tokenizer.chat_template", str, None)
    return config


def has_tokenizer(file: GgufFile) -> bool:
    return "tokenizer.ggml.tokens" in file.metadata


def end_tokens(file: GgufFile) -> list[int]:
    """The ids that end a reply."""
    if not has_tokenizer(file):
        return []
    tokens, types = _tokens(file)
    named = [_token_id(file, name, tokens) for name in ("eos", "eot", "eom")]
    known = [id for id, token in enumerate(tokens) if token in _END_TOKENS and types[id] == _CONTROL]
    return list(dict.fromkeys(id for id in named + known if id is not None))


def _tokens(file: GgufFile) -> tuple[list[str], list[int]]:
    tokens = file.get("tokenizer.ggml.tokens", list[str])
    types = file.get("tokenizer.ggml.token_type", list[int], None) or [_NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise file.error(f"it has {len(tokens)} tokens, but tokenizer.ggml.token_type has {len(types)} types")
    if max(map(len, tokens), default=0) > _MAX_TOKEN_CHARS:
        raise file.error(f"tokenizer.ggml.tokens has a token of more than {_MAX_TOKEN_CHARS} characters")
    return tokens, types


def _token_id(file: GgufFile, name: str, tokens: list[str]) -> int | None:
    key = f"tokenizer.ggml.{name}_token_id"
    id: int | None = file.get(key, int, None)
    if id in (None, -1, 2**32 - 1):
        return None
    if id not in range(len(tokens)):
        raise file.error(f"{key} is {id}, but there are {len(tokens)} tokens")
    return id


def _added_token(id: int, token: str, token_type: int) -> Json:
    is_special = token_type != _ADDED and not _DEEPSEEK_MARKUP.fullmatch(token)
    unset = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": token, "special": is_special, **unset}


def _closing(file: GgufFile, tokens: list[str]) -> Json | None:
    """The stage that adds a token after a prompt. tokenizer_config.json asks for the one before it."""
    id = _token_id(file, "eos", tokens)
    if id is None or not file.get("tokenizer.ggml.add_eos_token", bool, False):
        return None
    template = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "eos", "type_id": 0}}]
    eos = {"id": "eos", "ids": [id], "tokens": [tokens[id]]}
    return {"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": {"eos": eos}}


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> Json:
    rule = splitting_rule(file)
    merges = file.get("tokenizer.ggml.merges", list[str])
    return {
        "normalizer": {"type": "NFC"} if rule.normalizes else None,
        "pre_tokenizer": rule.pre_tokenizer,
        "decoder": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True},
        "model": {"type": "BPE", "ignore_merges": rule.keeps_whole_words, "vocab": vocabulary, "merges": merges},
    }


def _sentence_piece(file: GgufFile, vocabulary: dict[str, int], types: list[int]) -> Json:
    """SentencePiece joins the neighbours that make the piece with the best score. So each way to cut one is a merge."""
    scores = file.get("tokenizer.ggml.scores", list[float])
    if len(scores) != len(types):
        raise file.error(f"it has {len(types)} tokens, but tokenizer.ggml.scores has {len(scores)} scores")
    pieces = [piece for piece, id in vocabulary.items() if types[id] == _NORMAL]
    pieces.sort(key=lambda piece: -scores[vocabulary[piece]])
    known = set(pieces)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in known and piece[cut:] in known
    ]
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if file.get("tokenizer.ggml.add_space_prefix", bool, True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = next((token for token, id in vocabulary.items() if types[id] == _UNKNOWN), None)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "unk_token": unknown, "vocab": vocabulary, "merges": merges},
    }
