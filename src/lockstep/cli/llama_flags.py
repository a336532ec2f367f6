"""llama.cpp's flags, with those of ik_llama.cpp and ds4. Each is read as flags of ours, ignored, or refused by name.

In the tables, `|` joins the spellings of one flag, and one that ends in `=` takes a value.
"""

import argparse
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from lockstep.cli.command_parser import json_object
from lockstep.gguf.file_names import DEFAULT_TAG
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import flag

T = TypeVar("T")
Fields = dict[str, Any]  # By the names that our flags have in `Parser.read`. Empty if the value asks for nothing.
Reader = Callable[[str], Fields]  # Raises `ValueError`.

_ALGORITHMS = {
    "none": "NONE",
    "draft-dspark": "DSPARK",
    "dspark": "DSPARK",
    "draft-mtp": "NEXTN",
    "mtp": "NEXTN",
    "draft-simple": "STANDALONE",
    **dict.fromkeys(("ngram-mod", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-cache"), "NGRAM"),
}
_SWITCH_WORDS = {
    "on": True,
    "true": True,
    "1": True,
    "off": False,
    "false": False,
    "0": False,
    "auto": None,
    "-1": None,
}
_OPTIONAL_VALUES = {"-fa": _SWITCH_WORDS, "--flash-attn": _SWITCH_WORDS}  # Older lines give it none.
_HUB_FILE = "hub_file"  # No flag of ours: it completes the model's path.

logger = logging.getLogger(__name__)


def _text(name: str) -> Reader:
    return lambda value: {name: value}


def _integer(value: str) -> int:
    if not re.fullmatch(r"-?\d+", value):
        raise ValueError("it must be an integer")
    return int(value)


def _size(name: str) -> Reader:
    """llama.cpp takes 0 or -1 for the default."""
    return lambda value: {name: _integer(value)} if _integer(value) > 0 else {}


def _hub_id(name: str) -> Reader:
    return lambda value: {name: value if ":" in value else f"{value}:{DEFAULT_TAG}"}


def _sampling(key: str) -> Reader:
    return lambda value: {"chat_sampling": {key: float(value)}}


def _top_k(value: str) -> Fields:
    return {"chat_sampling": {"top_k": _integer(value) if _integer(value) > 0 else -1}}


def _gpu_layers(value: str) -> Fields:
    return {} if value in ("all", "auto") or _integer(value) < 0 else {"gpu_layers": _integer(value)}


def _tensor_overrides(value: str) -> Fields:
    experts = [f"blk.{layer}.ffn_{part}_exps.weight" for layer in range(100) for part in ("gate", "up", "down")]
    rules = [rule.rpartition("=") for rule in value.split(",")]
    try:
        if all(place == "CPU" for _, _, place in rules) and all(
            any(re.search(pattern, name) for pattern, _, _ in rules) for name in experts
        ):
            return {"cpu_moe_layers": -1}
    except re.error as error:
        raise ValueError(error) from None
    raise ValueError(
        "tensors are not placed one by one. Drop it, and what does not fit stays on the host; or use -ncmoe"
    )


def _devices(value: str) -> Fields:
    if value == "none":
        return {"device": "cpu"}
    if match := re.fullmatch(r"(?:CUDA|ROCm)(\d+)", value):
        return {"base_gpu_id": int(match[1])}
    raise ValueError("use --tp-size for several GPUs, and CUDA_VISIBLE_DEVICES to choose them")


def _split_mode(value: str) -> Fields:
    if value != "none":
        raise ValueError("use --tp-size, which cuts every layer evenly between the GPUs")
    return {}


def _speculation(value: str) -> Fields:
    """Several types may be listed. ik_llama.cpp puts options after a colon."""
    names, _, options = value.partition(":")
    for name in names.split(","):
        if name not in _ALGORITHMS:
            raise ValueError(f"the types are {', '.join(_ALGORITHMS)}")
    algorithms = {_ALGORITHMS[name] for name in names.split(",")}
    drafters = algorithms - {"NONE", "NGRAM"}
    if len(drafters) > 1:
        raise ValueError("give one type of drafter")
    fields: Fields = {"speculative_algorithm": drafters.pop() if drafters else min(algorithms)}
    if match := re.search(r"\bn_max=([^,]*)", options):
        fields |= _drafts(match[1])
    return fields


def _drafts(value: str) -> Fields:
    return {"speculative_num_steps": _integer(value)}


def _template_kwargs(value: str) -> Fields:
    return {"default_chat_template_kwargs": json_object(value)}


def _reasoning(value: str) -> Fields:
    if value not in _SWITCH_WORDS:
        raise ValueError("it must be on, off or auto")
    is_on = _SWITCH_WORDS[value]
    return {} if is_on is None else {"default_chat_template_kwargs": {"thinking": is_on}}


def _reasoning_budget(value: str) -> Fields:
    if _integer(value) > 0:
        raise ValueError("each request sets its own thinking budget")
    return _reasoning("off" if _integer(value) == 0 else "auto")


READ: dict[str, Reader] = {
    "-m=": _text("model_path"),
    "-hf|-hfr|--hf-repo=": _hub_id("model_path"),
    "-hff|--hf-file=": _text(_HUB_FILE),
    "-a|--alias=": lambda value: {"served_model_name": value.split(",")[0]},
    "-ngl|--n-gpu-layers=": _gpu_layers,
    "-cmoe|--cpu-moe": lambda _: {"cpu_moe_layers": -1},
    "-ncmoe|--n-cpu-moe=": lambda value: {"cpu_moe_layers": _integer(value)},
    "-ot|--override-tensor=": _tensor_overrides,
    "-dev=": _devices,
    "-mg|--main-gpu=": lambda value: {"base_gpu_id": _integer(value)},
    "-sm|--split-mode=": _split_mode,
    "-t|--threads=": _size("cpu_threads"),
    "-c|--ctx-size=": _size("context_length"),
    "-np|--parallel=": _size("max_running_requests"),
    "-ub|--ubatch-size=": _size("chunked_prefill_size"),
    "-md|--model-draft|--spec-draft-model|--mtp-model=": _text("speculative_draft_model_path"),
    "-hfd|-hfrd|--hf-repo-draft|--spec-draft-hf=": _hub_id("speculative_draft_model_path"),
    "--spec-type=": _speculation,
    "--dspark": lambda _: {"speculative_algorithm": "DSPARK"},
    "--spec-draft-n-max|--draft-max|--draft-n|--draft=": _drafts,
    "--chat-template-file=": _text("chat_template"),
    "--chat-template-kwargs=": _template_kwargs,
    "-rea|--reasoning=": _reasoning,
    "--reasoning-budget=": _reasoning_budget,
    "--reasoning-effort=": lambda value: {"default_chat_template_kwargs": {"reasoning_effort": value}},
    "--reasoning-format=": lambda value: {"reasoning_parser": "none"} if value == "none" else {},
    "--temp|--temperature=": _sampling("temperature"),
    "--top-k=": _top_k,
    "--top-p=": _sampling("top_p"),
    "--min-p=": _sampling("min_p"),
    "--repeat-penalty=": _sampling("repetition_penalty"),
    "--presence-penalty=": _sampling("presence_penalty"),
    "--frequency-penalty=": _sampling("frequency_penalty"),
    "-s=": lambda value: {"random_seed": _integer(value)} if _integer(value) >= 0 else {},
    "--metrics": lambda _: {"enable_metrics": True},
    "--no-cache-prompt": lambda _: {"disable_radix_cache": True},
}
# By the reason that is logged.
_IGNORED = {
    "the memory plan decides what lies on the GPU": """
        -fit|--fit= -fitt|--fit-target= -fitc|--fit-ctx= --moe-cache-mib= --moe-cache-cpu-share= --no-op-offload
        --no-host -ngld|--gpu-layers-draft|--n-gpu-layers-draft|--spec-draft-ngl=
        -devd|--device-draft|--spec-draft-device=
        -cmoed|--cpu-moe-draft|--spec-draft-cpu-moe -ncmoed|--n-cpu-moe-draft|--spec-draft-n-cpu-moe=
    """,
    "the cache keeps the type that --kv-cache-dtype gives it": """
        -ctk|--cache-type-k= -ctv|--cache-type-v= -ctkd|--cache-type-k-draft= -ctvd|--cache-type-v-draft=
    """,
    "--speculative-adaptive chooses how many tokens to draft": """
        --spec-draft-p-min|--draft-p-min= --spec-draft-n-min|--draft-min|--draft-n-min= --spec-ngram-mod-n-min=
        --spec-ngram-mod-n-max= --spec-ngram-mod-n-match=
    """,
    "Lockstep always does that": """
        --jinja -cb|--cont-batching -kvu|--kv-unified --cache-prompt --no-context-shift --mmap
    """,
    "they only tune llama.cpp's internals": """
        -b|--batch-size= -fa|--flash-attn= -tb|--threads-batch= -td|--threads-draft= --threads-http= --numa= --prio=
        --poll= -lm|--load-mode= --no-mmap --mlock -nr|--no-repack --no-warmup --swa-full -cram|--cache-ram=
        --cache-reuse= -ctxcp|--ctx-checkpoints= --no-mmproj --no-webui|--no-ui --slots --no-slots --props
        --perf --no-perf -mla|--mla-use= -fmoe|--fused-moe -amb|--attention-max-batch= -rtr|--run-time-repack
        -muge|--merge-up-gate-experts
    """,
}
# By the advice that is given.
_REFUSED = {
    "use --tp-size, which cuts every layer evenly between the GPUs": "-ts|--tensor-split=",
    "use --nnodes for several machines": "--rpc=",
    "only experts can stay on the host; use -ncmoe": "-nkvo|--no-kv-offload -ncffn|--n-cpu-ffn=",
    "use --json-model-override-args, with the keys of config.json": """
        --override-kv= --rope-scale= --rope-freq-base= --rope-freq-scale= --yarn-orig-ctx=
    """,
    "each request sets max_tokens": "-n|--predict|--n-predict=",
    "use --allow-auto-truncate": "--context-shift",
    "chats always use the model's format; --chat-template names another": "--no-jinja",
    "set HF_TOKEN": "-hft|--hf-token=",
    "set HF_HUB_OFFLINE=1": "--offline",
    "set LOCKSTEP_API_KEY": "--api-key-file=",
    "use --log-level debug": "-v|--verbose -lv|--verbosity=",
    "Lockstep serves text models without adapters": """
        -mm|--mmproj= --lora= --embedding|--embeddings --rerank|--reranking
    """,
}


class _Flag(NamedTuple):
    takes_value: bool
    read: Reader | None = None
    reason: str = ""  # For ignoring it.
    advice: str = ""  # For refusing it.


def _by_spelling(entries: str, **meaning: Any) -> dict[str, _Flag]:
    return {
        name: _Flag(entry.endswith("="), **meaning)
        for entry in entries.split()
        for name in entry.rstrip("=").split("|")
    }


def _merged(tables: Sequence[Mapping[str, T]]) -> dict[str, T]:
    return {name: value for table in tables for name, value in table.items()}


FLAGS = _merged(
    [_by_spelling(entry, read=read) for entry, read in READ.items()]
    + [_by_spelling(entries, reason=reason) for reason, entries in _IGNORED.items()]
    + [_by_spelling(entries, advice=advice) for advice, entries in _REFUSED.items()]
)


@dataclass
class Line:
    """A command line, with llama.cpp's flags taken out."""

    arguments: list[str] = field(default_factory=list)
    fields: Fields = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)  # The flag that gave each field.
    ignored: dict[str, list[str]] = field(default_factory=dict)  # By reason.

    def add_to(self, given: Fields) -> Fields:
        """`given` are the fields of our own flags."""
        fields = dict(self.fields)
        if _HUB_FILE in fields:
            if ":" not in fields.get("model_path", ""):
                raise SettingsError(f"{self.spellings[_HUB_FILE]} needs -hf, which names the repository")
            fields["model_path"] = f"{fields['model_path'].partition(':')[0]}:{fields.pop(_HUB_FILE)}"
        if (given | fields).get("speculative_algorithm") == "DSPARK" and "speculative_num_steps" in fields:
            fields["speculative_dspark_block_size"] = fields.pop(
                "speculative_num_steps"
            )  # To SGLang, a step is a block.
        for name in fields.keys() & given.keys():
            if isinstance(fields[name], dict):
                fields[name] = fields[name] | given[name]
            elif fields[name] != given[name]:
                raise SettingsError(f"{self.spellings.get(name, '--spec-draft-n-max')} and {flag(name)} disagree")
        return given | fields

    def log(self) -> None:
        for reason, names in self.ignored.items():
            logger.info("ignoring %s: %s", ", ".join(names), reason)


def translate(arguments: Sequence[str], own: Mapping[str, argparse.Action]) -> Line:
    """Where a command has a flag of its `own` with the same spelling, that one is meant."""
    line = Line()
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        name, equals, value = argument.partition("=")
        if argument == "--":
            line.arguments += [argument, *rest]
            break
        if name in own or name not in FLAGS:
            line.arguments.append(argument)
            if rest and argument in own and own[argument].nargs is None:
                line.arguments.append(rest.pop(0))
            continue
        if FLAGS[name].advice:
            raise SettingsError(f"{name} is llama.cpp's, and is not supported: {FLAGS[name].advice}")
        if equals and not FLAGS[name].takes_value:
            raise SettingsError(f"{name} takes no value")
        if FLAGS[name].takes_value and not equals:
            value = _take_value(name, rest)
        _apply(line, name, value, own)
    return line


def _take_value(name: str, rest: list[str]) -> str:
    if name in _OPTIONAL_VALUES:
        return rest.pop(0) if rest and rest[0] in _OPTIONAL_VALUES[name] else ""
    if not rest or re.match(r"--?[A-Za-z]", rest[0]):
        raise SettingsError(f"{name} needs a value")
    return rest.pop(0)


def _apply(line: Line, name: str, value: str, own: Mapping[str, argparse.Action]) -> None:
    read = FLAGS[name].read
    if read is None:
        line.ignored.setdefault(FLAGS[name].reason, []).append(name)
        return
    try:
        fields = read(value)
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise SettingsError(f"{name} {value}: {error}") from error
    if not fields:
        line.ignored.setdefault("that is the default", []).append(f"{name} {value}")
    for field_name, field_value in fields.items():
        if field_name == "chat_sampling" and all(flag(key) in own for key in field_value):
            line.fields |= field_value  # `generate` samples by flags of its own.
            line.spellings |= dict.fromkeys(field_value, name)
            continue
        if field_name != _HUB_FILE and flag(field_name) not in own:
            raise SettingsError(f"{name} is llama.cpp's {flag(field_name)}, which this command does not take")
        if isinstance(field_value, dict):
            field_value = line.fields.get(field_name, {}) | field_value
        line.fields[field_name] = field_value
        line.spellings[field_name] = name
