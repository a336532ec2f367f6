"""DeepSeek-V2, V3/R1 and V3.2, and their NextN layer."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lockstep.layers.basic import GroupedLinear, Input, Linear, PendingNorm, RmsNorm
from lockstep.layers.decoder import DecoderBlock, run_blocks
from lockstep.layers.indexer import KEY_WIDTHS, Indexer
from lockstep.layers.mlp import Mlp, StoredMlp
from lockstep.layers.moe import Moe
from lockstep.layers.rope import Positive, Rotary
from lockstep.layers.step import Step, Tap
from lockstep.models.base import Decoder
from lockstep.models.config import Count, EvenSize, ModelConfig, Size, require
from lockstep.models.config_keys import Keys, rename, take_layer_types, take_num_leading
from lockstep.models.drafting import holds_tensors
from lockstep.models.family import Family
from lockstep.ops.types import Matrix, Rope, Routing
from lockstep.ops.update import Update
from lockstep.protocol.streams import Stream
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan
from lockstep.weights.reshape import slice_groups, transpose_groups


class V3Config(ModelConfig, frozen=True, kw_only=True):
    intermediate_size: Size
    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: EvenSize
    v_head_dim: Size
    rope_interleave: bool = True

    first_k_dense_replace: Count
    moe_layer_freq: Size = 1
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Count | None
    num_experts_per_tok: Size
    n_group: Size | None = None
    topk_group: Size | None = None
    scoring_func: Literal["softmax", "sigmoid"]
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"]
    norm_topk_prob: bool
    routed_scaling_factor: Positive

    @classmethod
    def respell(cls, keys: Keys) -> None:
        super().respell(keys)
        rename(keys, "num_experts", "n_routed_experts")
        rename(keys, "num_local_experts", "n_routed_experts")
        take_num_leading(keys, "first_k_dense_replace", "dense", "sparse")
        cls._take_layer_types(keys)

    @staticmethod
    def _take_layer_types(keys: Keys) -> None:
        take_layer_types(keys, "full_attention")

    def __post_init__(self) -> None:
        routing = self.routing
        require(self.n_routed_experts % routing.num_groups == 0, "n_group must divide n_routed_experts")
        require(routing.top_groups <= routing.num_groups, "topk_group exceeds n_group")
        num_eligible = self.n_routed_experts // routing.num_groups * routing.top_groups
        require(
            self.num_experts_per_tok <= num_eligible, "num_experts_per_tok exceeds the number of experts to choose from"
        )

    @property
    def routing(self) -> Routing:
        is_grouped = self.topk_method != "greedy"
        return Routing(
            scoring=self.scoring_func,
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            num_groups=(self.n_group or 1) if is_grouped else 1,
            top_groups=(self.topk_group or 1) if is_grouped else 1,
            group_terms=2 if self.topk_method == "noaux_tc" else 1,
        )

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace and layer % self.moe_layer_freq == 0


class V32Config(V3Config, frozen=True, kw_only=True):
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048

    @staticmethod
    def _take_layer_types(keys: Keys) -> None:
        take_layer_types(keys, "indexed_attention", "deepseek_sparse_attention")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.q_lora_rank, "the indexer needs q_lora_rank")
        require(self.index_head_dim in KEY_WIDTHS, f"index_head_dim must be one of {KEY_WIDTHS}")
        require(self.index_head_dim >= self.qk_rope_head_dim, "index_head_dim is below qk_rope_head_dim")


class V32Indexer:
    """V3.2's choice of the positions that a row attends to."""

    def __init__(self, plan: WeightPlan, config: V32Config, rotary: Rotary) -> None:
        assert config.q_lora_rank is not None
        hidden = config.hidden_size
        num_heads = config.index_n_heads
        width = config.index_head_dim
        self._choose = Indexer(plan, config, config.q_lora_rank)
        self._wk = Linear(plan, hidden, {"wk": width})
        self._k_norm = RmsNorm(plan, "k_norm", width, 1e-6, bias=True)
        self._weights_proj = Linear(plan, hidden, {"weights_proj": num_heads}, published="dense", float32=True)
        self.input_projections = [self._wk, self._weights_proj]
        self._keys = plan.stream(Stream(width, index_keys=True, replicated=True))
        self._rotary = rotary

    @property
    def _rope(self) -> Rope:
        return self._rotary.at(0, interleaved=False)

    def remember(self, step: Step, x: Input) -> None:
        step.ops.store(self._wk(step, x)[:, None], step.caches[self._keys], step.rows, self._k_norm.value, self._rope)

    def prepare(self, step: Step, x: Input) -> Tensor:
        """Write the rows' keys. Returns the heads' weights, without the paper's factor, which changes no ranking."""
        weights, _ = step.both(partial(self._weights_proj, step, x), partial(self.remember, step, x))
        return weights

    def __call__(self, step: Step, q_latent: PendingNorm, weights: Tensor) -> Tensor:
        return self._choose(step, q_latent, weights, step.caches[self._keys], self._rope)


