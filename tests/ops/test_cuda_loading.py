"""Experts that are packed several at a time have the bytes that each would have had by itself."""

import json

import pytest
import torch

from lockstep.weights.loader import Loader
from lockstep.weights.plan import WeightPlan
from lockstep.weights.sources.dummy import DummyCheckpoint
from tests.ops.checks import TILED, on

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


class RandomScales(DummyCheckpoint):
    def read(self, source, index, device):
        values = super().read(source, index, device)
        if source.fill != "constant":
            return values
        generator = torch.Generator().manual_seed(sum(source.name.encode()))
        exponents = torch.randint(-9, 0, values.shape, generator=generator)
        return torch.exp2(exponents).to(device).to(source.dtype)


@on(TILED)
@pytest.mark.parametrize("published", ["dense", "fp8", "mxfp4"])
def test_experts_packed_in_batches(inputs, published, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": FP8}))
    plan = WeightPlan(RandomScales(tmp_path, {}))
    shapes = {"gate": (192, 256), "up": (192, 256), "down": (256, 192)}
    mlps = [[plan.stored(f"{n}.{name}", *shape, published) for name, shape in shapes.items()] for n in range(6)]
    weight = plan.experts(mlps)
    (layer,) = plan.expert_layers
    monkeypatch.setattr(
        "lockstep.weights.loader._BATCH_BYTES", 3 * plan.bytes_per_expert(layer, "cuda", torch.bfloat16)
    )
    loader = Loader(plan.checkpoint, inputs.ops, torch.bfloat16)
    layer.load(loader)
    for index, loaded in enumerate(zip(weight.value.gate_up, weight.value.down, strict=True)):
        for actual, expected in zip(loaded, layer.read(loader, index), strict=True):
            assert actual.tiled
            assert torch.equal(actual.data.view(torch.uint8), expected.data.view(torch.uint8))
            assert expected.scales is None or torch.equal(actual.scales, expected.scales)
