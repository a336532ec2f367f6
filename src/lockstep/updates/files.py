"""Opening the checkpoints of an update from the disk, and refusing those of another model."""

from lockstep.models import find_family
from lockstep.protocol.errors import CheckpointError, RequestError
from lockstep.protocol.rollouts import UpdateFromDisk
from lockstep.startup.declare import Models
from lockstep.startup.drafter_files import adopt_drafter
from lockstep.system.hub import config_place, find_model
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.sources import open_checkpoint


def open_target(models: Models, update: UpdateFromDisk) -> Checkpoint:
    folder = find_model(update.model_path, with_weights=True)
    checkpoint = open_checkpoint(folder, update.load_format, models.settings.json_model_override_args)
    served = models.model.config.arithmetic
    offered = find_family(checkpoint).read_config(checkpoint).arithmetic
    for key, value in served.items():
        if offered.get(key) != value:
            raise CheckpointError(
                f"{config_place(folder)} has {key} {offered.get(key)}, but the engine was started with {value}: an "
                "update can change only weights"
            )
    return checkpoint


def open_drafter(models: Models, update: UpdateFromDisk, target: Checkpoint) -> Checkpoint | None:
    """None if the drafter keeps its weights, which changes no reply."""
    has_own_files = models.settings.speculative_draft_model_path is not None
    if update.draft_model_path is not None:
        if not has_own_files:
            raise RequestError("draft_model_path needs an engine that was started with --speculative-draft-model-path")
        checkpoint = open_checkpoint(find_model(update.draft_model_path, with_weights=True), update.load_format)
        adopt_drafter(checkpoint, target)
        return checkpoint
    if has_own_files:
        return None
    own_names = {source.name for source in models.draft.sources} - {source.name for source in models.target.sources}
    return None if own_names.isdisjoint(target.headers or ()) else target  # Trainers often leave the drafter out.
