"""A family that Lockstep does not have: blocks whose attention has one key and value for all heads, and no rope."""

from lockstep.layers.basic import Linear
from lockstep.layers.decoder import DecoderBlock
from lockstep.layers.mlp import Mlp, StoredMlp
from lockstep.models.base import Decoder
from lockstep.models.config import ModelConfig, Size
from lockstep.models.family import Family
from lockstep.protocol.streams import Stream


class TinyConfig(ModelConfig, frozen=True, kw_only=True):
    head_size: Size
    mlp_size: Size


class Attention:
    def __init__(self, plan, config):
        self._width = config.head_size
        q_width = config.num_attention_heads * self._width
        self._qkv = Linear(plan, config.hidden_size, {"q": q_width, "k": self._width, "v": self._width})
        self._out = Linear(plan, q_width, {"out": config.hidden_size})
        self._keys = plan.stream(Stream(self._width))
        self._values = plan.stream(Stream(self._width))

    def __call__(self, step, x):
        q, k, v = (part.view(len(x), -1, self._width) for part in self._qkv.split(step, x))
        keys = step.caches[self._keys]
        values = step.caches[self._values]
        step.ops.store(k, keys, step.rows)
        step.ops.store(v, values, step.rows)
        heads = step.buffer("attention", *q.shape[1:])
        step.ops.attention(q, keys, values, step.rows, self._width**-0.5, heads)
        return self._out(step, heads.flatten(1))


def build(plan, config):
    blocks = []
    for index in range(config.num_hidden_layers):
        layer = plan / "model.layers" / index
        mlp = Mlp(layer, StoredMlp.of(layer / "mlp", config.hidden_size, config.mlp_size))
        attention = Attention(layer / "attention", config)
        blocks.append(DecoderBlock(layer, config.hidden_size, config.rms_norm_eps, attention, mlp))
    return Decoder(plan, config, blocks)


TINY = Family(config=TinyConfig, build=build, defaults={"head_size": 16})
