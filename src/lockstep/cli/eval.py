"""`lockstep eval`."""

import argparse
import asyncio
import sys
from pathlib import Path
from typing import Any

from lockstep.cli import COMMANDS
from lockstep.cli.command_parser import CommandParser, json_object, number, positive
from lockstep.cli.remote import add_address_flags, read_address
from lockstep.client.connection import Address, ServedModel, connect
from lockstep.client.download import default_cache, fetch
from lockstep.client.generation import CHAT, COMPLETIONS
from lockstep.client.reports import printable
from lockstep.evals import TASKS, summary
from lockstep.evals.fitting import max_prompt_tokens_of
from lockstep.evals.journal import DEFAULT_ROOT, check_folder, choose_folder, open_journal
from lockstep.evals.results import REPORT, RESULTS, Setup, read_run
from lockstep.evals.runner import ask_all, digest
from lockstep.evals.task import Question, Selection, Task
from lockstep.protocol.errors import SettingsError

_COMPARE = "Show the questions that flipped between two runs, and whether the difference is significant."
_THINKING_MODES = {
    **{mode: {"thinking": True} for mode in ("deepseek-v3", "deepseek-v4", "kimi-k2")},
    **{mode: {"enable_thinking": True} for mode in ("qwen3", "qwen-3", "glm-45")},
    "off": {"thinking": False, "enable_thinking": False},
}
_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "reasoning_effort")


def run(arguments: list[str]) -> int:
    chooser = argparse.ArgumentParser("lockstep eval", description=COMMANDS["eval"])
    names = chooser.add_subparsers(dest="name", required=True, metavar="TASK")
    for task in TASKS.values():
        names.add_parser(task.name, help=task.summary)
    names.add_parser("compare", help=_COMPARE)
    name = chooser.parse_args(arguments[:1]).name
    if name == "compare":
        return _compare(arguments[1:])
    task = TASKS[name]
    flags = _parser(task).parse(arguments[1:])
    address = read_address(flags)
    params = _params(task, flags)
    check_folder(flags.output_dir)
    source = task.source.mirrored_at(flags.data_url) if flags.data_url else task.source
    selection = Selection(
        num_questions=flags.num_questions,
        num_shots=flags.num_shots,
        sglang_scoring=flags.sglang_scoring,
        subjects=flags.subjects,
        num_subjects=flags.nsub,
    )
    path = flags.data_path.expanduser() if flags.data_path else fetch(source, flags.cache_dir)
    questions = task.load(path, selection)
    return asyncio.run(_evaluate(task, questions, address, params, flags))


def _parser(task: Task) -> CommandParser:
    parser = CommandParser(f"lockstep eval {task.name}", task.summary)
    parser.set_defaults(num_shots=0, subjects=(), nsub=None, chat=task.is_chat)
    parser.set_defaults(max_prompt_tokens=None, max_prompt_chars=None)
    add_address_flags(parser)

    add = parser.flag_group("questions")
    add("--data-path", "--data-dir", "--data_dir", type=Path, help="A file or a folder, in place of the download.")
    add("--data-url", help=f"A mirror of {task.source.url}")
    add("--cache-dir", type=Path, default=default_cache(), help="Where downloads are kept.")
    add("--num-questions", "--num-examples", type=positive, default=task.num_questions, help="Ask at most this many.")
    add("--repeat", "--n-repeats", type=positive, default=task.num_repeats, help="Samples per question.")
    add("--sglang-scoring", action="store_true", help="Score as the original script does, faults included.")
    if task.num_shots is not None:
        add("--num-shots", "--ntrain", type=number(int, 0), default=task.num_shots, help="Examples in each prompt.")
    if task.name == "mmlu":
        add("--subjects", nargs="+", help="Only these subjects.")
        add("--nsub", type=positive, help="Only the first so many subjects.")
    if task.cuts_long_prompts:
        add("--max-prompt-tokens", type=positive, help="Longer prompts lose their middle. Default: what fits.")
        add("--max-prompt-chars", type=positive, help="The same in characters, for a server without /tokenize.")

    add = parser.flag_group("requests")
    defaults = task.params
    add("--parallel", "--num-threads", type=positive, default=task.parallel, help="Requests in flight.")
    add("--retries", type=number(int, 0), default=3, help="Further attempts after a failure that may pass.")
    add("--max-tokens", "--max-new-tokens", type=positive, default=defaults.get("max_tokens"), help="Per reply.")
    add("--temperature", type=number(float, 0, 1e6), default=defaults["temperature"], help="0 is greedy.")
    add("--top-p", type=number(float, 0, 1), default=defaults.get("top_p"), help="Nucleus sampling.")
    add("--top-k", type=number(int, -1), help="Sample from the likeliest so many tokens.")
    add("--min-p", type=number(float, 0, 1), help="Drop tokens this much less likely than the best.")
    add("--seed", type=int, help="Give each sample a seed derived from this, so that a run can be repeated.")
    add("--thinking-mode", choices=_THINKING_MODES, help="Turn thinking on, in that family's way, or off.")
    add("--reasoning-effort", help="Passed to the server.")
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help="Passed to the server.")
    add("--backend", choices=["srt"], help="Accepted for SGLang's command lines.")
    if not task.is_chat:
        add("--chat", action="store_true", help="Send each prompt as a chat message, not as raw text.")

    add = parser.flag_group("results")
    add("--output-dir", type=Path, help=f"An unfinished run there is resumed. Default: a folder in {DEFAULT_ROOT}/.")
    add("--restart", action="store_true", help="Do not resume an unfinished run.")
    add("--min-accuracy", type=number(float, 0, 1), help="Exit with 1 below this.")
    add("--min-accept-length", type=number(float, 0), help="Exit with 1 below this.")
    return parser


