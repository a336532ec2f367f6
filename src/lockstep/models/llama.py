"""The grouped-query families: Llama, Qwen2, Qwen3, Qwen3-MoE and Granite MoE."""

from typing import Any

import torch
from torch import Tensor

from lockstep.layers.basic import Linear, RmsNorm
from lockstep.layers.decoder import DecoderBlock
from lockstep.layers.mlp import Mlp, StoredMlp
from lockstep.layers.moe import Moe
from lockstep.layers.rope import Positive, Rotary
from lockstep.layers.step import Step
from lockstep.layers.sublayer import Sublayer
from lockstep.models.base import Decoder
from lockstep.models.config import Count, ModelConfig, Size, require
from lockstep.models.config_keys import Keys, rename, take_layer_types
from lockstep.models.family import Family
from lockstep.ops.types import Routing
from lockstep.ops.update import Update
from lockstep.parallel.share import share_heads
from lockstep.protocol.streams import Stream
from lockstep.weights.plan import WeightPlan

_DIVISORS = "model.rope_divisors"  # A GGUF file has Llama 3's rope scaling as this tensor, and not in its config.


class LlamaConfig(ModelConfig, frozen=True, kw_only=True):
    intermediate_size: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_bias: bool = False  # On all four projections.
    qkv_bias: bool = False
    use_qk_norm: bool = False
    has_permuted_heads: bool = False  # As in a GGUF file: the rope's pairs are neighbouring channels.
    sliding_window: int | None = None
    use_sliding_window: bool | None = None  # False turns `sliding_window` off.

    num_experts: Count = 0
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    attention_multiplier: Positive | None = None
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    @classmethod
    def respell(cls, keys: Keys) -> None:
        super().respell(keys)
        rename(keys, "num_local_experts", "num_experts")
        take_layer_types(keys, "full_attention")
        if keys.get("rope_is_neox_style") is True:  # As this family's always is.
            del keys["rope_is_neox_style"]

    def __post_init__(self) -> None:
        require(not self.use_sliding_window, "use_sliding_window is not supported")
        if self.sliding_window and self.use_sliding_window is None:
            require(self.sliding_window >= self.context_length, "sliding_window is not supported")
        require(self.head_width % 2 == 0, "head_dim must be even")
        require(
            self.num_attention_heads % self.num_kv_heads == 0, "num_key_value_heads must divide num_attention_heads"
        )
        if self.num_experts:
            require(self.num_experts_per_tok <= self.num_experts, "num_experts_per_tok exceeds the number of experts")

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def has_experts(self, layer: int) -> bool:
        if not self.num_experts or layer in (self.mlp_only_layers or ()):
            return False
        return (layer + 1) % self.decoder_sparse_step == 0


class Attention:
    def __init__(self, plan: WeightPlan, config: LlamaConfig, rotary: Rotary) -> None:
        hidden = config.hidden_size
        width = config.head_width
        ranks = plan.layout.attention
        heads, kv_heads = share_heads(config.num_attention_heads, config.num_kv_heads, ranks.size, ranks.rank)
        widths = {"q_proj": heads * width, "k_proj": kv_heads * width, "v_proj": kv_heads * width}
        self._qkv = Linear(plan, hidden, widths, bias=config.qkv_bias or config.attention_bias)
        has_output_bias = config.attention_bias and config.model_type != "qwen2"  # Qwen2 never has one.
        self._o_proj = Linear(plan, heads * width, {"o_proj": hidden}, bias=has_output_bias)
        self._q_norm = RmsNorm(plan, "q_norm", width, config.rms_norm_eps) if config.use_qk_norm else None
        self._k_norm = RmsNorm(plan, "k_norm", width, config.rms_norm_eps) if config.use_qk_norm else None
        self._keys = plan.stream(Stream(len(kv_heads) * width))
        self._values = plan.stream(Stream(len(kv_heads) * width))
        self._rotary = rotary
        self._heads = heads
        self._width = width
        self._scale = config.attention_multiplier or width**-0.5

    def __call__(self, step: Step, x: Tensor) -> Update:
        ops = step.ops
        rope = self._rotary.at(0)
        keys = step.caches[self._keys]
        values = step.caches[self._values]
        q, k, v = (part.view(len(step.rows), -1, self._width) for part in self._qkv.split(step, x))
        ops.store(k, keys, step.rows, self._k_norm.value if self._k_norm else None, rope)
        ops.store(v, values, step.rows)

        own, (q,) = step.own_queries(q)
        ops.rotate(q, rope, own.rows, q, self._q_norm.value if self._q_norm else None)
        out = own.buffer("attention", *q.shape[1:])
        ops.attention(q, keys, values, own.rows, self._scale, out)
        return step.join_queries(own, self._o_proj(own, out.flatten(1)), counts=self._heads.counts)


def _feed_forward(plan: WeightPlan, config: LlamaConfig, layer: int) -> Sublayer:
    hidden = config.hidden_size
    if not config.has_experts(layer):
        return Mlp(plan, StoredMlp.of(plan / "mlp", hidden, config.intermediate_size))
    width = config.moe_intermediate_size or config.intermediate_size
    routing = Routing(scoring="softmax", normalize=config.norm_topk_prob)
    is_granite = config.model_type == "granitemoe"
    plan = plan / ("block_sparse_moe" if is_granite else "mlp")
    if is_granite and not plan.has("experts.0.gate_proj.weight"):
        experts = _stacked_experts(plan, config.num_experts, hidden, width)
    else:
        experts = [StoredMlp.of(plan / "experts" / number, hidden, width) for number in range(config.num_experts)]
    return Moe(plan, experts, routing, config.num_experts_per_tok, gate="router.layer" if is_granite else "gate")


def _stacked_experts(plan: WeightPlan, count: int, hidden: int, width: int) -> list[StoredMlp]:
    """Granite's safetensors keep all experts in two tensors, with each gate above its up projection."""
    gate_ups = plan.stacked("input_linear.weight", count, 2 * width, hidden)
    downs = plan.stacked("output_linear.weight", count, hidden, width)
    return [
        StoredMlp(gate_up.cut(rows=range(width)), gate_up.cut(rows=range(width, 2 * width)), down)
        for gate_up, down in zip(gate_ups, downs, strict=True)
    ]


def build(plan: WeightPlan, config: LlamaConfig) -> Decoder:
    frequencies = config.frequencies(config.head_width)
    divisors = plan.source(_DIVISORS, (len(frequencies),), torch.float32, "constant", 1)
    rotary = Rotary(
        plan,
        frequencies,
        interleaved=config.has_permuted_heads,
        magnitude=config.rope_scaling.magnitude,
        divisors=divisors if plan.has(_DIVISORS) else None,
    )
    blocks = []
    for index in range(config.num_hidden_layers):
        layer = plan / "model.layers" / index
        attention = Attention(layer / "self_attn", config, rotary)
        mlp = _feed_forward(layer, config, index)
        blocks.append(DecoderBlock(layer, config.hidden_size, config.rms_norm_eps, attention, mlp))
    return Decoder(
        plan,
        config,
        blocks,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _family(**defaults: Any) -> Family:
    return Family(config=LlamaConfig, build=build, defaults=defaults)


LLAMA = _family()
QWEN2 = _family(use_sliding_window=False, qkv_bias=True)
QWEN3 = _family(use_sliding_window=False, use_qk_norm=True, head_dim=128)
QWEN3_MOE = _family(
    use_sliding_window=False, use_qk_norm=True, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
)
GRANITE_MOE = _family(attention_multiplier=1.0, num_experts=8, num_experts_per_tok=2, norm_topk_prob=True)
