"""What the front end needs from a checkpoint: everything but the weights."""

import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from lockstep.chat.dialect import ChatSettings, Dialect
from lockstep.chat.tokenizer import Tokenizer
from lockstep.frontend.params import SamplingParams
from lockstep.protocol.errors import CheckpointError, RequestError, SettingsError
from lockstep.protocol.messages import Sampling, check_sampling
from lockstep.protocol.settings import Settings
from lockstep.system.hub import find_model, has_file, read_json

# The keys of generation_config.json that set defaults for chats.
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_OPERATORS_SAMPLING_KEYS = (*_SAMPLING_KEYS, "presence_penalty", "frequency_penalty")


@dataclass(frozen=True, kw_only=True)
class FrontendSettings(ChatSettings):
    """The flags that the step loop never sees."""

    sampling_defaults: Literal["model", "openai"] = "model"
    chat_sampling: dict[str, Any] = field(default_factory=dict)  # Laid over those defaults.
    skip_tokenizer_init: bool = False
    allow_auto_truncate: bool = False
    max_queued_requests: int = 8192
    frontend_memory_gb: float | None = None
    watchdog_timeout: float = 300.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampling_defaults not in ("model", "openai"):
            raise SettingsError(f"--sampling-defaults must be model or openai, not {self.sampling_defaults!r}")
        self.checked_chat_sampling()
        if self.max_queued_requests < 0:
            raise SettingsError(f"--max-queued-requests must not be negative, not {self.max_queued_requests}")
        if self.frontend_memory_gb is not None and not 0 < self.frontend_memory_gb < math.inf:
            raise SettingsError(f"--frontend-memory-gb must be positive, not {self.frontend_memory_gb}")
        if not self.watchdog_timeout > 0:
            raise SettingsError(f"--watchdog-timeout must be positive, not {self.watchdog_timeout}")

    def checked_chat_sampling(self) -> dict[str, Any]:
        for key in self.chat_sampling:
            if key not in _OPERATORS_SAMPLING_KEYS:
                raise SettingsError(f"--chat-sampling takes {', '.join(_OPERATORS_SAMPLING_KEYS)}, not {key}")
        try:
            values = _checked_sampling(self.chat_sampling)
            check_sampling(Sampling(**values), vocab_size=1)
        except (msgspec.ValidationError, RequestError) as error:
            raise SettingsError(f"--chat-sampling: {error}") from error
        return values


@dataclass(frozen=True)
class TextModel:
    """Without a tokenizer only token ids are served, and `tokenizer` and `dialect` refuse the request that asks."""

    eos_ids: tuple[int, ...]
    chat_sampling: dict[str, Any]  # Values of `SamplingParams` for chat requests that leave them unset.
    optional_dialect: Dialect | None

    @property
    def optional_tokenizer(self) -> Tokenizer | None:
        return self.optional_dialect.tokenizer if self.optional_dialect else None

    @property
    def dialect(self) -> Dialect:
        if self.optional_dialect is None:
            raise RequestError(
                "this request needs a tokenizer, and none is loaded: send input_ids to /generate, without stop "
                "strings, grammars or texts in logprobs, or restart with one "
                "(--tokenizer-path; no --skip-tokenizer-init)"
            )
        return self.optional_dialect

    @property
    def tokenizer(self) -> Tokenizer:
        return self.dialect.tokenizer

    def check_same_tokenizer(self, worker_checksum: int | None) -> None:
        """The worker reads the file too, for grammars, and may do so minutes later."""
        tokenizer = self.optional_tokenizer
        if tokenizer and zlib.crc32(tokenizer.source) != worker_checksum:
            raise CheckpointError(f"{tokenizer.file} changed while the engine was starting; start it again")


def load_text_model(settings: Settings, frontend: FrontendSettings) -> TextModel:
    folder = find_model(settings.model_path, settings.revision, with_weights=False)
    config = read_json(folder / "config.json") | settings.json_model_override_args
    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if has_file(generation_file) else {}
    tokenizer = None if frontend.skip_tokenizer_init else _load_tokenizer(settings, folder)
    of_model = _chat_sampling(generation, generation_file) if frontend.sampling_defaults == "model" else {}
    return TextModel(
        eos_ids=_eos_ids(folder, [config, generation], tokenizer),
        chat_sampling=of_model | frontend.checked_chat_sampling(),
        optional_dialect=Dialect(frontend, config, tokenizer) if tokenizer else None,
    )


def _eos_ids(folder: Path, configs: list[dict[str, Any]], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    found: list[Any] = []
    for config in configs:
        value = config.get("eos_token_id")
        found += value if isinstance(value, list) else [value]
    if tokenizer:
        found.append(tokenizer.token_id(tokenizer.named_tokens.get("eos_token")))
    eos_ids = [token for token in found if token is not None]
    if not all(isinstance(token, int) and token >= 0 for token in eos_ids):
        raise CheckpointError(f"{folder}: eos_token_id must be a token id or a list of them")
    return tuple(dict.fromkeys(eos_ids))


def _load_tokenizer(settings: Settings, folder: Path) -> Tokenizer | None:
    if settings.tokenizer_path not in (None, settings.model_path):
        return Tokenizer(find_model(str(settings.tokenizer_path), with_weights=False))
    if settings.load_format == "dummy" and not has_file(folder / "tokenizer.json"):
        return None
    return Tokenizer(folder)


def _chat_sampling(generation: dict[str, Any], file: Path) -> dict[str, Any]:
    given = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    if given.get("top_k") == 0:  # transformers' way of turning it off.
        del given["top_k"]
    try:
        return _checked_sampling(given)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{file}: {error}; --sampling-defaults openai ignores these values") from error


def _checked_sampling(given: dict[str, Any]) -> dict[str, Any]:
    params = msgspec.convert(given, SamplingParams, strict=False)
    return {key: getattr(params, key) for key in given}
