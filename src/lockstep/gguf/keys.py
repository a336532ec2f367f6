"""A GGUF file's model keys, which begin with its architecture, and their names in config.json."""

import re
import struct
from typing import Any

from lockstep.gguf.file import GgufFile

Config = dict[str, Any]

# A family that does not read one of these refuses it, as it would in config.json.
_CONFIG_NAMES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "hidden_activation": "hidden_act",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.causal": "is_causal",
    "attention.clamp_kqv": "clip_qkv",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.compress_ratios": "compress_ratios",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "attention.kv_source_layers": "kv_source_layer_ids",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "rope.freq_base": "rope_theta",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "hash_layer_count": "num_hash_layers",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
}
_ZERO_IS_A_VALUE = ("num_hash_layers", "n_shared_experts", "hc_eps", "rms_norm_eps")  # Elsewhere it means "unset".
_ROPE_NAMES = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attn_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_ext_factor": "extrapolation_factor",
}
# A key with one of these words changes the arithmetic. Others that nothing reads are the maker's notes.
_ARITHMETIC = re.compile(r"^(attention|rope|expert|hyper_connection|swiglu|ple|engram|moe)[._]|scale|capping|residual")
_MAX_SIZE = 1 << 26  # Above any real one. Sizes are used before the tensors are compared with them.


class ModelKeys:
    """Each key is taken out once, so that those which nothing has read can be refused."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self._prefix = f"{file.architecture}."
        self._unread = {key.removeprefix(self._prefix) for key in file.metadata if key.startswith(self._prefix)}

    def take(self, name: str, kind: Any, *default: Any) -> Any:
        """A key without a `default` is required."""
        self._unread.discard(name)
        value = self.file.get(self._prefix + name, kind, *default)
        if type(value) is int and not -1 <= value <= _MAX_SIZE:
            raise self.file.error(f"{self._prefix}{name} is {value}, which no model has")
        return as_written(value) if type(value) is float else value

    def take_renamed(self, names: dict[str, str], prefix: str = "") -> Config:
        return {ours: self.take(prefix + name, Any) for name, ours in names.items() if prefix + name in self._unread}

    def take_common(self) -> Config:
        config = self.take_renamed(_CONFIG_NAMES)
        config = {
            name: value for name, value in config.items() if value != 0 or value is False or name in _ZERO_IS_A_VALUE
        }
        config["rope_scaling"] = self._take_rope_scaling()
        return config

    def refuse_unread(self) -> None:
        for name in sorted(self._unread):
            value = self.file.metadata[self._prefix + name]
            if value and _ARITHMETIC.search(name):
                raise self.file.error(f"{self._prefix}{name} {value!r:.60} is not supported")

    def _take_rope_scaling(self) -> Config:
        scaling = self.take_renamed(_ROPE_NAMES, "rope.scaling.")
        self.take("rope.scaling.finetuned", Any, None)
        kind = self.take("rope.scaling.type", str, "linear")
        if kind == "none" or (kind == "linear" and scaling.get("factor") in (None, 0, 1)):
            return {}
        if log_multiplier := self.take("rope.scaling.yarn_log_multiplier", float, 0.0):
            # The file keeps a tenth of mscale_all_dim. In DeepSeek's configs, mscale equals that.
            scaling["mscale"] = scaling["mscale_all_dim"] = round(10 * log_multiplier, 6)
        if magnitude := self.take("rope.scaling.yarn_attn_factor", float, 0.0):
            # The converter writes either key here. One below 1 can only be meant to scale YaRN's own gain down.
            scaling["attn_factor" if magnitude < 1 else "attention_factor"] = magnitude
        return scaling | {"rope_type": kind}


def as_written(value: float) -> float:
    """The shortest decimal that rounds to the float32 `value`, such as 1e-06 for 9.999999974752427e-07."""
    if not abs(value) < 1e38:
        return value
    decimals = (float(f"{value:.{num_digits}g}") for num_digits in range(1, 10))
    return next((decimal for decimal in decimals if struct.unpack("f", struct.pack("f", decimal))[0] == value), value)
