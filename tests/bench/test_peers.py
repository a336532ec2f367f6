"""The kernel contests' problems, checks and table. The reference ops stand in for the GPU's."""

import json
import sys
import time
from contextlib import ExitStack
from dataclasses import replace

import msgspec
import pytest
import torch

from benchmarks.kernel_contest import grouped, ours
from benchmarks.kernel_contest.checks import check
from benchmarks.kernel_contest.command import run
from benchmarks.kernel_contest.contest import ContestRun
from benchmarks.kernel_contest.problems import Gemm, Mla, Moe, SparseAttention
from benchmarks.kernel_contest.results import Outcome, Result, table
from benchmarks.kernel_contest.roster import CONTESTS, OURS

MOE = Moe(format="mxfp4", hidden=256, inner=128, num_chosen=2, limit=0.2, num_experts=4, sizes=(1, 9), device="cpu")
GEMM = Gemm(fp8=False, shapes=((256, 192),), sizes=(1, 40), device="cpu")
RESULT = Result(
    mode="", shape="", num_rows=4, num_bytes=2e6, flops=1e8, fp8=False, error=0, correct=True, invariant=True
)
MLA = Mla(heads=(2,), batch_sizes=(1, 2), context_tokens=128, device="cpu")
SPARSE = SparseAttention(heads=(2,), steps=((1, 3), (2, 1)), context_tokens=256, num_selected=20, device="cpu")


@pytest.mark.parametrize(
    ("problem", "entry"),
    [
        (MOE, ours.moe),
        (replace(MOE, format="fp8", limit=None), ours.moe),
        (grouped.Prefill(heads=4, kv_heads=2, sizes=(80,), device="cpu"), grouped.lockstep),
        (GEMM, ours.gemm),
        (replace(GEMM, fp8=True), ours.gemm),
        (MLA, ours.mla),
        (SPARSE, ours.sparse_attention),
    ],
)
def test_the_answers_agree_with_the_reference_ops(problem, entry):
    (bind,) = entry(problem).values()
    for case in problem.cases():
        assert check("", bind, case).error < 0.01
        for row, inputs in case.alone.items():
            assert (bind(*inputs)().flatten() - case.expected[row]).norm() < 0.01 * case.expected[row].norm()


def test_the_floor_counts_distinct_experts():
    single, many = MOE.cases()
    expert_bytes = 3 * 256 * 128 * (1 / 2 + 1 / 32)
    assert single.num_bytes == 2 * expert_bytes
    assert 3 * expert_bytes < many.num_bytes <= 4 * expert_bytes


@pytest.mark.parametrize(
    ("spoil", "correct", "invariant"),
    [
        (lambda out: None, True, True),
        (lambda out: out[17:18].mul_(1.05), False, True),  # A row that is not sampled.
        (lambda out: out[17:18, 0].fill_(torch.nan), False, True),
        (lambda out: out[:, 0].view(torch.int16).add_(len(out) > 1), True, False),
    ],
)
def test_one_wrong_row_or_one_changed_bit_is_found(spoil, correct, invariant):
    def bind(x, weight, scales):
        out = (x.double() @ weight.double().T).bfloat16()
        spoil(out)
        return lambda: out

    case = list(GEMM.cases())[-1]
    result = check("", bind, replace(case, alone={row: case.alone[row] for row in (0, 39)}))
    assert (result.correct, result.invariant) == (correct, invariant)


def test_the_table_gives_ratios_and_names_who_is_absent():
    def result(entrant, us, invariant):
        return msgspec.structs.replace(RESULT, entrant=entrant, invariant=invariant, us=us, floor_us=10)

    outcome = Outcome("mxfp4-moe", [result(OURS, 20, True), result("Marlin", 25, False)], absent={"Humming": "humming"})
    assert [line.split() for line in table(outcome)][2:] == [
        ["4", "Lockstep", "20.0", "10.0", "50%", "0.0e+00", "yes"],
        ["Marlin", "25.0", "10.0", "40%", "1.25", "0.0e+00", "no"],
        ["Humming", "is", "absent:", "humming", "not", "found"],
    ]
    assert outcome.passed
    assert not Outcome("mxfp4-moe", [result(OURS, 20, False)]).passed


def test_a_peer_is_found_by_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    flashmla = CONTESTS["mla"].entrants[1]
    (tmp_path / "vllm").mkdir()
    assert flashmla.lacks() == ["vllm/_flashmla_C*"]
    (tmp_path / "vllm" / "_flashmla_C.abi3.so").touch()
    assert not flashmla.lacks()


def test_entrants_that_die_or_dawdle_are_reported_and_the_rest_are_timed(tmp_path, monkeypatch):
    ceilings = pytest.importorskip("lockstep.bench.ceilings")  # It needs Triton.
    (python := tmp_path / "python").write_text(
        f"""#!/bin/sh
        case $4 in
          Lockstep) echo '{msgspec.json.encode([RESULT]).decode()}'; for us in 3 5; do read _; echo "$us"e-6; done ;;
          cuBLAS) echo "no handle" >&2; exit 7 ;;
          *) exec sleep 60 ;;
        esac"""
    )
    python.chmod(0o755)
    (tmp_path / "deep_gemm").mkdir()
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.syspath_prepend(tmp_path)
    with ExitStack() as stack:
        contest = ContestRun(stack, "bf16-gemm")
        contest.wait_prepared(time.monotonic() + 3)
        outcome = contest.time(ceilings.Ceilings(1e12, 1e14, 2e14), 2, 0)
    assert [(r.entrant, r.us, r.floor_us) for r in outcome.results] == [(OURS, pytest.approx(4), pytest.approx(2))]
    assert outcome.failed == {"cuBLAS": "no handle\n(ended with status 7)", "DeepGEMM": "(stopped for taking too long)"}
    assert not outcome.passed


@pytest.mark.gpu
def test_the_command_checks_and_times_every_case(tmp_path):
    path = tmp_path / "results.json"
    assert run(["--only", "bf16-gemm", "--passes", "1", "--rest", "0", "--json", str(path)]) == 0
    (contest,) = json.loads(path.read_text())["contests"]
    for entrant in (OURS, "cuBLAS"):
        assert [r["num_rows"] for r in contest["results"] if r["entrant"] == entrant] == [1, 4, 32, 4096] * 2
