"""Every flag that Lockstep acts on, declared once. The parser, the YAML keys and docs/flags.md come from here.

A flag fills the field of the same name in `Settings`, `FrontendSettings` or `ServerSettings`, which holds its default.
The few that have no field are translated in `resolve` and `speculation`.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from lockstep.chat.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS
from lockstep.cli.command_parser import json_object

_UNITS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_DTYPES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp8": "fp8_e4m3"}


@dataclass(frozen=True)
class Flag:
    spellings: str  # Separated by spaces. The first is the flag's name.
    parse: Callable[[str], Any] | None  # None is a switch.
    help: str
    is_list: bool = False

    @property
    def names(self) -> list[str]:
        return self.spellings.split()

    @property
    def field(self) -> str:
        return self.names[0].removeprefix("--").replace("-", "_")


def count(text: str) -> int:
    """An integer with an optional unit: `128k` is 128,000 and `128Ki` is 131,072."""
    match = re.fullmatch(r"(-?\d+)(|[kMG]|[KMG]i)", text)
    if match is None:
        raise ValueError(text)
    return int(match[1]) * _UNITS[match[2]]


def dtype(text: str) -> str:
    return _DTYPES.get(text, text)


def cp_strategy(text: str) -> str:
    return {"in-seq-split": "zigzag", "round-robin-split": "interleave"}.get(text, text)


def gpu_layers(text: str) -> int | None:
    return None if text in ("all", "auto", "-1") else int(text)


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


# fmt: off
ENGINE_FLAGS = {
    "Model": (
        Flag("--model-path --model", str,
             "A folder, a [GGUF file](gguf.md) or a Hugging Face id. `serve` also takes it without the flag."),
        Flag("--tokenizer-path", str, "Where the tokenizer is, if not with the model."),
        Flag("--skip-tokenizer-init", None, "Load no tokenizer, and serve only `input_ids` on `/generate`."),
        Flag("--revision", str, "The branch, tag or commit of a Hugging Face id."),
        Flag("--load-format", str, "`auto`, `safetensors`, `gguf`, or `dummy` for random weights."),
        Flag("--json-model-override-args", json_object, "JSON laid over `config.json`."),
        Flag("--dtype", dtype, "`auto`, `bfloat16`, `float16` (`half`) or `float32` (`float`)."),
        Flag("--kv-cache-dtype", dtype, "`auto`, `bfloat16` (`bf16`), `fp8_e4m3` (`fp8`), or for V4.1 `fp4_e2m1`."),
        Flag("--quantization", str, "`int8`, `fp8` or `mxfp4` (experts; the rest in `int8`), applied at load."),
        Flag("--context-length", count, "The most tokens in a prompt and its reply. Default: the model's."),
    ),
    "Device": (
        Flag("--device", str, "`auto`, `cuda` or `cpu`."),
        Flag("--kernel-backend", str, "`auto`, `cuda`, `cpu`, or `reference` for plain PyTorch."),
        Flag("--cpu-threads", int, "Threads of each rank's CPU kernels. Default: its share of the cores."),
        Flag("--cpu-simd", str, "`auto`, `avx512`, `avx2`, `neon` or `portable`. A lower level gives its own bits."),
        Flag("--fp8-format", str, "`auto`, `e4m3fn` or `e4m3fnuz`: how FP8 weights are held. The values are the same."),
        Flag("--disable-cuda-graph --disable-decode-cuda-graph", None, "Launch every kernel from Python."),
        Flag("--cuda-graph-max-bs --cuda-graph-max-bs-decode", int, "The largest batch that is captured in a graph."),
        Flag("--disable-overlap-schedule", None, "Wait for each step before planning the next."),
    ),
    "Parallelism": (
        Flag("--tp-size --tensor-parallel-size --tp", int, "Ranks in all, over every node."),
        Flag("--ep-size --expert-parallel-size --ep", int, "Groups of ranks that share out the routed experts."),
        Flag("--enable-ep-moe", None, "Without `--ep-size`, sets it to `--tp-size`."),
        Flag("--attn-cp-size --attention-context-parallel-size", int,
             "Groups of ranks that share out attention's rows."),
        Flag("--enable-prefill-cp --enable-dsa-prefill-context-parallel --enable-nsa-prefill-context-parallel", None,
             "Without `--attn-cp-size`, sets it to `--tp-size` over `--attn-dp-size`."),
        Flag("--cp-strategy --dsa-prefill-cp-mode --nsa-prefill-cp-mode", cp_strategy,
             "`zigzag` (`in-seq-split`) or `interleave` (`round-robin-split`)."),
        Flag("--attn-dp-size --attention-data-parallel-size", int,
             "Groups of ranks that each have [their own requests and cache](dp-attention.md)."),
        Flag("--dp-size --data-parallel-size --dp", int, "With `--enable-dp-attention`, the same as `--attn-dp-size`."),
        Flag("--enable-dp-attention", None, "See `--dp-size`."),
        Flag("--enable-eplb", None, "Under DP attention, deal the experts to the ranks by their measured load."),
        Flag("--ep-num-redundant-experts", int, "Under DP attention, room in each layer for copies of busy experts."),
        Flag("--eplb-rebalance-num-iterations", int, "Steps between two dealings."),
        Flag("--nnodes", int, "Machines. Each runs the same line, with its own `--node-rank`."),
        Flag("--node-rank", int, "This machine's number. Node 0 serves HTTP."),
        Flag("--dist-init-addr --nccl-init-addr --nccl-init", str, "Node 0's `HOST:PORT`, where the nodes meet."),
        Flag("--dist-timeout", int, "Seconds that the ranks wait to meet, or for a rank that is stuck while starting."),
        Flag("--dist-backend", str, "`auto`, `nccl`, or `gloo`, which lets ranks share a GPU but has no graphs."),
        Flag("--base-gpu-id", int, "The GPU of this machine's first rank."),
        Flag("--disable-custom-all-reduce", None, "Leave every message between cards to NCCL. The bits are the same."),
        Flag("--disable-shared-experts-fusion", None, "Run shared experts apart from the routed ones."),
        Flag("--disable-fp8-activations", None, "On Hopper, keep the inputs of FP8 weights in 16 bits. Slower."),
        Flag("--portable-gpu-kernels", None, "On Hopper, run the kernels that other cards get, to test them. Slower."),
    ),
    "Memory and scheduling": (
        Flag("--mem-fraction-static --mem-frac --mem-fraction", float, "Share of memory for weights and cache pool."),
        Flag("--cpu-offload-gb", float,
             "GiB of each rank's [experts in host memory](offload.md); 0 is none. Default: those that do not fit."),
        Flag("--integer-experts", None,
             "Multiply MXFP4 experts in integers, which [the CPU can do too](offload.md). It has its own bits."),
        Flag("--cpu-moe-layers", int, "The first so many layers keep all their experts in host memory; -1 is all."),
        Flag("--gpu-layers", gpu_layers, "Only the last so many layers may have experts on the GPU. Default: `all`."),
        Flag("--enable-memory-saver", None, "Let a trainer [release](rollouts.md#releasing-memory) the GPU's memory."),
        Flag("--max-total-tokens", count, "Tokens in the cache pool. Default: what the memory holds."),
        Flag("--max-running-requests", int, "The largest batch. Further requests wait."),
        Flag("--max-queued-requests", int, "How many may wait. Further requests get a 429."),
        Flag("--frontend-memory-gb", float,
             "Host memory that requests may reserve, in GiB; see [limits](limits.md). Default: 1, and 128 bytes for "
             "each token of the cache pool."),
        Flag("--chunked-prefill-size", count, "Prompt tokens per step; -1 takes `--max-prefill-tokens`."),
        Flag("--max-prefill-tokens", count, "Prompt tokens per step with `--chunked-prefill-size -1`. Default: 16384."),
        Flag("--page-size", int, "Tokens per cache page."),
        Flag("--disable-radix-cache --disable-radix", None, "Do not reuse prefixes."),
        Flag("--disable-prefill-skipping", None, "Run all of V4.1's layers on every prompt token. No result changes."),
        Flag("--enable-return-routed-experts", None,
             "Cache each token's experts, so that a request can [ask for them](api.md#routed-experts)."),
        Flag("--allow-auto-truncate", None, "Cut a prompt, then its reply, to fit the context instead of refusing it."),
        Flag("--random-seed", int, "Fixes the seeds that are drawn for requests without one."),
        Flag("--watchdog-timeout", float, "Seconds without progress, even at start-up, after which the server exits."),
    ),
    "Priority": (
        Flag("--enable-priority-scheduling", None,
             "Requests without a `priority` come last, not at 0. [Priorities](scheduling.md) hold without it too."),
        Flag("--default-priority-value", int, "The priority of a request that names none."),
        Flag("--schedule-low-priority-values-first", None, "A lower `priority` is served first."),
        Flag("--priority-scheduling-preemption-threshold", int,
             "A waiting request preempts running ones whose priority is worse by more than this."),
        Flag("--disable-priority-preemption", None, "No request is preempted to let a higher priority start."),
        Flag("--abort-on-priority-when-disabled", None,
             "Without `--enable-priority-scheduling`, a request that names a priority gets a 503."),
    ),
    "Cache tiers": (
        Flag("--enable-hierarchical-cache --enable-hicache", None, "Keep prefixes [in host memory](cache.md) too."),
        Flag("--hicache-ratio", float, "The size of the host tier, as a multiple of the cache on the device."),
        Flag("--hicache-size", float, "Its size in GB for one rank's pages. Above 0 it overrides the ratio."),
        Flag("--hicache-storage-backend", str, "`file` keeps prefixes on disk too, where they outlast the server."),
        Flag("--hicache-storage-path", str, "The folder for them. Default: `~/.cache/lockstep`."),
        Flag("--hicache-storage-size", float,
             "The most GB that they take. Default: 100, or half of the disk's free space if that is less."),
    ),
    "Speculation": (
        Flag("--speculative-algorithm --speculative-algo", str.upper,
             "`AUTO`, `NONE`, `NEXTN` (`EAGLE`), `DSPARK`, `NGRAM` or `STANDALONE`, in any letter case."),
        Flag("--speculative-draft-model-path --speculative-draft-model --speculative-draft", str,
             "The drafter's weights. Default: those in the model's checkpoint."),
        Flag("--speculative-num-steps", int, "Drafts per verify pass."),
        Flag("--speculative-adaptive", None, "Choose each request's depth at each step, up to the number of steps."),
        Flag("--speculative-eagle-topk", int, "Drafts are chains: above 1 logs a warning, and the output is the same."),
        Flag("--speculative-num-draft-tokens", int,
             "The verify window, which is drafts + 1. Alone, it sets the drafts of `NGRAM` and `DSPARK`."),
        Flag("--speculative-dspark-block-size", int, "Drafts per verify pass of `DSPARK`. Default: the checkpoint's."),
        Flag("--speculative-ngram-min-match --speculative-ngram-min-match-window-size", int,
             "The shortest suffix that `NGRAM` or `AUTO` looks up."),
        Flag("--speculative-ngram-max-match --speculative-ngram-max-match-window-size", int,
             "The longest suffix that `NGRAM` or `AUTO` looks up."),
        Flag("--speculative-config", json_object, "vLLM's JSON, in place of the flags above."),
    ),
    "Chat": (
        Flag("--chat-template", str,
             "A Jinja file, a JSON file with `chat_template`, or `deepseek-v32`, `deepseek-v4` or `deepseek-v41`."),
        Flag("--default-chat-template-kwargs", json_object, "Defaults for a request's `chat_template_kwargs`."),
        Flag("--reasoning-parser", str, f"`auto`, `none`, {quoted(REASONING_PARSERS)}."),
        Flag("--tool-call-parser", str, f"`auto`, `none`, {quoted(TOOL_CALL_PARSERS)}."),
        Flag("--reasoning-effort-scale", str, "Which V4 release's names the effort levels have: `first` or `0731`."),
        Flag("--sampling-defaults", str, "`model` fills unset chat values from `generation_config.json`; or `openai`."),
        Flag("--chat-sampling", json_object,
             "JSON with `temperature`, `top_p`, `top_k`, `min_p` or penalties, for chats that leave them unset."),
    ),
    "Process": (
        Flag("--skip-self-check", None, "Start without the [self-check](verifying.md#at-start-up)."),
        Flag("--config", str, "A YAML file of flags. The command line overrides it."),
        Flag("--log-level", str.lower, "`debug`, `info`, `warning` or `error`. Default: `info`."),
    ),
}

SERVER_FLAGS = {
    "Server": (
        Flag("--host", str, "The address to listen on."),
        Flag("--port", int, "The port to listen on; 0 picks a free one and logs it."),
        Flag("--api-key", str, "The bearer token that every route needs, except health checks and `/metrics`."),
        Flag("--admin-api-key", str, "The bearer token needed instead to empty the cache or to abort requests."),
        Flag("--cors-origins", str,
             "The origins of other [web pages that may call](deployment.md#browsers). `*` stands for any text.",
             is_list=True),
        Flag("--allowed-hosts", str,
             "The names under which a [proxy](deployment.md#proxies) passes requests on. `*` stands for any text.",
             is_list=True),
        Flag("--served-model-name", str, "The model's name in the API and the metrics. Default: `--model-path`."),
        Flag("--weight-version", str, "Reported in replies."),
        Flag("--enable-metrics", None, "Serve `/metrics`."),
        Flag("--enable-cache-report", None, "Report cached prompt tokens in `usage`."),
        Flag("--stream-interval", int, "The fewest tokens in a streamed event, the first and last excepted."),
        Flag("--stream-keep-alive", float, "Seconds of silence after which a stream gets a keep-alive; 0 sends none."),
        Flag("--incremental-streaming-output --stream-output", None, "`/generate` streams deltas instead of totals."),
        Flag("--drain-timeout", float, "Seconds that open requests get to finish after SIGTERM."),
        Flag("--log-level-http", str.lower, "`info` logs every request."),
    ),
}

GENERATE_FLAGS = {
    "Generation": (
        Flag("--prompt", str, "The text to continue. Default: the positional argument, or else standard input."),
        Flag("--chat", None, "Send the prompt as a user's message in the model's chat format."),
        Flag("--max-new-tokens --max-tokens", int, "Default: 128."),
        Flag("--temperature", float, "Default: 0, which is greedy."),
        Flag("--top-p", float, "Default: 1."),
        Flag("--top-k", int, "Default: -1, which is off."),
        Flag("--min-p", float, "Default: 0."),
        Flag("--sampling-seed --seed", int, "Fixes the sampled text."),
        Flag("--stop", str, "A string that ends the reply."),
    ),
}
# fmt: on
