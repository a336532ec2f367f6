"""The keys of DeepSeek-V4's config.json."""

from typing import Literal

from lockstep.models.config import Count, ModelConfig, Size, require


class V4Config(ModelConfig, frozen=True, kw_only=True):
    head_dim: Size
    qk_rope_head_dim: Size
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Size
    compress_ratios: list[Literal[0, 4, 128]]
    compress_rope_theta: float
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size

    hc_mult: Literal[4] = 4
    hc_eps: float = 1e-6
    hc_sinkhorn_iters: Size = 20

    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size
    num_hash_layers: Count
    scoring_func: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "sqrtsoftplus"
    norm_topk_prob: bool = True
    routed_scaling_factor: float
    swiglu_limit: float | None = None
    expert_dtype: Literal["fp4", "fp8"] | None = "fp4"

    num_nextn_predict_layers: Count = 0
    dspark_block_size: Count | None = None
    dspark_noise_token_id: Count = 0
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_markov_rank: Size = 256
    n_mtp_layers: Size | None = None

    def __post_init__(self) -> None:
        require(len(self.compress_ratios) >= self.num_hidden_layers, "compress_ratios is shorter than the model")
        require(self.num_attention_heads % self.o_groups == 0, "o_groups must divide num_attention_heads")
        require(self.num_experts_per_tok <= self.n_routed_experts, "num_experts_per_tok exceeds n_routed_experts")
