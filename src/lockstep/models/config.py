"""The config.json keys that every family shares. A key that changes the arithmetic is honoured, or refused by name."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from torch import Tensor

from lockstep.layers.rope import NonNegative, RopeScaling
from lockstep.models.config_keys import Keys, refuse_unread_keys, rename, respell_rope, settle
from lockstep.protocol.errors import CheckpointError
from lockstep.system.hub import config_place
from lockstep.weights.checkpoint import Checkpoint

Size = Annotated[int, Meta(gt=0)]
EvenSize = Annotated[int, Meta(gt=0, multiple_of=2)]
Count = Annotated[int, Meta(ge=0)]
RopeTheta = Annotated[float, Meta(gt=1, le=1e30)]

_KEYS_WITHOUT_ARITHMETIC = (
    "architectures",
    "dtype",
    "num_nextn_predict_layers",
    "num_stored_layers",
    "num_stored_nextn_layers",
)


class ModelConfig(Struct, frozen=True, kw_only=True):
    model_type: str
    architectures: list[str] | None = None
    dtype: str | None = None
    eos_token_id: int | list[int] | None = None
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    rms_norm_eps: NonNegative = 1e-6
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    rope_theta: RopeTheta = 10000.0
    rope_scaling: RopeScaling = RopeScaling()
    num_nextn_predict_layers: Count = 0

    # What the checkpoint holds, whatever the overrides say. `read_config` sets them.
    num_stored_layers: Count = 0
    num_stored_nextn_layers: Count = 0

    @classmethod
    def respell(cls, keys: Keys) -> None:
        """Turn other spellings into the names of the fields. `keys` is config.json, or the overrides alone."""
        torch_dtype = keys.pop("torch_dtype", None)
        if torch_dtype and not keys.get("dtype"):
            keys["dtype"] = torch_dtype
        if keys.get("hidden_act") == "swish":
            keys["hidden_act"] = "silu"
        rename(keys, "num_mtp_layers", "num_nextn_predict_layers")
        respell_rope(keys)

    @property
    def arithmetic(self) -> dict[str, Any]:
        """The settings that the target's results depend on."""
        keys: dict[str, Any] = msgspec.to_builtins(self)
        return {name: value for name, value in keys.items() if name not in _KEYS_WITHOUT_ARITHMETIC}

    @property
    def context_length(self) -> int:
        scaling = self.rope_scaling
        if scaling.rope_type != "yarn" or scaling.original_max_position_embeddings is None:
            return self.max_position_embeddings
        return max(self.max_position_embeddings, int(scaling.original_max_position_embeddings * scaling.factor))

    def frequencies(self, width: int) -> Tensor:
        return self.rope_scaling.frequencies(width, self.rope_theta, self.max_position_embeddings)


ConfigT = TypeVar("ConfigT", bound=ModelConfig)


def read_config(checkpoint: Checkpoint, schema: type[ConfigT], defaults: Mapping[str, Any]) -> ConfigT:
    """The file and the overrides are respelt apart, so that an override wins in whichever spelling it is given."""
    stored = deepcopy(checkpoint.stored_config)
    overrides = deepcopy(checkpoint.overrides)
    try:
        schema.respell(stored)
        schema.respell(overrides)
        keys = {**defaults, **stored, **overrides}
        if keys.get("rope_scaling"):  # Some configs have this one outside it.
            name = "original_max_position_embeddings"
            settle(keys["rope_scaling"], name, keys.get(name), f"the top-level {name}")
        refuse_unread_keys(keys, schema.__struct_fields__)
        keys["num_nextn_predict_layers"] = keys.get("num_nextn_predict_layers") or 0
        keys["num_stored_layers"] = stored.get("num_hidden_layers", keys.get("num_hidden_layers", 0))
        keys["num_stored_nextn_layers"] = stored.get("num_nextn_predict_layers") or keys["num_nextn_predict_layers"]
        return msgspec.convert(keys, schema)
    except (ValueError, msgspec.ValidationError) as error:
        where = " with --json-model-override-args" if checkpoint.overrides else ""
        raise CheckpointError(f"{config_place(checkpoint.folder)}{where}: {error}") from error


def require(condition: object, message: str) -> None:
    """For `respell` and `__post_init__`, from where a `ValueError` is reported as a fault of the config."""
    if not condition:
        raise ValueError(message)
