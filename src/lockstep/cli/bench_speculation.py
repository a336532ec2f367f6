"""`lockstep bench speculation`, which runs the engine in this process."""

import os
from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from lockstep.cli.arguments import Parser
from lockstep.cli.flags import ENGINE_FLAGS
from lockstep.cli.resolve import build, resolve
from lockstep.client.records import read_records
from lockstep.client.reports import write_html
from lockstep.frontend.text import FrontendSettings, TextModel, load_text_model
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.messages import Sampling
from lockstep.protocol.settings import Settings
from lockstep.system.processes import frozen_heap


def run(name: str, summary: str, arguments: list[str]) -> int:
    parser = Parser(
        f"lockstep bench {name}", "%(prog)s --model-path MODEL --prompts FILE [flags]", summary, ENGINE_FLAGS
    )
    parser.add_argument("--prompts", type=Path, required=True, help="Rows of `prompt` and, optionally, `category`.")
    parser.add_argument(
        "--num-prompts", type=int, default=3, help="Requests a trial, for each that runs at once. Default: 3."
    )
    parser.add_argument("--max-new-tokens", type=int, default=128, help="Default: 128.")
    parser.add_argument("--temperature", type=float, default=0.0, help="Default: 0.")
    parser.add_argument(
        "--depths", type=int, nargs="+", default=[], help="Default: the odd ones, and the engine's deepest."
    )
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1], help="Requests at once. Default: 1.")
    parser.add_argument("--rounds", type=int, default=3, help="At least 2. Default: 3.")
    parser.add_argument(
        "--load-twice", action="store_true", default=False, help="Run depth 0 on a second engine, which has no drafter."
    )
    parser.add_argument("--plot", type=Path, default=None, help="Write an HTML page of bar charts here.")
    fields = resolve(parser.read(arguments, log_level="warning"), os.environ)
    if fields["rounds"] < 2 or min(fields["num_prompts"], *fields["depths"], *fields["concurrency"]) < 1:
        raise SettingsError("--rounds must be at least 2, and --num-prompts, --depths and --concurrency at least 1")
    fields |= {
        "speculative_adaptive": True,
        "speculative_num_steps": max(fields["depths"], default=fields.get("speculative_num_steps")),
    }
    settings = build(Settings, {"max_running_requests": max(fields["concurrency"])} | fields)
    if settings.speculative_algorithm == "NONE" or settings.tp_size > 1:
        raise SettingsError("this benchmark needs a drafter, and runs on one rank")
    text = load_text_model(settings, build(FrontendSettings, fields))
    categories = _read_prompts(fields["prompts"], text)
    sampling = Sampling(
        max_new_tokens=fields["max_new_tokens"], temperature=fields["temperature"], stop_token_ids=text.eos_ids
    )

    from lockstep.bench.speculation import Cell, compare_depths, judge, speed_up  # These import PyTorch.
    from lockstep.engine.core import Core
    from lockstep.startup.device import limit_torch_threads

    limit_torch_threads(settings)
    core, cells, charts = Core(settings), [], []
    plain = (
        Core(replace(settings, speculative_algorithm="NONE", speculative_draft_model_path=None))
        if fields["load_twice"]
        else None
    )
    deepest = core.info.settings.speculative_num_steps or 0
    depths = [0, *(fields["depths"] or [*range(1, deepest, 2), deepest]), None]
    print(f"{core.info.fingerprint}, drafting with {core.info.settings.speculative_algorithm}")
    for category, prompts in categories.items():
        for count in fields["concurrency"]:
            workload = list(islice(cycle(prompts), fields["num_prompts"] * count))
            with frozen_heap():  # As in a server.
                trials = compare_depths(core, workload, sampling, depths, count, fields["rounds"], plain)
            bars = [("auto" if trial.depth is None else trial.depth, *speed_up(trial, trials[0])) for trial in trials]
            cells.append(Cell(category, count, trials))
            charts.append((str(cells[-1]), bars))
            print(f"\n{cells[-1]}\ndepth  tokens/s  speed-up (95% range)  drafts  accept length  accepted by position")
            for trial, (label, mean, low, high) in zip(trials, bars, strict=True):
                positions = range(deepest if trial.depth is None else trial.depth)
                print(
                    f"{label:>5} {1 / fmean(trial.seconds):9.1f} {mean:8.2f}x ({low:4.2f} to {high:4.2f}) "
                    f"{trial.num_drafts / max(len(trial.accepted), 1):7.2f} {trial.accept_length:14.2f}  "
                    + " ".join(f"{trial.share_accepted(position):4.0%}" for position in positions),
                    flush=True,
                )
    print("\nverdict   target automatic (95% range)   against", *judge(cells), sep="\n")
    if fields["plot"]:
        values = {"model": settings.model_path, "fingerprint": core.info.fingerprint, "cells": charts}
        write_html(fields["plot"], "lockstep.bench", "speculation.html", **values)
    return 0


def _read_prompts(path: Path, text: TextModel) -> dict[str, list[list[int]]]:
    """Each as one user's message, by category."""
    categories = defaultdict(list)
    for record in read_records(path, {"prompt": ()}, {"category": ()}):
        conversation = text.dialect.read([{"role": "user", "content": record.text("prompt")}])
        category = record.text("category") if record.fields.get("category") else "all"
        categories[category].append(text.dialect.tokenize(text.dialect.render(conversation)))
    return categories