class Attention:
    """Multi-head latent attention, always in the absorbed form, so that prefill and decode sum alike."""

    def __init__(self, plan: WeightPlan, config: V3Config, rotary: Rotary) -> None:
        hidden = config.hidden_size
        q_rank = config.q_lora_rank
        kv_rank = config.kv_lora_rank
        nope = config.qk_nope_head_dim
        rope = config.qk_rope_head_dim
        value = config.v_head_dim
        heads = plan.layout.attention.share(config.num_attention_heads)
        q_width = heads * (nope + rope)

        def keys_transposed(kv_b: Matrix) -> Matrix:
            return transpose_groups(slice_groups(kv_b, 0, nope))

        def values(kv_b: Matrix) -> Matrix:
            return slice_groups(kv_b, nope, nope + value)

        query = {"q_a_proj": q_rank} if q_rank else {"q_proj": q_width}
        self._down = Linear(plan, hidden, query | {"kv_a_proj_with_mqa": kv_rank + rope})
        self._q_norm = RmsNorm(plan, "q_a_layernorm", q_rank, config.rms_norm_eps) if q_rank else None
        self._q_b = Linear(plan, q_rank, {"q_b_proj": q_width}) if q_rank else None
        self._kv_norm = RmsNorm(plan, "kv_a_layernorm", kv_rank, config.rms_norm_eps)
        if plan.has("k_b_proj.weight"):  # A GGUF file has them in the absorbed form already.
            self._w_k = GroupedLinear(plan, "k_b_proj", kv_rank, nope, heads)
            self._w_v = GroupedLinear(plan, "v_b_proj", value, kv_rank, heads)
            plan.ignore_tensors("kv_b_proj.weight")
        else:
            self._w_k = GroupedLinear(plan, "kv_b_proj", nope + value, kv_rank, heads, keys_transposed)
            self._w_v = GroupedLinear(plan, "kv_b_proj", nope + value, kv_rank, heads, values)
        self._o_proj = Linear(plan, heads * value, {"o_proj": hidden})
        self._indexer = V32Indexer(plan / "indexer", config, rotary) if isinstance(config, V32Config) else None
        self.input_projections = [self._down] if q_rank else []  # Otherwise `_down` is cut by heads.
        if self._indexer:
            self.input_projections += self._indexer.input_projections
        self._latent = plan.stream(Stream(kv_rank + rope, fp8_channels=kv_rank, replicated=True))
        self._config = config
        self._rotary = rotary
        self._heads = heads
        scaling = config.rope_scaling
        self._scale = (nope + rope) ** -0.5 * scaling.gain(scaling.mscale_all_dim) ** 2

    def remember(self, step: Step, x: Input) -> None:
        """Write the rows' cache entries, and nothing else."""
        _, kv = self._down.split(step, x)
        self._store(step, kv)
        if self._indexer:
            self._indexer.remember(step, x)

    def __call__(self, step: Step, x: Input) -> Update:
        own, out = self._attend_sparsely(step, x, self._indexer) if self._indexer else self._attend(step, x)
        values = self._w_v(own, out, own.buffer("attention.values", len(self._heads), self._config.v_head_dim))
        return step.join_queries(own, self._o_proj(own, values.flatten(1)), counts=self._heads.counts)

    def _attend(self, step: Step, x: Input) -> tuple[Step, Tensor]:
        """The rows whose attention this rank computes, and their heads' results in the cache's terms."""
        q, kv = self._down.split(step, x)
        own, (q,) = step.own_queries(q)
        absorbed, _ = step.both(partial(self._queries, own, q), partial(self._store, step, kv), second_can_wait=True)
        out = own.buffer("attention", len(self._heads), self._config.kv_lora_rank)
        own.ops.latent_attention(absorbed, step.caches[self._latent], own.rows, self._scale, out)
        return own, out

    def _attend_sparsely(self, step: Step, x: Input, indexer: V32Indexer) -> tuple[Step, Tensor]:
        """The indexer's keys and its choice each run beside one half of the queries' projection."""
        projected, weights = step.both(partial(self._down.split, step, x), partial(indexer.prepare, step, x))
        q, kv = projected
        assert weights is not None and self._q_norm is not None
        own, (q, weights) = step.own_queries(q, weights)
        q_latent = PendingNorm(q, self._q_norm.value)

        def store_and_project() -> Tensor:
            self._store(step, kv)
            return self._queries(own, q)

        absorbed, selected = step.both(store_and_project, partial(indexer, own, q_latent, weights))
        cache = step.caches[self._latent]
        out = own.buffer("attention", len(self._heads), self._config.kv_lora_rank)
        own.ops.sparse_attention(absorbed, own.rows, self._scale, out, cache=cache, selected=selected)
        return own, out

    def _store(self, step: Step, kv: Tensor) -> None:
        rope = self._rotary.at(self._config.kv_lora_rank)
        step.ops.store(kv[:, None], step.caches[self._latent], step.rows, self._kv_norm.value, rope)

    def _queries(self, step: Step, q: Tensor) -> Tensor:
        """The queries in the cache's terms, from their low-rank form if the model has one."""
        kv_rank = self._config.kv_lora_rank
        nope = self._config.qk_nope_head_dim
        if self._q_norm and self._q_b:
            q = self._q_b(step, PendingNorm(q, self._q_norm.value))
        q = q.view(len(step.rows), len(self._heads), -1)
        absorbed = step.buffer("absorbed", len(self._heads), self._latent.width)
        self._w_k(step, q[:, :, :nope], absorbed[:, :, :kv_rank])
        step.ops.rotate(q[:, :, nope:], self._rotary.at(0), step.rows, absorbed[:, :, kv_rank:])
        return absorbed


