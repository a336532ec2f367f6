"""What to tell an operator who gave a flag that does not exist."""

import difflib
from collections.abc import Collection, Mapping

_MIN_SIMILARITY = 0.7

# fmt: off
VLLM_ADVICE = {
    "--block-size": "use --page-size",
    "--compilation-config": "drop it; --cuda-graph-max-bs sets the largest graph",
    "--config-format": "drop it",
    "--data-parallel-size-local": "data parallelism is not supported",
    "--disable-log-requests": "drop it; requests are logged only with --log-level-http info",
    "--disable-log-stats": "drop it",
    "--distributed-executor-backend": "drop it; --nnodes and --node-rank start ranks on several machines",
    "--enable-auto-tool-choice": "drop it; tool calls are parsed unless --tool-call-parser is none",
    "--enable-chunked-prefill": "drop it; --chunked-prefill-size sets the chunk",
    "--enable-expert-parallel": "use --ep-size, or --enable-ep-moe for every rank",
    "--enable-log-requests": "use --log-level-http info",
    "--enable-prefix-caching": "drop it; prefixes are cached unless --disable-radix-cache is given",
    "--enable-prompt-tokens-details": "use --enable-cache-report",
    "--enable-reasoning": "use --reasoning-parser",
    "--enforce-eager": "use --disable-cuda-graph",
    "--generation-config": "use --sampling-defaults",
    "--gpu-memory-utilization": "use --mem-fraction-static",
    "--hf-overrides": "use --json-model-override-args",
    "--kv-cache-memory-bytes": "use --max-total-tokens, which counts tokens",
    "--master-addr": "use --dist-init-addr HOST:PORT",
    "--master-port": "use --dist-init-addr HOST:PORT",
    "--max-cudagraph-capture-size": "use --cuda-graph-max-bs",
    "--max-model-len": "use --context-length",
    "--max-num-batched-tokens": "use --chunked-prefill-size",
    "--max-num-seqs": "use --max-running-requests",
    "--no-async-scheduling": "use --disable-overlap-schedule",
    "--no-enable-chunked-prefill": "use --chunked-prefill-size -1",
    "--no-enable-prefix-caching": "use --disable-radix-cache",
    "--num-gpu-blocks-override": "use --max-total-tokens, which counts tokens",
    "--num-speculative-tokens": "use --speculative-num-steps",
    "--prefill-context-parallel-size": "use --attn-cp-size",
    "--rope-scaling": "use --json-model-override-args",
    "--seed": "use --random-seed",
    "--speculative-model": "use --speculative-draft-model-path",
    "--swap-space": "drop it; a preempted request resumes from the prefix cache",
    "--tokenizer": "use --tokenizer-path",
    "--uvicorn-log-level": "use --log-level-http",
    "-dp": "data parallelism is not supported",
    "-pp": "pipeline parallelism is not supported",
    "-q": "use --quantization",
    "-tp": "use --tp-size",
}
# fmt: on


def describe_unknown(name: str, known: Collection[str], vllm_advice: Mapping[str, str]) -> str:
    """`known` comes in order of preference: of several flags that begin with `name`, the first is suggested."""
    normalised = name.lower().replace("_", "-")
    if normalised in vllm_advice:
        return f"unrecognized flag {name}, which is vLLM's: {vllm_advice[normalised]}"
    closest = _closest(normalised, known)
    if closest is None:
        return f"unrecognized flag {name}; see --help"
    return f"unrecognized flag {name}; did you mean {closest}?"


def _closest(name: str, known: Collection[str]) -> str | None:
    # The dashes that all flags share would make any two short names look alike.
    flags_by_word = {flag.lstrip("-"): flag for flag in known}
    word = name.lstrip("-")
    if word in flags_by_word:
        return flags_by_word[word]
    completions = [candidate for candidate in flags_by_word if candidate.startswith(word)]
    matches = completions or difflib.get_close_matches(word, flags_by_word, n=1, cutoff=_MIN_SIMILARITY)
    return flags_by_word[matches[0]] if matches else None
