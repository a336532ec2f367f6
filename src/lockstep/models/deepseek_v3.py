"""DeepSeek-V2, V3/R1 and V3.2, and their NextN layer."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lockstep.layers.basic import GroupedLinear, Linear, RmsNorm
from lockstep.layers.decoder import Block, run_blocks
from lockstep.layers.mlp import Mlp, StoredMlp
from lockstep.layers.moe import Moe
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.base import Decoder
from lockstep.models.config import Count, ModelConfig, Size, require
from lockstep.ops.types import Routing
from lockstep.protocol.streams import Stream
from lockstep.weights.plan import WeightPlan
from lockstep.weights.reshape import slice_groups, transpose_groups


class V3Config(ModelConfig, frozen=True, kw_only=True):
    intermediate_size: Size
    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool = True
    attention_bias: bool = False

    first_k_dense_replace: Count = 0
    moe_layer_freq: Size = 1
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Count | None = None
    num_experts_per_tok: Size
    n_group: Size | None = None
    topk_group: Size | None = None
    scoring_func: Literal["softmax", "sigmoid"] | None = None
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] | None = None
    norm_topk_prob: bool = False
    routed_scaling_factor: float = 1.0

    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048
    num_nextn_predict_layers: Count = 0

    def __post_init__(self) -> None:
        groups, kept = self.routing.num_groups, self.routing.top_groups
        require(not self.attention_bias, "attention_bias is not supported")
        require(self.q_lora_rank or not self.indexed, "the indexer needs q_lora_rank")
        require(self.n_routed_experts % groups == 0, "n_group must divide n_routed_experts")
        require(kept <= groups, "topk_group exceeds n_group")
        require(
            self.num_experts_per_tok <= self.n_routed_experts // groups * kept,
            "num_experts_per_tok exceeds the number of experts to choose from",
        )

    @property
    def indexed(self) -> bool:
        return self.model_type == "deepseek_v32"

    @property
    def method(self) -> str:
        return self.topk_method or ("greedy" if self.model_type == "deepseek_v2" else "noaux_tc")

    @property
    def routing(self) -> Routing:
        grouped = self.method != "greedy"
        return Routing(
            scoring=self.scoring_func or ("softmax" if self.model_type == "deepseek_v2" else "sigmoid"),
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            num_groups=(grouped and self.n_group) or 1,
            top_groups=(grouped and self.topk_group) or 1,
            group_terms=2 if self.method == "noaux_tc" else 1,
        )


class Indexer:
    """V3.2's choice of the positions that a row attends to."""

    def __init__(self, plan: WeightPlan, config: V3Config, rotary: Rotary) -> None:
        assert config.q_lora_rank is not None
        hidden, heads, width = config.hidden_size, config.index_n_heads, config.index_head_dim
        self._wq_b = Linear(plan, config.q_lora_rank, {"wq_b": heads * width})
        self._wk = Linear(plan, hidden, {"wk": width})
        self._k_norm = RmsNorm(plan, "k_norm", width, 1e-6, bias=True)
        self._weights_proj = Linear(plan, hidden, {"weights_proj": heads}, published="dense", float32=True)
        self._keys = plan.stream(Stream(width))
        self._rotary, self._heads, self._count = rotary, heads, config.index_topk

    def remember(self, step: Step, x: Tensor) -> None:
        rope = self._rotary.at(0, interleaved=False)
        step.ops.store(self._wk(step, x)[:, None], step.caches[self._keys], step.rows, self._k_norm.value, rope)

    def __call__(self, step: Step, x: Tensor, cq: Tensor) -> Tensor:
        ops, rows, keys, rope = step.ops, step.rows, step.caches[self._keys], self._rotary.at(0, interleaved=False)
        q = self._wq_b(step, cq).view(len(rows), self._heads, -1)
        ops.rotate(q, rope, rows, q)
        selected = step.buffer("selected", self._count, dtype=torch.int32)
        ops.select(q, self._weights_proj(step, x), keys, rows, selected)  # Its positive scale changes no ranking.
        return selected