def _rotary(plan: WeightPlan, config: V3Config) -> Rotary:
    frequencies = config.frequencies(config.qk_rope_head_dim)
    return Rotary(plan, frequencies, interleaved=config.rope_interleave, magnitude=config.rope_scaling.magnitude)


def _dense_mlp(plan: WeightPlan, config: V3Config) -> Mlp:
    return Mlp(plan, StoredMlp.of(plan, config.hidden_size, config.intermediate_size))


def _moe(plan: WeightPlan, config: V3Config) -> Moe:
    hidden = config.hidden_size
    count = config.n_routed_experts
    width = config.moe_intermediate_size
    routed = [StoredMlp.of(plan / "experts" / number, hidden, width) for number in range(count)]
    shared = None
    if config.n_shared_experts:
        shared = StoredMlp.of(plan / "shared_experts", hidden, width * config.n_shared_experts)
    bias = None
    if config.topk_method == "noaux_tc":
        bias = plan.floats(plan.source("gate.e_score_correction_bias", (count,), torch.float32))
    return Moe(plan, routed, config.routing, config.num_experts_per_tok, shared=shared, bias=bias)


class DeepseekV3(Decoder):
    def __init__(self, plan: WeightPlan, config: V3Config) -> None:
        rotary = _rotary(plan, config)
        blocks = []
        for index in range(config.num_hidden_layers):
            layer = plan / "model.layers" / index
            mlp = _moe(layer / "mlp", config) if config.has_experts(index) else _dense_mlp(layer / "mlp", config)
            attention = Attention(layer / "self_attn", config, rotary)
            blocks.append(DecoderBlock(layer, config.hidden_size, config.rms_norm_eps, attention, mlp))
        super().__init__(plan, config, blocks)