def _params(task: Task, flags: argparse.Namespace) -> dict[str, Any]:
    params = dict(task.params)
    for name in _SAMPLING:
        value = getattr(flags, name)
        if value is not None:
            params[name] = value
    if flags.thinking_mode or flags.chat_template_kwargs:
        thinking = _THINKING_MODES.get(flags.thinking_mode, params.get("chat_template_kwargs", {}))
        params["chat_template_kwargs"] = thinking | (flags.chat_template_kwargs or {})
    if not flags.chat:
        if params.keys() & {"chat_template_kwargs", "reasoning_effort"}:
            raise SettingsError(f"{task.name} sends raw text, which has no thinking mode or chat template: add --chat")
        if task.stops:
            params["stop"] = list(task.stops)
    return {**params, **flags.extra_request_body}


def _setup(
    task: Task, questions: list[Question], served: ServedModel, params: dict[str, Any], flags: argparse.Namespace
) -> Setup:
    max_prompt_tokens = flags.max_prompt_tokens
    if task.cuts_long_prompts and not (max_prompt_tokens or flags.max_prompt_chars):
        max_prompt_tokens = max_prompt_tokens_of(served, flags.max_tokens)
    return Setup(
        task=task.name,
        served=served,
        route=CHAT if flags.chat else COMPLETIONS,
        params=params,
        seed=flags.seed,
        num_questions=len(questions),
        num_shots=flags.num_shots,
        num_repeats=flags.repeat,
        sglang_scoring=flags.sglang_scoring,
        max_prompt_tokens=max_prompt_tokens,
        max_prompt_chars=flags.max_prompt_chars,
        questions_sha256=digest(questions),
    )


async def _evaluate(
    task: Task, questions: list[Question], address: Address, params: dict[str, Any], flags: argparse.Namespace
) -> int:
    async with connect(address) as connection:
        setup = _setup(task, questions, connection.served, params, flags)
        folder = flags.output_dir or choose_folder(setup, restart=flags.restart)
        with open_journal(folder, setup, address.url, restart=flags.restart) as journal:
            if journal.earlier.outcomes:
                print(f"Resuming {folder}: {journal.earlier.num_missing} requests to go", file=sys.stderr)
            try:
                finished = await ask_all(connection, task, questions, journal, flags.parallel, flags.retries)
            except asyncio.CancelledError:
                print(f"Interrupted. The same command resumes {folder}", file=sys.stderr)
                raise
            totals = summary.summarise(task, finished)
            try:
                print(printable("\n".join(summary.lines(task, finished, totals))))
            finally:  # If either the output or the folder fails, the other still has the scores.
                summary.write_reports(folder, task, finished, totals)
    print(f"Results: {folder / RESULTS}\nReport: {folder / REPORT}", flush=True)
    failures = list(summary.failures(finished, totals, flags.min_accuracy, flags.min_accept_length))
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _compare(arguments: list[str]) -> int:
    parser = CommandParser("lockstep eval compare", _COMPARE)
    parser.add_argument("a", type=Path, metavar="A", help="The baseline: a run's folder, or its JSON or JSONL file.")
    parser.add_argument("b", type=Path, metavar="B", help="The run to judge.")
    parser.add_argument(
        "--fail-if",
        choices=["worse", "different"],
        help="Exit with 1 if B is significantly worse, or if any reply differs. Both need every question in both runs.",
    )
    flags = parser.parse(arguments)

    from lockstep.evals import compare  # It imports NumPy, which a run does not need.

    comparison = compare.compare(read_run(flags.a), read_run(flags.b))
    for line in compare.lines(comparison):
        print(printable(line))
    if flags.fail_if is None:
        return 0
    if flags.fail_if == "worse":
        has_failed = comparison.is_significant and comparison.gain < 0
    else:
        has_failed = not all(pair.is_identical for pair in comparison.pairs)
    return 1 if has_failed or comparison.num_unpaired else 0
