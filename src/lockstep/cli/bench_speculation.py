"""`lockstep bench speculation`, which runs the engine in this process."""

import os
from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from lockstep.cli.arguments import Parser
from lockstep.cli.command_parser import number, positive
from lockstep.cli.flags import ENGINE_FLAGS
from lockstep.cli.resolve import build, resolve
from lockstep.client.records import read_records
from lockstep.client.reports import check_writable, write_html
from lockstep.frontend.text import FrontendSettings, TextModel, load_text_model
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.messages import Sampling
from lockstep.protocol.settings import Settings
from lockstep.system.processes import frozen_heap

if TYPE_CHECKING:
    from lockstep.bench.speculation import Scenario

# A depth, and its speed-up with the ends of the 95% interval.
_Bar = tuple[str, float, float, float]


def run(name: str, summary: str, arguments: list[str]) -> int:
    fields = _read_fields(name, summary, arguments)
    settings = build(Settings, fields)
    if settings.speculative_algorithm == "NONE" or settings.tp_size > 1:
        raise SettingsError("this benchmark needs a drafter, and runs on one rank")
    if fields["plot"]:
        check_writable(fields["plot"])
    text = load_text_model(settings, build(FrontendSettings, fields))
    categories = _read_prompts(fields["prompts"], text)
    sampling = Sampling(
        max_new_tokens=fields["max_new_tokens"], temperature=fields["temperature"], stop_token_ids=text.eos_ids
    )

    from lockstep.bench.speculation import Scenario, compare_depths, judge  # These import PyTorch.
    from lockstep.engine.core import Core
    from lockstep.startup.device import limit_torch_threads

    limit_torch_threads(settings)
    core = Core(settings)
    plain = None
    if fields["load_twice"]:
        plain = Core(replace(settings, speculative_algorithm="NONE", speculative_draft_model_path=None))
    deepest = core.info.settings.speculative_num_steps or 0
    fixed_depths = fields["depths"] or [*range(1, deepest, 2), deepest]
    depths = [0, *fixed_depths, None]
    print(f"{core.info.fingerprint}, drafting with {core.info.settings.speculative_algorithm}")

    scenarios = []
    for category, prompts in categories.items():
        for concurrency in fields["concurrency"]:
            workload = list(islice(cycle(prompts), fields["num_prompts"] * concurrency))
            with frozen_heap():  # As in a server.
                trials = compare_depths(core, workload, sampling, depths, concurrency, fields["rounds"], plain)
            scenario = Scenario(category, concurrency, trials)
            scenarios.append(scenario)
            _print_table(scenario, deepest)
    print("\nverdict   target automatic (95% range)   against", *judge(scenarios), sep="\n")
    if fields["plot"]:
        charts = [(str(scenario), _bars(scenario)) for scenario in scenarios]
        values = {"model": settings.model_path, "fingerprint": core.info.fingerprint, "charts": charts}
        write_html(fields["plot"], "lockstep.bench", "speculation.html", **values)
    return 0


def _read_fields(name: str, summary: str, arguments: list[str]) -> dict[str, Any]:
    usage = "%(prog)s --model-path MODEL --prompts FILE [flags]"
    parser = Parser(f"lockstep bench {name}", usage, summary, ENGINE_FLAGS)
    add = parser.add_argument
    add("--prompts", type=Path, required=True, help="Rows of `prompt` and, optionally, `category`.")
    add("--num-prompts", type=positive, default=3, help="Requests a trial, for each that runs at once. Default: 3.")
    add("--max-new-tokens", type=int, default=128, help="Default: 128.")
    add("--temperature", type=float, default=0.0, help="Default: 0.")
    add("--depths", type=positive, nargs="+", default=[], help="Default: the odd ones, and the engine's deepest.")
    add("--concurrency", type=positive, nargs="+", default=[1], help="Requests at once. Default: 1.")
    add("--rounds", type=number(int, 2), default=3, help="At least 2. Default: 3.")
    add("--load-twice", action="store_true", default=False, help="Run depth 0 on a second engine, with no drafter.")
    add("--plot", type=Path, default=None, help="Write an HTML page of bar charts here.")
    fields = resolve(parser.read(arguments, log_level="warning"), os.environ)
    fields["speculative_adaptive"] = True
    if fields["depths"]:
        fields["speculative_num_steps"] = max(fields["depths"])
    fields.setdefault("max_running_requests", max(fields["concurrency"]))
    return fields


def _bars(scenario: "Scenario") -> list[_Bar]:
    from lockstep.bench.speculation import speed_up

    plain = scenario.trials[0]
    return [("auto" if trial.depth is None else str(trial.depth), *speed_up(trial, plain)) for trial in scenario.trials]


def _print_table(scenario: "Scenario", deepest: int) -> None:
    print(f"\n{scenario}\ndepth  tokens/s  speed-up (95% range)  drafts  accept length  accepted by position")
    for trial, (label, mean, low, high) in zip(scenario.trials, _bars(scenario), strict=True):
        drafts_per_pass = trial.num_drafts / max(len(trial.accepted), 1)
        positions = range(deepest if trial.depth is None else trial.depth)
        shares = " ".join(f"{trial.share_accepted(position):4.0%}" for position in positions)
        print(
            f"{label:>5} {1 / fmean(trial.seconds):9.1f} {mean:8.2f}x ({low:4.2f} to {high:4.2f}) "
            f"{drafts_per_pass:7.2f} {trial.accept_length:14.2f}  {shares}",
            flush=True,
        )


def _read_prompts(path: Path, text: TextModel) -> dict[str, list[list[int]]]:
    """Each as one user's message, by category."""
    categories = defaultdict(list)
    for record in read_records(path, {"prompt": ()}, {"category": ()}):
        conversation = text.dialect.read([{"role": "user", "content": record.text("prompt")}])
        category = record.text("category") if record.fields.get("category") else "all"
        categories[category].append(text.dialect.tokenize(text.dialect.render(conversation)))
    return categories