class NextN:
    """One more block, fed the next token and the final state. The embedding and the head are the target's."""

    def __init__(self, plan: WeightPlan, config: V3Config, target: DeepseekV3) -> None:
        # It follows the model's last layer, or is the only layer of a checkpoint of its own.
        is_alone = config.num_stored_layers == 1 and not plan.has("model.layers.1.eh_proj.weight")
        plan = plan.only(f"model.layers.{0 if is_alone else config.num_stored_layers}")
        plan.ignore_tensors("embed_tokens.weight", "shared_head.head.weight")  # Copies of the target's.
        hidden = config.hidden_size
        eps = config.rms_norm_eps
        self._enorm = RmsNorm(plan, "enorm", hidden, eps)
        self._hnorm = RmsNorm(plan, "hnorm", hidden, eps)
        self._eh_proj = Linear(plan, 2 * hidden, {"eh_proj": hidden}, published="dense", float32=True)
        moe = _moe(plan / "mlp", config)
        self._attention = Attention(plan / "self_attn", config, _rotary(plan, config))
        self._block = DecoderBlock(plan, hidden, eps, self._attention, moe)
        self._norm = RmsNorm(plan, "shared_head.norm", hidden, eps)
        self._embedding = target.embedding
        self.state_width = hidden
        self.tap: Tap | None = None

    def state_buffer(self, step: Step) -> Tensor:
        return step.buffer("nextn.state", self.state_width)

    def remember(self, step: Step, state: Tensor) -> None:
        self._attention.remember(step, self._block.attention_norm(step, self._join(step, state)))

    def forward(self, step: Step, state: Tensor) -> Tensor:
        return run_blocks(step, [self._block], self._norm, self._join(step, state), self.state_buffer(step))

    def read_out(self, step: Step, state: Tensor) -> Tensor:
        return state

    def _join(self, step: Step, state: Tensor) -> Tensor:
        width = self.state_width
        joined = step.buffer("nextn.joined", 2 * width)
        self._hnorm(step, state, joined[:, width:])
        residual = self._embedding.look_up(step, step.buffer("residual", width, dtype=torch.float32))
        self._enorm(step, residual, joined[:, :width])
        return self._eh_proj(step, joined, residual)


def _find_own_drafter(checkpoint: Checkpoint, config: V3Config) -> str | None:
    prefix = f"model.layers.{config.num_stored_layers}."
    return "NEXTN" if config.num_nextn_predict_layers and holds_tensors(checkpoint, prefix) else None


def _family(config: type[V3Config], defaults: dict[str, Any]) -> Family:
    return Family(
        config=config, build=DeepseekV3, defaults=defaults, build_nextn=NextN, find_own_drafter=_find_own_drafter
    )


_V2_DEFAULTS = {
    "first_k_dense_replace": 0,
    "n_shared_experts": 2,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
}
_V3_DEFAULTS = {
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
V2 = _family(V3Config, _V2_DEFAULTS)
V3 = _family(V3Config, _V3_DEFAULTS)
V32 = _family(V32Config, _V3_DEFAULTS)
