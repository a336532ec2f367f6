"""DeepSeek-V4 and its MTP layer: blocks over four residual streams, joined by hyper-connections."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.layers.basic import Embedding, Linear, RmsNorm
from lockstep.layers.decoder import Sublayer
from lockstep.layers.mlp import StoredMlp
from lockstep.layers.moe import Moe
from lockstep.layers.rope import RopeScaling, Rotary
from lockstep.layers.step import Array, Step
from lockstep.models.base import ignore_layers
from lockstep.models.deepseek_v4_attention import Attention
from lockstep.models.deepseek_v4_config import V4Config
from lockstep.ops.types import Format, HyperWeights, Routing
from lockstep.protocol.errors import CheckpointError
from lockstep.weights.loader import Loader
from lockstep.weights.plan import Weight, WeightPlan

SCALE_STYLE = "scale", torch.float8_e8m0fnu
NUM_STREAMS = 4
_MLP_NAMES = "w1", "w3", "w2"


class HyperConnection:
    """Reads a sublayer's input from the streams. All but the head also yield the mix that writes its result back."""

    def __init__(self, plan: WeightPlan, name: str, config: V4Config) -> None:
        is_head = name == "hc_head"
        num_terms, width = (4 if is_head else 24), NUM_STREAMS * config.hidden_size
        self._fn = plan.floats(plan.source(f"{name}_fn", (num_terms, width), torch.float32, magnitude=width**-0.5))
        self._base = plan.floats(plan.source(f"{name}_base", (num_terms,), torch.float32))
        self._scale = plan.floats(plan.source(f"{name}_scale", (1 if is_head else 3,), torch.float32, "constant", 1))
        self._config = config

    @property
    def value(self) -> HyperWeights:
        return HyperWeights(
            fn=self._fn.value,
            base=self._base.value,
            scale=self._scale.value,
            norm_eps=self._config.rms_norm_eps,
            eps=self._config.hc_eps,
            iterations=self._config.hc_sinkhorn_iters,
        )


def _hash_table(plan: WeightPlan, config: V4Config) -> Weight[Tensor]:
    count = config.n_routed_experts
    source = plan.source("gate.tid2eid", (config.vocab_size, config.num_experts_per_tok), torch.int64, "indices", count)

    def build(loader: Loader) -> Tensor:
        table = loader.read(source)
        if table.min() < 0 or table.max() >= count:
            raise CheckpointError(f"{source.name} names an expert outside 0 to {count - 1}")
        return table.int()

    return plan.declare([source], build)


def _moe(plan: WeightPlan, config: V4Config, *, hashed: bool) -> Moe:
    hidden, count, width = config.hidden_size, config.n_routed_experts, config.moe_intermediate_size
    published: Format = "fp8" if config.expert_dtype == "fp8" else "mxfp4"
    return Moe(
        plan,
        [StoredMlp.of(plan / "experts" / number, hidden, width, _MLP_NAMES, published) for number in range(count)],
        Routing(scoring=config.scoring_func, normalize=config.norm_topk_prob, scale=config.routed_scaling_factor),
        config.num_experts_per_tok,
        shared=StoredMlp.of(plan / "shared_experts", hidden, width, _MLP_NAMES),
        bias=None if hashed else plan.floats(plan.source("gate.bias", (count,), torch.float32)),
        table=_hash_table(plan, config) if hashed else None,
        limit=config.swiglu_limit or None,
    )


class Block:
    def __init__(
        self,
        plan: WeightPlan,
        config: V4Config,
        rotary: Rotary,
        *,
        ratio: int = 0,
        hashed: bool = False,
        block: int = 0,
    ) -> None:
        self.attention = Attention(plan / "attn", config, rotary, ratio, block)
        sublayers: dict[str, Sublayer] = {"attn": self.attention, "ffn": _moe(plan / "ffn", config, hashed=hashed)}
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.sublayers = [
            (HyperConnection(plan, f"hc_{name}", config), RmsNorm(plan, f"{name}_norm", hidden, eps), sublayer)
            for name, sublayer in sublayers.items()
        ]

    def remember(self, step: Step, streams: Tensor) -> None:
        (connection, norm, _), (x, mix) = self.sublayers[0], _buffers(step, streams)
        step.ops.hyper_step(streams, None, connection.value, norm.value, x, mix)
        self.attention.remember(step, x)


def _buffers(step: Step, streams: Tensor) -> tuple[Tensor, Tensor]:
    return step.buffer("hc.input", streams.shape[2]), step.buffer("hc.mix", 20, dtype=torch.float32)


def run_blocks(step: Step, blocks: Sequence[Block], streams: Tensor) -> None:
    """Each sublayer's result is written back by the step to the next."""
    (x, mix), update = _buffers(step, streams), None
    for block in blocks:
        for connection, norm, sublayer in block.sublayers:
            step.ops.hyper_step(streams, update, connection.value, norm.value, x, mix)
            update = sublayer(step, x)
    if update is not None:
        step.ops.hyper_write(streams, update, mix)


