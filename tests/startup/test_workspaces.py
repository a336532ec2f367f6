"""The memory plan against what the GPU's own ops ask for, at published dimensions. No tensor here has storage."""

from concurrent.futures import Executor
from dataclasses import replace

import pytest
import torch

from lockstep.experts.cells import cell_bytes
from lockstep.ops import load_ops
from lockstep.ops.types import Experts, HostTable, Matrix
from lockstep.parallel.layout import Layout
from lockstep.runner.caches import Caches
from lockstep.runner.replay import buckets
from lockstep.runner.runner import Runner
from lockstep.startup.declare import declare_models
from lockstep.startup.memory.budget import parse_gpu_bytes
from lockstep.startup.memory.forecast import forecast
from lockstep.weights.loader import Loader
from tests.engine.driving import small
from tests.startup.published import FEW_V41_LAYERS, LINES, settings_of

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter in place of a GPU")

from lockstep.ops.cuda import CudaOps, card, launch  # noqa: E402
from lockstep.ops.cuda.hopper import driver  # noqa: E402

META = torch.device("meta")
FEW_LAYERS = {"num_hidden_layers": 4}  # Every kind of layer comes up in these.
CARDS = {"h200": card.Card("sm_90", 132, True), "mi300x": card.Card("gfx942", 304, False)}


class NoCompiler(Executor):
    def submit(self, *arguments):
        """Ops take their workspaces before they would launch or compile a kernel."""


@pytest.fixture
def ops(request, monkeypatch):
    monkeypatch.setattr(card, "current", lambda: CARDS[request.param])
    monkeypatch.setattr(driver, "_compiling", {})
    token = launch.compilers.set(NoCompiler())
    yield CudaOps(META, torch.bfloat16)
    launch.compilers.reset(token)


def load(models, ops, monkeypatch):
    """Packs every matrix and one expert of each layer. Returns the bytes that all weights would take."""

    def read(loader, source, *index, **checks):
        stored = torch.empty(source.nbytes, dtype=torch.uint8, device=META)
        return stored.view(source.dtype).view(*source.shape[:-1], -1)[index]

    def experts(loader, read_expert, count, read_stacked):
        gate_up, down = read_expert(loader, 0)
        return Experts((gate_up,) * count, (down,) * count, torch.empty((count, 4), dtype=torch.int64, device=META))

    monkeypatch.setattr(Loader, "read", read)
    monkeypatch.setattr(Loader, "experts", experts)
    num_bytes = 0
    for plan in models.weight_plans:
        for weight in plan.weights:
            if weight.sources and weight.sources[0].name.endswith("tid2eid"):  # Loading it looks at its values.
                weight.value = torch.empty(weight.sources[0].shape, dtype=torch.int32, device=META)
            elif weight.sources and weight.sources[0].name.endswith("engram.embed.weight"):  # It stays on the host.
                codes = torch.empty((1, 256), dtype=torch.float8_e4m3fn, device=META)
                weight.value = HostTable(codes=codes, scales=torch.empty((1, 8), dtype=torch.uint8, device=META))
            else:
                weight.value = weight.build(Loader(plan.checkpoint, ops, torch.bfloat16))
            parts = (*weight.value.gate_up, *weight.value.down) if isinstance(weight.value, Experts) else [weight.value]
            num_bytes += sum(part.nbytes for part in parts if isinstance(part, Matrix | torch.Tensor))
    return num_bytes


def cases(gpu, quick, slow):
    return [(gpu, name) for name in quick] + [pytest.param(gpu, name, marks=pytest.mark.slow) for name in slow]


@pytest.mark.parametrize(
    ("ops", "line"),
    [
        *cases(
            "h200",
            ["r1", "v3.2", "v3.2-plain", "v3.2-small-chunks", "v4-flash-dspark", "v4-pro"],
            ["r1-large-chunks", "r1-ep", "v3.2-cp", "v4-flash", "v4-flash-q2", "v4.1"],
        ),
        *cases("mi300x", ["v4-pro"], ["r1", "v3.2"]),
    ],
    indirect=["ops"],
)
def test_no_step_takes_more_than_was_planned(ops, line, tmp_path, monkeypatch):
    changes = FEW_LAYERS | ({"dspark_target_layer_ids": [1, 2, 3]} if "dspark" in line else {})
    if line == "v4.1":
        changes = FEW_V41_LAYERS
    planned = forecast(settings_of(*LINES[line], tmp_path, **changes), parse_gpu_bytes("h200"))
    models, plan, layout = planned.models, planned.plan, planned.models.target.layout
    assert load(models, ops, monkeypatch) == pytest.approx(plan.weight_bytes, rel=0.005)

    taken_bytes = []
    ops.reserve_workspaces(plan.steps.lane_bytes)
    monkeypatch.setattr(launch.Workspace, "_grow", lambda workspace: pytest.fail("a workspace outgrew its plan"))
    take_more = launch.Workspace.take_more

    def take_and_note(workspace, *arguments):
        part = take_more(workspace, *arguments)
        taken_bytes.append(workspace._taken_bytes)
        return part

    monkeypatch.setattr(launch.Workspace, "take_more", take_and_note)
    shape = replace(plan.shape, max_recorded_rows=0)
    caches = Caches(plan.cache, plan.num_pages, shape.num_slots, shape.max_positions, META)
    runner = Runner(ops, layout, models.model, models.drafter, caches, models.draft.streams, shape)
    for phase in runner.run_largest_steps():
        for size in buckets(phase.capacity):
            phase(size)

    assert sum(lane.workspace.buffer.nbytes for lane in ops._lanes.all) == plan.steps.workspace_bytes
    assert max(taken_bytes) > max(plan.steps.lane_bytes) * 0.7  # So the bounds waste little.
    assert runner.buffer_bytes == plan.steps.scratch_bytes
    assert tuple(group.pop_buffer_sizes(META) for group in layout.groups) == plan.steps.group_buffers


@pytest.mark.parametrize("toy", ["deepseek-v3", "deepseek-v4"])
@pytest.mark.parametrize("backend", ["cuda", "cpu"])
def test_an_expert_takes_the_bytes_that_were_planned(toy, backend):
    """So that --cpu-offload-gb is met in real bytes, even where experts are too small to fill their alignment."""
    plan = declare_models(small(toy, kernel_backend=backend), Layout()).target
    layer = plan.expert_layers[0]
    loader = Loader(plan.checkpoint, load_ops(backend, torch.device("cpu"), torch.bfloat16), torch.bfloat16)
    assert plan.bytes_per_expert(layer, backend, torch.bfloat16) == cell_bytes(layer.read(loader, 0))


def test_a_workspace_without_a_plan_does_not_keep_a_copy_for_each_part():
    workspace = launch.Workspace(META)
    parts = workspace.take((torch.uint8, (1_400_000_000,)))
    parts += [workspace.take_more(torch.int32, (73_728,)) for _ in range(5)]
    assert len({part.untyped_storage().nbytes() for part in parts}) == 1
