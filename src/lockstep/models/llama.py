"""The grouped-query family: Llama, Qwen2, Qwen3, Qwen3-MoE and Granite MoE."""

from typing import Literal

from torch import Tensor

from lockstep.layers.basic import Linear, RmsNorm
from lockstep.layers.decoder import Block, Sublayer
from lockstep.layers.mlp import Mlp, StoredMlp
from lockstep.layers.moe import Moe
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.base import Decoder
from lockstep.models.config import Count, ModelConfig, Size, require
from lockstep.ops.types import Routing
from lockstep.parallel.share import share_heads
from lockstep.protocol.streams import Stream
from lockstep.weights.plan import WeightPlan


class LlamaConfig(ModelConfig, frozen=True, kw_only=True):
    intermediate_size: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    layer_types: list[Literal["full_attention"]] | None = None

    num_experts: Count = 0
    num_local_experts: Count = 0  # Another name for `num_experts`.
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    attention_multiplier: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    def __post_init__(self) -> None:
        require(not self.mlp_bias, "mlp_bias is not supported")
        require(not self.use_sliding_window, "use_sliding_window is not supported")
        require(self.num_attention_heads % self.kv_heads == 0, "num_key_value_heads must divide num_attention_heads")
        require(not 0 < self.experts < self.num_experts_per_tok, "num_experts_per_tok exceeds the number of experts")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def experts(self) -> int:
        return self.num_experts or self.num_local_experts


class Attention:
    def __init__(self, plan: WeightPlan, config: LlamaConfig, rotary: Rotary) -> None:
        hidden, width = config.hidden_size, config.head_width
        ranks = plan.layout.heads
        heads, kv_heads = share_heads(config.num_attention_heads, config.kv_heads, ranks.size, ranks.rank)
        q_width, kv_width = heads * width, kv_heads * width
        widths = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}
        self._qkv = Linear(plan, hidden, widths, bias=config.attention_bias or config.model_type == "qwen2")
        self._o_proj = Linear(plan, q_width, {"o_proj": hidden}, bias=config.attention_bias)
        normed = config.model_type.startswith("qwen3")
        self._norms = [RmsNorm(plan, name, width, config.rms_norm_eps) for name in ("q_norm", "k_norm") if normed]
        self._keys, self._values = plan.stream(Stream(len(kv_width))), plan.stream(Stream(len(kv_width)))
        self._rotary, self._width, self._counts = rotary, width, heads.counts
        self._scale = config.attention_multiplier or width**-0.5

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops, rows, rope = step.ops, step.rows, self._rotary.at(0)
        keys, values = step.caches[self._keys], step.caches[self._values]
        q, k, v = (part.view(len(rows), -1, self._width) for part in self._qkv.split(step, x))
        q_norm, k_norm = [norm.value for norm in self._norms] or (None, None)
        ops.store(k, keys, rows, k_norm, rope)
        ops.store(v, values, rows)
        own, (q,) = step.own_queries(q)
        ops.rotate(q, rope, own.rows, q, q_norm)
        out = own.buffer("attention", *q.shape[1:])
        ops.attention(q, keys, values, own.rows, self._scale, out)
        return step.join_queries(own, self._o_proj(own, out.flatten(1)), counts=self._counts)


def _feed_forward(plan: WeightPlan, config: LlamaConfig, index: int) -> Sublayer:
    hidden, count, granite = config.hidden_size, config.experts, config.model_type == "granitemoe"
    if not count or index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return Mlp(plan, StoredMlp.of(plan / "mlp", hidden, config.intermediate_size))
    width = config.moe_intermediate_size or config.intermediate_size
    routing = Routing(scoring="softmax", normalize=granite or config.norm_topk_prob)
    if not granite:
        experts = [StoredMlp.of(plan / "mlp.experts" / number, hidden, width) for number in range(count)]
        return Moe(plan / "mlp", experts, routing, config.num_experts_per_tok)
    plan = plan / "block_sparse_moe"
    inputs = plan.stacked("input_linear.weight", count, 2 * width, hidden)
    experts = [
        StoredMlp(gate_up.cut(rows=range(width)), gate_up.cut(rows=range(width, 2 * width)), down)
        for gate_up, down in zip(inputs, plan.stacked("output_linear.weight", count, hidden, width), strict=True)
    ]
    return Moe(plan, experts, routing, config.num_experts_per_tok, gate="router.layer")


def build(plan: WeightPlan) -> Decoder:
    config = plan.checkpoint.parse_config(LlamaConfig)
    rotary = Rotary(plan, config.frequencies(config.head_width), interleaved=False, magnitude=config.scaling.magnitude)
    blocks = []
    for index in range(config.num_hidden_layers):
        layer = plan / "model.layers" / index
        attention, mlp = Attention(layer / "self_attn", config, rotary), _feed_forward(layer, config, index)
        blocks.append(Block(layer, config.hidden_size, config.rms_norm_eps, attention, mlp))
    return Decoder(
        plan,
        config,
        blocks,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
