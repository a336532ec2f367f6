"""Faults that other servers have shipped, each planted by patching the engine from outside."""

import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from lockstep.layers import moe
from lockstep.ops.cpu import CpuOps
from lockstep.ops.types import Matrix
from lockstep.parallel.context import Split
from lockstep.runner.runner import Runner
from lockstep.startup import start
from lockstep.weights import loader
from tests.engine.driving import TOYS


def after_loading(monkeypatch, damage):
    load = start.load_weights

    def load_and_damage(models, *arguments):
        load(models, *arguments)
        damage(models)

    monkeypatch.setattr(start, "load_weights", load_and_damage)


def loaded(plan, name):
    """The last matrix of that name."""
    weights = [weight for weight in plan.weights if isinstance(weight.value, Matrix)]
    return [weight.value for weight in weights if name in weight.sources[0].name][-1]


def drafter_without_its_shared_expert(monkeypatch):
    """The target fuses its shared experts, and the drafter takes that for its own being fused too."""
    init = moe.Moe.__init__

    def forget(layer, plan, *arguments, shared=None, **options):
        if plan.lookahead and plan.fuse_shared_experts:
            plan.leave_to_other_ranks(shared)
            shared = None
        init(layer, plan, *arguments, shared=shared, **options)

    monkeypatch.setattr(moe.Moe, "__init__", forget)


def packing_skipped(monkeypatch):
    """The bytes stay in rows, under the label of the kernels' layout."""

    def copy_as_is(ops, source, unit_bytes, panels):
        panels.zero_()[: source.numel()] = source.flatten()

    monkeypatch.setattr(CpuOps, "_pack", copy_as_is, raising=False)


def fnuz_conversion_skipped(monkeypatch):
    monkeypatch.setattr(loader, "to_fnuz", lambda matrix: replace(matrix, fnuz=True))


def drafter_fed_early_positions(monkeypatch):
    """Its proposals begin one position early."""
    run_stage = Runner._run_stage

    def shifted(runner, stage, num_slots):
        run_stage(runner, stage, num_slots)
        if stage.__name__ == "<lambda>":
            runner.batch.cursors.positions.sub_(1).clamp_(min=0)

    monkeypatch.setattr(Runner, "_run_stage", shifted)


def drafter_fed_unsplit_positions(monkeypatch):
    """Context parallelism deals out the drafter's rows, but leaves it the positions of the step's first rows."""
    run_stage, fill, drafting = Runner._run_stage, Split.fill, set()

    def draft(runner, stage, num_slots):
        drafting.add(id(runner._layout))
        run_stage(runner, stage, num_slots)
        drafting.remove(id(runner._layout))

    def fill_wrongly(split, layout, whole):
        fill(split, layout, whole)
        if id(layout) in drafting:
            split.rows.positions.copy_(torch.minimum(split.rows.positions, whole.positions[: len(split.rows)]))

    monkeypatch.setattr(Runner, "_run_stage", draft)
    monkeypatch.setattr(Split, "fill", fill_wrongly)


def drafter_scrambled_in_memory(monkeypatch, name):
    def scramble(planned):
        data = loaded(planned.draft, name).data
        data.view(torch.uint8).copy_(data.view(torch.uint8).roll(64, dims=1))

    after_loading(monkeypatch, scramble)


def drafter_scrambled_on_disk(tmp_path):
    """A copy of the toy V3's separate drafter, which agrees with any reference computed from it."""
    folder = shutil.copytree(TOYS / "deepseek-v3-nextn", tmp_path / "drafter")
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    (name,) = (name for name in tensors if "eh_proj" in name)
    tensors[name] = tensors[name].roll(7, dims=0)
    save_file(tensors, file)
    return str(folder)


def scratch_overwritten(monkeypatch, when, value=0.5):
    """Something else writes over part of the last row's final state, in the steps whose runs satisfy `when`."""
    score_prompts = Runner._score_prompts  # It comes between the target's pass and the verifier.

    def overwrite(runner, runs, extras):
        if when(runs):
            last = sum(run.num_known for run in runs) + int(runner.batch.runs.num_drafts.sum()) - 1
            runner._hidden[last, :2] = value
        score_prompts(runner, runs, extras)

    monkeypatch.setattr(Runner, "_score_prompts", overwrite)


def at_depth(depth):
    return lambda runs: any(run.depth == depth for run in runs)
