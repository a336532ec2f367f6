"""`lockstep plan`."""

import json
import os
from typing import TYPE_CHECKING, Any

from lockstep.cli import COMMANDS
from lockstep.cli.resolve import build
from lockstep.cli.serve import make_parser, read_fields
from lockstep.protocol.errors import CapacityError
from lockstep.protocol.settings import Settings
from lockstep.system.memory import gigabytes

if TYPE_CHECKING:
    from lockstep.startup.memory.forecast import Forecast

_GPUS_PER_NODE = 8
_PARTS = {
    "system_bytes": "Driver, NCCL and other programs",
    "weight_bytes": "Weights",
    "scratch_bytes": "Scratch and logits",
    "workspace_bytes": "Kernel workspaces",
    "temporary_bytes": "Temporaries",
    "graph_bytes": "CUDA graphs",
    "communication_bytes": "Communication buffers",
    "table_bytes": "Token and page tables",
    "staging_bytes": "Staging for the host tier",
    "cache_bytes": "Cache",
    "peak_bytes": "Peak",
    "total_bytes": "Device",
}


def run(arguments: list[str]) -> int:
    """The exit status is 1 if the server would not start."""
    parser = make_parser("lockstep plan", COMMANDS["plan"])
    parser.add_argument(
        "--gpu",
        help="h100, h200, b200, a100, rtx-pro-6000, rtx-5090, rtx-4090, mi300x or a size such as 48GB. "
        "Default: this machine's device.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object in place of the table.")
    fields = read_fields(parser, arguments, os.environ)
    fields.setdefault("dist_init_addr", "node0:20000")  # Several nodes need an address to start, but not to be planned.
    settings = build(Settings, fields)

    from lockstep.startup.memory.budget import parse_gpu_bytes  # These import PyTorch, which `--help` does not need.
    from lockstep.startup.memory.forecast import forecast, suggest_tp_size

    result = forecast(settings, parse_gpu_bytes(str(fields["gpu"])) if "gpu" in fields else None)
    report = _describe(result) | _describe_host_tier(result)
    if result.needs_more_gpus and result.budget.is_dedicated:
        report["suggestion"] = _layout_flags(suggest_tp_size(result))
    print(json.dumps(report, indent=2) if fields.get("json") else "\n".join(_lines(report)))
    return 0 if report["fits"] else 1


def _describe(forecast: "Forecast") -> dict[str, Any]:
    settings = forecast.models.settings
    budget = forecast.budget
    report: dict[str, Any] = {
        "fits": forecast.plan is not None,
        "error": forecast.failure,
        "suggestion": None,
        "device": settings.device,
        "tp_size": settings.tp_size,
        "attn_dp_size": settings.attn_dp_size,
        "speculative_algorithm": settings.speculative_algorithm,
        "total_bytes": budget.total_bytes,
        "system_bytes": budget.total_bytes - budget.free_bytes,
        "host_table_bytes": forecast.models.host_table_bytes,
    }
    plan = forecast.plan
    if plan is None:
        nothing = {"cache_tokens": 0, "all_cache_tokens": 0, "max_running_requests": 0, "num_host_experts": 0}
        return report | {"weight_bytes": forecast.all_weight_bytes} | nothing
    return report | {
        "weight_bytes": plan.weight_bytes,
        "scratch_bytes": plan.steps.scratch_bytes,
        "workspace_bytes": plan.steps.workspace_bytes,
        "temporary_bytes": plan.steps.temporary_bytes,
        "graph_bytes": plan.steps.graph_bytes,
        "communication_bytes": plan.steps.communication_bytes,
        "table_bytes": plan.table_bytes,
        "cache_bytes": plan.cache_bytes,
        "peak_bytes": plan.peak_bytes,
        "cache_tokens": plan.cache_tokens,
        "all_cache_tokens": plan.cache_tokens * settings.attn_dp_size,
        "max_request_tokens": plan.max_request_tokens,
        "window_bytes_per_request": plan.window_bytes_per_request,
        "max_running_requests": plan.limits.num_slots,
        "chunked_prefill_size": plan.limits.chunk_tokens,
        "num_experts": sum(plan.experts.num_experts),
        "num_host_experts": plan.experts.total_on_host,
        "host_expert_bytes": plan.experts.host_bytes,
    }


def _describe_host_tier(forecast: "Forecast") -> dict[str, Any]:
    from lockstep.startup.tiers import check_host_tier, plan_host_tier

    settings = forecast.models.settings
    plan = forecast.plan
    tier = plan_host_tier(settings, plan) if plan else None
    if plan is None or tier is None:
        return {}
    report: dict[str, Any] = {
        "staging_bytes": plan.staging_bytes,
        "host_cache_tokens": tier.num_pages * plan.cache.pools[0].page_tokens,
        "host_cache_bytes": tier.node_bytes,
    }
    try:
        check_host_tier(settings, plan, tier)
    except CapacityError as error:
        report |= {"fits": False, "error": str(error)}
    return report


def _layout_flags(tp_size: int | None) -> str | None:
    if tp_size is None:
        return None
    return f"--tp {tp_size}" + (f" --nnodes {tp_size // _GPUS_PER_NODE}" if tp_size > _GPUS_PER_NODE else "")


def _lines(report: dict[str, Any]) -> list[str]:
    device = "GPU" if report["device"] == "cuda" else "CPU"
    lines = [f"The tightest rank of {report['tp_size']}, on a {device}. Drafter: {report['speculative_algorithm']}."]
    lines += [f"  {label:<32}{gigabytes(report[key]):>10}" for key, label in _PARTS.items() if key in report]
    lines += _capacity_lines(report) if report["fits"] else [f"It does not fit: {report['error']}."]
    if table_bytes := report["host_table_bytes"]:
        where = "of pinned host memory" if device == "GPU" else "of the checkpoint's files, which stay mapped,"
        lines.append(f"Engram's tables take {gigabytes(table_bytes)} {where} for each rank.")
    if report["suggestion"]:
        lines.append(f"With {report['suggestion']}, all of it fits on such GPUs.")
    elif not report["fits"] and device == "CPU":
        lines.append("To plan for another machine, name its GPU with --gpu.")
    return lines


def _capacity_lines(report: dict[str, Any]) -> list[str]:
    lines = [
        f"The cache holds {report['cache_tokens']:,} tokens, and a request may have {report['max_request_tokens']:,}.",
        f"The batch is at most {report['max_running_requests']}, "
        f"beside prompt chunks of {report['chunked_prefill_size']:,} tokens.",
    ]
    if report["attn_dp_size"] > 1:
        lines.append(
            f"That is for each of {report['attn_dp_size']} DP ranks, whose caches hold "
            f"{report['all_cache_tokens']:,} tokens in all."
        )
    if window_bytes := report["window_bytes_per_request"]:
        lines.append(f"A running request's windows take up to {window_bytes / 1e6:.1f} MB of the cache.")
    if "host_cache_tokens" in report:
        lines.append(
            f"The host tier holds {report['host_cache_tokens']:,} tokens, "
            f"in {gigabytes(report['host_cache_bytes'])} of each node's memory."
        )
    if report["num_host_experts"]:
        lines.append(
            f"{report['num_host_experts']:,} of {report['num_experts']:,} experts stay in host memory, "
            f"which takes {gigabytes(report['host_expert_bytes'])} for each rank."
        )
    return lines
