"""The keys of DeepSeek-V4's config.json, as DeepSeek publishes them and as transformers saves them."""

from typing import Any, Literal

from lockstep.layers.indexer import KEY_WIDTHS
from lockstep.layers.rope import NonNegative, Positive
from lockstep.models.config import Count, EvenSize, ModelConfig, RopeTheta, Size, require
from lockstep.models.config_keys import Keys, rename, settle, take, take_num_leading

_RATIO_OF_LAYER_TYPE = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


class V4Config(ModelConfig, frozen=True, kw_only=True):
    head_dim: Size
    num_key_value_heads: Literal[1] = 1
    qk_rope_head_dim: EvenSize
    rope_interleave: bool = True
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Size
    compress_ratios: list[Literal[0, 4, 128]]
    compress_rope_theta: RopeTheta
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size

    hc_mult: Literal[4] = 4
    hc_eps: NonNegative = 1e-6
    hc_sinkhorn_iters: Size = 20

    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size
    num_hash_layers: Count
    scoring_func: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive
    swiglu_limit: NonNegative | None = 10.0
    expert_dtype: Literal["fp4", "fp8"] | None = "fp4"

    dspark_block_size: Count | None = None
    dspark_noise_token_id: Count | None = None
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_markov_rank: Size = 256
    n_mtp_layers: Size = 3  # DSpark's blocks.

    @classmethod
    def respell(cls, keys: Keys) -> None:
        for name in ("rope_scaling", "rope_parameters"):
            _flatten_rope(keys, name)
        super().respell(keys)
        _respell_rope_width(keys)
        _respell_layer_types(keys)
        take_num_leading(keys, "num_hash_layers", "hash_moe", "moe")
        rename(keys, "num_local_experts", "n_routed_experts")
        if isinstance(keys.get("quantization_config"), dict):
            expert_dtype = keys["quantization_config"].get("expert_dtype")
            settle(keys, "expert_dtype", expert_dtype, "quantization_config.expert_dtype")
        if "n_group" in keys and keys["n_group"] == keys.get("topk_group"):  # Every group is kept.
            del keys["n_group"], keys["topk_group"]

    def __post_init__(self) -> None:
        require(len(self.compress_ratios) >= self.num_hidden_layers, "compress_ratios is shorter than the model")
        require(self.num_attention_heads % self.o_groups == 0, "o_groups must divide num_attention_heads")
        require(self.num_experts_per_tok <= self.n_routed_experts, "num_experts_per_tok exceeds n_routed_experts")
        require(self.index_head_dim in KEY_WIDTHS, f"index_head_dim must be one of {KEY_WIDTHS}")
        require(
            self.qk_rope_head_dim <= min(self.head_dim, self.index_head_dim),
            "qk_rope_head_dim exceeds head_dim or index_head_dim",
        )
        require(self.rope_interleave, f"rope_interleave false is not supported for {self.model_type}")
        require(not self.tie_word_embeddings, f"tie_word_embeddings is not supported for {self.model_type}")

    def has_experts(self, layer: int) -> bool:
        return True

    @property
    def num_dspark_stages(self) -> int:
        return self.n_mtp_layers

    @property
    def arithmetic(self) -> dict[str, Any]:
        keys = {name: value for name, value in super().arithmetic.items() if not name.startswith("dspark_")}
        del keys["n_mtp_layers"]
        keys["compress_ratios"] = self.compress_ratios[: self.num_hidden_layers]  # The rest are a drafter's.
        return keys


def _flatten_rope(keys: Keys, name: str) -> None:
    """transformers saves one rope for the layers without a compressor, and one for those with."""
    if not isinstance(keys.get(name), dict):
        return
    rope = keys[name]
    if "main" in rope or "compress" in rope:
        main = take(rope, "main", dict[str, Any])
        compress = take(rope, "compress", dict[str, Any])
        require(main is not None and compress is not None, f"{name} needs both main and compress")
        require(not rope, f"{name} has {', '.join(rope)} beside main and compress")
        settle(keys, "compress_rope_theta", compress.pop("rope_theta", None), f"{name}.compress.rope_theta")
        for key in ("rope_theta", "partial_rotary_factor"):
            settle(keys, key, main.pop(key, None), f"{name}.main.{key}")
        for key, value in main.items():
            require(value in (None, "default"), f"{name}.main.{key} {value} is not supported")
        rope = keys[name] = compress

    # V4's YaRN changes the frequencies alone.
    require(rope.pop("attention_factor", None) in (None, 1), f"{name}.attention_factor must be 1 for deepseek_v4")
    require(rope.pop("attn_factor", None) in (None, 1), f"{name}.attn_factor must be 1 for deepseek_v4")
    require(not rope.pop("apply_yarn_scaling", None), f"{name}.apply_yarn_scaling is not supported for deepseek_v4")
    for key in ("mscale", "mscale_all_dim"):
        require(not rope.pop(key, None), f"{name}.{key} is not supported for deepseek_v4")


def _respell_rope_width(keys: Keys) -> None:
    factor = take(keys, "partial_rotary_factor", Positive)
    if factor is None:
        return
    require(isinstance(keys.get("head_dim"), int), "partial_rotary_factor needs head_dim beside it")
    settle(keys, "qk_rope_head_dim", round(keys["head_dim"] * factor), "partial_rotary_factor")


def _respell_layer_types(keys: Keys) -> None:
    rates = take(keys, "compress_rates", dict[str, int]) or {}
    settle(rates, "compressed_sparse_attention", keys.pop("compress_rate_csa", None), "compress_rate_csa")
    settle(rates, "heavily_compressed_attention", keys.pop("compress_rate_hca", None), "compress_rate_hca")
    for layer_type, rate in rates.items():
        require(
            _RATIO_OF_LAYER_TYPE.get(layer_type) == rate, f"compress_rates: {layer_type} at {rate} is not supported"
        )

    layer_types = take(keys, "layer_types", list[str])
    if layer_types is None:
        return
    for layer_type in layer_types:
        require(layer_type in _RATIO_OF_LAYER_TYPE, f"layer_types has {layer_type}, which is not supported")
    ratios = [_RATIO_OF_LAYER_TYPE[layer_type] for layer_type in layer_types]
    given = take(keys, "compress_ratios", list[int]) or ratios
    require(given[: len(ratios)] == ratios, "compress_ratios and layer_types disagree; keep one of them")
    keys["compress_ratios"] = given