class Readout:
    """From the streams to the state that the output head takes."""

    def __init__(self, plan: WeightPlan, config: V4Config) -> None:
        self._connection = HyperConnection(plan, "hc_head", config)
        self.norm = RmsNorm(plan, "norm", config.hidden_size, config.rms_norm_eps)

    def mixed(self, step: Step, streams: Tensor) -> Tensor:
        """The state before its norm."""
        out = step.buffer("hc", streams.shape[2], dtype=torch.float32)
        step.ops.hyper_read(streams, self._connection.value, out)
        return out

    def __call__(self, step: Step, streams: Tensor, out: Tensor | None = None) -> Tensor:
        return self.norm(step, self.mixed(step, streams), out)


class DeepseekV4:
    def __init__(self, plan: WeightPlan) -> None:
        self.config = config = plan.checkpoint.parse_config(V4Config)
        plan.scale_style = SCALE_STYLE
        rope = config.qk_rope_head_dim, config.rope_theta, config.max_position_embeddings
        self.rotary = Rotary(plan, RopeScaling().frequencies(*rope), interleaved=True)
        far = Rotary(plan, config.scaling.frequencies(rope[0], config.compress_rope_theta, rope[2]), interleaved=True)
        self.embedding = Embedding(plan, "embed", config.vocab_size, config.hidden_size)
        self._blocks = [
            Block(
                plan / "layers" / i,
                config,
                far if ratio else self.rotary,
                ratio=ratio,
                hashed=i < config.num_hash_layers,
            )
            for i, ratio in enumerate(config.compress_ratios[: config.num_hidden_layers])
        ]
        self._readout = Readout(plan, config)
        self._head = Embedding(plan, "head", config.vocab_size, config.hidden_size)
        self.tapped_layers: tuple[int, ...] = ()  # A drafter's declaration: see `taps`.
        plan.ignore(lambda name: name.startswith("mtp."))
        ignore_layers(plan, "layers.", config.num_hidden_layers)

    def streams(self, step: Step) -> Tensor:
        """The float32 residual streams, [rows, 4, hidden]. After `forward` they are those of the last block."""
        return step.buffer("streams", NUM_STREAMS, self.config.hidden_size, dtype=torch.float32)

    def taps(self, step: Step) -> Tensor:
        """After `forward`, the streams' mean after each of `tapped_layers`: [rows, taps, hidden]."""
        return step.buffer("taps", len(self.tapped_layers), self.config.hidden_size)

    def embed(self, step: Step) -> Tensor:
        embedded = self.embedding.look_up(step, step.buffer("embedded", self.config.hidden_size, dtype=torch.float32))
        return step.copy(embedded[:, None], self.streams(step))

    def forward(self, step: Step, out: Tensor) -> Tensor:
        streams, done = self.embed(step), 0
        for index in sorted(self.tapped_layers):
            run_blocks(step, self._blocks[done : index + 1], streams)
            _average(step, streams, self.taps(step)[:, self.tapped_layers.index(index)])
            done = index + 1
        run_blocks(step, self._blocks[done:], streams)
        return self._readout(step, streams, out)

    def logits(self, step: Step, hidden: Tensor, out: Tensor) -> Tensor:
        return self._head.project(step, hidden, out)


def _average(step: Step, streams: Tensor, out: Tensor) -> None:
    def add_in_order(_: Array, streams: Array, out: Array) -> None:
        out[:] = (streams[:, 0] + streams[:, 1] + streams[:, 2] + streams[:, 3]) / NUM_STREAMS

    step.glue(add_in_order, streams, out)


class Mtp:
    """One more block, fed the next token and the four streams."""

    def __init__(self, plan: WeightPlan, target: DeepseekV4) -> None:
        config = target.config
        hidden, eps = config.hidden_size, config.rms_norm_eps
        plan.scale_style = SCALE_STYLE
        self._enorm, self._hnorm = RmsNorm(plan, "enorm", hidden, eps), RmsNorm(plan, "hnorm", hidden, eps)
        self._e_proj = Linear(plan, hidden, {"e_proj": hidden}, float32=True)
        self._h_proj = Linear(plan, hidden, {"h_proj": hidden}, float32=True)
        self._block = Block(plan, config, target.rotary)
        self._readout = Readout(plan, config)
        self._target = target
        self.state_width = NUM_STREAMS * hidden

    def target_state(self, step: Step, hidden: Tensor) -> Tensor:
        return self._target.streams(step)

    def remember(self, step: Step, state: Tensor) -> None:
        self._block.remember(step, self._join(step, state))

    def forward(self, step: Step, state: Tensor) -> Tensor:
        run_blocks(step, [self._block], streams := self._join(step, state))
        return streams

    def _join(self, step: Step, state: Tensor) -> Tensor:
        hidden, streams = state.shape[2], self.state_buffer(step)
        normed = self._hnorm(step, state.flatten(0, 1), step.buffer("mtp.normed", NUM_STREAMS, hidden).flatten(0, 1))
        self._h_proj(step, normed, streams.flatten(0, 1))
        embedded = self._target.embedding.look_up(step, step.buffer("embedded", hidden, dtype=torch.float32))
        projected = self._e_proj(step, self._enorm(step, embedded))

        def add_to_each() -> None:
            streams.add_(projected[:, None])

        step.ops.glue(add_to_each)
        return streams

    def state_buffer(self, step: Step) -> Tensor:
        return self._target.streams(step)

    def read_out(self, step: Step, state: Tensor) -> Tensor:
        return self._readout(step, state)
