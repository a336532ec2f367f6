"""Drafters that come as GGUF files of their own: finding one beside its model, and fitting it to that model."""

import logging
from pathlib import Path

from lockstep.gguf.config import drafter_algorithm
from lockstep.gguf.file import open_gguf
from lockstep.models import find_family
from lockstep.models.config import ModelConfig
from lockstep.protocol.errors import CheckpointError
from lockstep.protocol.settings import Settings
from lockstep.system.hub import find_drafters, find_model, is_gguf
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.sources.gguf import GgufCheckpoint

_FILE_NAMES = {"DSPARK": "dspark-*.gguf", "NEXTN": "mtp-*.gguf"}

logger = logging.getLogger(__name__)


def drafter_beside(settings: Settings, target: Checkpoint, config: ModelConfig) -> str | None:
    """A file for a GGUF model that lacks the drafter which `settings` ask for. AUTO never downloads one."""
    asked = settings.speculative_algorithm
    family = find_family(target)
    is_whole = config.num_hidden_layers == config.num_stored_layers
    if not is_gguf(target.folder) or not is_whole or family.find_own_drafter(target, config):
        return None
    builders = {"DSPARK": family.build_dspark, "NEXTN": family.build_nextn}  # The better one is first.
    algorithms = [algorithm for algorithm, build in builders.items() if build and asked in (algorithm, "AUTO")]
    for algorithm in algorithms:
        if path := _nearest_that_suits(settings, target.folder, algorithm, config):
            logger.info("the drafter is %s", path)
            return path
    if asked in algorithms:
        raise CheckpointError(
            f"{target.folder} has no {asked} drafter in it, and no {_FILE_NAMES[asked]} for it lies beside it; "
            "name one with -md"
        )
    return None


def adopt_drafter(drafter: Checkpoint, target: Checkpoint) -> str | None:
    """The algorithm that a GGUF file is for. One without a whole config of its own is given the target's."""
    if not isinstance(drafter, GgufCheckpoint):
        return None
    own = drafter.stored_config
    if "hidden_size" not in own:
        model_type = target.stored_config.get("model_type")
        if own["model_type"] != model_type:
            raise CheckpointError(f"{drafter.folder} drafts for {own['model_type']}, but the model is {model_type}")
        inherited = target.stored_config | (target.stored_config.get("text_config") or {})
        drafter.stored_config = inherited | own | {"text_config": None}
    return drafter_algorithm(open_gguf(drafter.folder)) or "STANDALONE"


def refuse_drafter_as_model(checkpoint: Checkpoint) -> None:
    if is_gguf(checkpoint.folder) and drafter_algorithm(open_gguf(checkpoint.folder)):
        raise CheckpointError(f"{checkpoint.folder} is a drafter: give it with -md, after the model that it drafts for")


def _nearest_that_suits(settings: Settings, model: Path, algorithm: str, config: ModelConfig) -> str | None:
    is_asked_for = settings.speculative_algorithm == algorithm
    for path in find_drafters(settings.model_path, settings.revision, model, algorithm, on_hub=is_asked_for):
        try:
            _check_suits(find_model(path, settings.revision, with_weights=False), algorithm, config)
        except CheckpointError as error:
            logger.warning("passing over a drafter: %s", error)
        else:
            return path
    return None


def _check_suits(path: Path, algorithm: str, target: ModelConfig) -> None:
    """A folder may hold the drafters of several models."""
    drafter = GgufCheckpoint(path, {})
    if drafter_algorithm(open_gguf(path)) != algorithm:
        raise CheckpointError(f"{path} holds no {algorithm} drafter")
    model_type = drafter.stored_config["model_type"]
    widths = {
        header.shape for name, header in drafter.headers.items() if name.endswith((".ffn_norm.weight", ".enorm.weight"))
    }
    vocab_size = drafter.stored_config.get("vocab_size", target.vocab_size)
    if (model_type, widths, vocab_size) != (target.model_type, {(target.hidden_size,)}, target.vocab_size):
        raise CheckpointError(f"{path} drafts for another model")
