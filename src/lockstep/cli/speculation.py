"""SGLang's and vLLM's ways of asking for speculation, reduced to an algorithm and a number of drafts."""

import logging
from typing import Any

from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import MAX_DEPTH, flag
from lockstep.speculation.algorithms import check_algorithm

_VLLM_METHODS = {
    "mtp": "NEXTN",
    "deepseek_mtp": "NEXTN",
    "eagle": "NEXTN",
    "dspark": "DSPARK",
    "ngram": "NGRAM",
    "draft_model": "STANDALONE",
}
_VLLM_FIELDS = {
    "model": "speculative_draft_model_path",
    "num_speculative_tokens": "speculative_num_steps",
    "prompt_lookup_min": "speculative_ngram_min_match",
    "prompt_lookup_max": "speculative_ngram_max_match",
}
# Each of these values leaves the output as it is.
_VLLM_HARMLESS: dict[str, tuple[object, ...]] = {
    "draft_sample_method": ("greedy", "probabilistic"),
    "rejection_sample_method": ("standard", "block"),
}
_VLLM_IGNORED = ("num_speculative_tokens_per_batch_size", "enable_adaptive_verification")
_NUMBERS = (
    "speculative_num_steps",
    "speculative_eagle_topk",
    "speculative_num_draft_tokens",
    "speculative_dspark_block_size",
)

logger = logging.getLogger(__name__)


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """`given`, with its speculation flags replaced by fields of `Settings`."""
    given = dict(given)
    vllm_config = given.pop("speculative_config", None)
    if vllm_config is None:
        return _from_sglang(given)
    for name in given:
        if name.startswith("speculative_"):
            raise SettingsError(f"give either --speculative-config or {flag(name)}, not both")
    return given | _from_vllm(vllm_config, given.get("tp_size", 1))


def _from_sglang(given: dict[str, Any]) -> dict[str, Any]:
    algorithm = given.get("speculative_algorithm", "AUTO")
    if algorithm in ("EAGLE3", "DFLASH"):
        raise SettingsError(
            f"--speculative-algorithm {algorithm} is not supported; use NEXTN, DSPARK, NGRAM or STANDALONE"
        )
    numbers = {name: given.pop(name) for name in _NUMBERS if name in given}
    if algorithm == "NONE":
        if numbers:
            logger.warning("speculation is off, so these have no effect: %s", ", ".join(map(flag, numbers)))
        return given
    given["speculative_algorithm"] = "NEXTN" if algorithm == "EAGLE" else algorithm
    check_algorithm(given["speculative_algorithm"])
    given["speculative_num_steps"] = _depth(algorithm, numbers)
    topk = numbers.get("speculative_eagle_topk", 1)
    if topk != 1:
        logger.warning("--speculative-eagle-topk %d runs as a chain of drafts; the output is the same", topk)
    return given


def _depth(algorithm: str, numbers: dict[str, int]) -> int | None:
    """The drafts in a verify pass, or None to leave that to the drafter."""
    for name, value in numbers.items():
        if value < 1:
            raise SettingsError(f"{flag(name)} must be a positive integer, not {value}")
    steps = numbers.get("speculative_num_steps")
    window = numbers.get("speculative_num_draft_tokens")
    block = numbers.get("speculative_dspark_block_size")
    if algorithm == "DSPARK":
        return _dspark_depth(steps, window, block)
    if block is not None:
        raise SettingsError("--speculative-dspark-block-size needs --speculative-algorithm DSPARK")
    if steps is not None:
        if window not in (None, steps + 1):
            message = "%d drafts make a window of %d: ignoring --speculative-num-draft-tokens %d"
            logger.warning(message, steps, steps + 1, window)
        return steps
    if algorithm == "NGRAM":
        return _depth_of(window)
    if numbers:
        raise SettingsError(f"{flag(next(iter(numbers)))} needs --speculative-num-steps")
    return None


def _depth_of(window: int | None) -> int | None:
    if window is None:
        return None
    if not 2 <= window <= MAX_DEPTH + 1:
        raise SettingsError(f"--speculative-num-draft-tokens must be from 2 to {MAX_DEPTH + 1}, not {window}")
    return window - 1


def _dspark_depth(steps: int | None, window: int | None, block: int | None) -> int | None:
    """SGLang counts a whole block as one step, so one step says nothing about the depth."""
    asked = {
        f"--speculative-dspark-block-size {block}": block,
        f"--speculative-num-draft-tokens {window}": _depth_of(window),
        f"--speculative-num-steps {steps}": None if steps == 1 else steps,
    }
    depths = {depth: source for source, depth in asked.items() if depth is not None}
    if len(depths) > 1:
        raise SettingsError(f"{' and '.join(depths.values())} disagree: the window is the block size + 1")
    if block is not None and block > MAX_DEPTH:
        raise SettingsError(f"--speculative-dspark-block-size is at most {MAX_DEPTH}, not {block}")
    if steps == 1 and not depths:
        logger.info("one DSPARK step is the checkpoint's whole block; --speculative-dspark-block-size sets the depth")
    return next(iter(depths), None)


def _from_vllm(config: dict[str, Any], tp_size: int) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if value is not None}
    if not isinstance(config.get("model", ""), str):
        raise SettingsError("--speculative-config: model must be a path")
    method = config.pop("method", "draft_model" if "model" in config else "mtp")
    if not isinstance(method, str) or method not in _VLLM_METHODS:
        raise SettingsError(f"--speculative-config: method {method} is not supported; use {', '.join(_VLLM_METHODS)}")
    fields: dict[str, Any] = {"speculative_algorithm": _VLLM_METHODS[method]}
    bound = config.get("prompt_lookup_min", config.get("prompt_lookup_max"))
    if bound:  # As in vLLM, a bound that is given alone stands for both.
        config.setdefault("prompt_lookup_min", bound)
        config.setdefault("prompt_lookup_max", bound)
    # A drafter is always sharded like its target, so asking for one rank changes nothing either.
    harmless = _VLLM_HARMLESS | {"draft_tensor_parallel_size": tuple(sorted({1, tp_size}))}
    for key, value in config.items():
        if key in _VLLM_FIELDS:
            fields[_VLLM_FIELDS[key]] = value
        elif key in _VLLM_IGNORED:
            logger.info("--speculative-config: ignoring %s, which only tunes the depth", key)
        elif key not in harmless:
            raise SettingsError(f"--speculative-config: unknown key {key}")
        elif value not in harmless[key]:
            allowed = " or ".join(map(str, harmless[key]))
            raise SettingsError(f"--speculative-config: {key} {value} is not supported; use {allowed}")
    return fields
