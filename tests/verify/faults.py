"""Faults that other servers have shipped, each planted by patching the engine from outside."""

import shutil
import threading
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from lockstep.layers import moe
from lockstep.ops.cpu import CpuOps
from lockstep.ops.types import Matrix
from lockstep.runner.drafting import DraftRunner
from lockstep.runner.logprobs import ExtraLogprobs
from lockstep.speculation.drafters.base import Drafts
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
    begin = Drafts.begin

    def begin_early(drafts, step):
        begin(drafts, step)
        step.rows.positions.sub_(1).clamp_(min=0)

    monkeypatch.setattr(Drafts, "begin", begin_early)


def drafter_fed_unsplit_positions(monkeypatch):
    """Context parallelism deals out the drafter's rows, but leaves it the positions of the step's first rows."""
    run_stage = DraftRunner._run_stage
    split_rows = CpuOps.split_rows
    this_rank = threading.local()  # Ranks are threads.

    def draft(*arguments):
        this_rank.is_drafting = True
        run_stage(*arguments)
        this_rank.is_drafting = False

    def split_wrongly(ops, rows, split):
        split_rows(ops, rows, split)
        if getattr(this_rank, "is_drafting", False):
            split.rows.positions.copy_(torch.minimum(split.rows.positions, rows.positions[: len(split.rows)]))

    monkeypatch.setattr(DraftRunner, "_run_stage", draft)
    monkeypatch.setattr(CpuOps, "split_rows", split_wrongly, raising=False)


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
    score_prompts = ExtraLogprobs.score_prompts  # It comes between the target's pass and the verifier.

    def overwrite(logprobs, runs, extras):
        if when(runs):
            last = sum(run.num_known for run in runs) + int(logprobs._batch.runs.num_drafts.sum()) - 1
            logprobs._hidden[last, :2] = value
        score_prompts(logprobs, runs, extras)

    monkeypatch.setattr(ExtraLogprobs, "score_prompts", overwrite)


def at_depth(depth):
    return lambda runs: any(run.depth == depth for run in runs)