class Attention:
    """Multi-head latent attention, always in the absorbed form, so that prefill and decode sum alike."""

    def __init__(self, plan: WeightPlan, config: V3Config, rotary: Rotary) -> None:
        hidden, eps = config.hidden_size, config.rms_norm_eps
        heads = plan.layout.heads.share(config.num_attention_heads)
        rank, nope, rope, value = config.kv_lora_rank, config.qk_nope_head_dim, rotary.width, config.v_head_dim
        q_width, q_rank = heads * (nope + rope), config.q_lora_rank
        query = {"q_a_proj": q_rank} if q_rank else {"q_proj": q_width}
        self._down = Linear(plan, hidden, query | {"kv_a_proj_with_mqa": rank + rope})
        self._q_norm = RmsNorm(plan, "q_a_layernorm", q_rank, eps) if q_rank else None
        self._q_b = Linear(plan, q_rank, {"q_b_proj": q_width}) if q_rank else None
        self._kv_norm = RmsNorm(plan, "kv_a_layernorm", rank, eps)
        kv_b = plan, "kv_b_proj", nope + value, rank, heads
        self._w_k = GroupedLinear(*kv_b, lambda matrix: transpose_groups(slice_groups(matrix, 0, nope)))
        self._w_v = GroupedLinear(*kv_b, lambda matrix: slice_groups(matrix, nope, nope + value))
        self._o_proj = Linear(plan, heads * value, {"o_proj": hidden})
        self._indexer = Indexer(plan / "indexer", config, rotary) if config.indexed else None
        self._latent = plan.stream(Stream(rank + rope, fp8_channels=rank))
        self._rotary, self._heads, self._rank, self._nope = rotary, heads, rank, nope
        self._value_width = value
        self._scale = (nope + rope) ** -0.5 * config.scaling.gain(config.scaling.mscale_all_dim or 0) ** 2

    def remember(self, step: Step, x: Tensor, kv: Tensor | None = None) -> None:
        """Write the rows' entries."""
        kv = self._down.split(step, x)[1] if kv is None else kv
        rope = self._rotary.at(self._rank)
        step.ops.store(kv[:, None], step.caches[self._latent], step.rows, self._kv_norm.value, rope)
        if self._indexer:
            self._indexer.remember(step, x)

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        q, kv = self._down.split(step, x)
        own, (own_x, q) = step.own_queries(x, q)
        ops, rows, cache = own.ops, own.rows, step.caches[self._latent]
        absorbed, cq = step.both(partial(self._queries, own, q), partial(self.remember, step, x, kv))[0]
        out = own.buffer("attention", len(self._heads), self._rank)
        if self._indexer:
            ops.sparse_attention(absorbed, rows, self._scale, out, cache=cache, selected=self._indexer(own, own_x, cq))
        else:
            ops.latent_attention(absorbed, cache, rows, self._scale, out)
        values = self._w_v(own, out, own.buffer("attention.values", len(self._heads), self._value_width))
        return step.join_queries(own, self._o_proj(own, values.flatten(1)), counts=self._heads.counts)

    def _queries(self, step: Step, q: Tensor) -> tuple[Tensor, Tensor]:
        """In the cache's terms, and their normalised low-rank form."""
        heads, rank, cq = len(self._heads), self._rank, q
        if self._q_norm and self._q_b:
            cq = self._q_norm(step, q)
            q = self._q_b(step, cq)
        q = q.view(len(step.rows), heads, -1)
        absorbed = step.buffer("absorbed", heads, self._latent.width)
        self._w_k(step, q[:, :, : self._nope], absorbed[:, :, :rank])
        step.ops.rotate(q[:, :, self._nope :], self._rotary.at(0), step.rows, absorbed[:, :, rank:])
        return absorbed, cq


def _moe(plan: WeightPlan, config: V3Config) -> Moe:
    hidden, count, width = config.hidden_size, config.n_routed_experts, config.moe_intermediate_size
    biased = config.method == "noaux_tc"
    shared_width = width * (config.n_shared_experts or 0)
    return Moe(
        plan,
        [StoredMlp.of(plan / "experts" / number, hidden, width) for number in range(count)],
        config.routing,
        config.num_experts_per_tok,
        shared=StoredMlp.of(plan / "shared_experts", hidden, shared_width) if shared_width else None,
        bias=plan.floats(plan.source("gate.e_score_correction_bias", (count,), torch.float32)) if biased else None,
    )


def _block(plan: WeightPlan, config: V3Config, rotary: Rotary, *, dense: bool) -> Block:
    inner = plan / "mlp"
    mlp = (
        Mlp(inner, StoredMlp.of(inner, config.hidden_size, config.intermediate_size)) if dense else _moe(inner, config)
    )
    return Block(plan, config.hidden_size, config.rms_norm_eps, Attention(plan / "self_attn", config, rotary), mlp)


class DeepseekV3(Decoder):
    config: V3Config

    def __init__(self, plan: WeightPlan) -> None:
        config = plan.checkpoint.parse_config(V3Config)
        self.rotary = Rotary(
            plan,
            config.frequencies(config.qk_rope_head_dim),
            interleaved=config.rope_interleave,
            magnitude=config.scaling.magnitude,
        )
        blocks = []
        for index in range(config.num_hidden_layers):
            dense = index < config.first_k_dense_replace or index % config.moe_layer_freq > 0
            blocks.append(_block(plan / "model.layers" / index, config, self.rotary, dense=dense))
        super().__init__(plan, config, blocks)


class NextN:
    """One more block, fed the next token and the final state. Its dimensions and its rope are the target's."""

    def __init__(self, plan: WeightPlan, target: DeepseekV3) -> None:
        config = target.config
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self._enorm, self._hnorm = RmsNorm(plan, "enorm", hidden, eps), RmsNorm(plan, "hnorm", hidden, eps)
        self._eh_proj = Linear(plan, 2 * hidden, {"eh_proj": hidden}, published="dense", float32=True)
        self._block = _block(plan, config, target.rotary, dense=False)
        self._norm = RmsNorm(plan, "shared_head.norm", hidden, eps)
        self._embedding = target.embedding
        self.state_width = hidden
        copies = tuple(f"{plan.prefix}{name}.weight" for name in ("embed_tokens", "shared_head.head"))
        plan.ignore(lambda name: name in copies)

    def target_state(self, step: Step, hidden: Tensor) -> Tensor:
        return hidden

    def remember(self, step: Step, state: Tensor) -> None:
        norm, attention = self._block.sublayers[0]
        assert isinstance(attention, Attention)
        attention.remember(step, norm(step, self._join(step, state)))

    def forward(self, step: Step, state: Tensor) -> Tensor:
        return run_blocks(step, [self._block], self._norm, self._join(step, state), self.state_buffer(step))

    def _join(self, step: Step, state: Tensor) -> Tensor:
        width = self.state_width
        joined = step.buffer("nextn.joined", 2 * width)
        self._hnorm(step, state, joined[:, width:])
        residual = self._embedding.look_up(step, step.buffer("residual", width, dtype=torch.float32))
        self._enorm(step, residual, joined[:, :width])
        return self._eh_proj(step, joined, residual)

    def state_buffer(self, step: Step) -> Tensor:
        return step.buffer("nextn.state", self.state_width)

    def read_out(self, step: Step, state: Tensor) -> Tensor:
        return state
