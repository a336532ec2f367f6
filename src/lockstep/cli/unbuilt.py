"""SGLang's flags that Lockstep does not act on: those that are safe to ignore, and those that must be refused."""

from dataclasses import dataclass

# These tune SGLang's kernels, scheduler or logs. None changes what a request returns here.
IGNORED = """
    --attention-backend --bf16-gemm-backend --crash-dump-folder --cuda-graph-backend-decode --cuda-graph-backend-prefill
    --cuda-graph-bs --cuda-graph-bs-decode --cuda-graph-bs-prefill --cuda-graph-max-bs-prefill
    --decode-attention-backend --decode-log-interval --deepep-config --deepep-mode --detokenizer-worker-num
    --disable-chunked-prefix-cache --disable-cuda-graph-padding --disable-custom-all-reduce
    --disable-flashinfer-autotune --disable-piecewise-cuda-graph --disable-prefill-cuda-graph --dsa-decode-backend
    --dsa-prefill-backend --dsa-topk-backend --enable-deepep-moe --enable-deterministic-inference --enable-dp-attention
    --enable-dp-lm-head --enable-dynamic-chunking --enable-eplb --enable-flashinfer-allreduce-fusion
    --enable-flashinfer-mla --enable-hierarchical-cache --enable-metrics-for-all-schedulers --enable-mixed-chunk
    --enable-nan-detection --enable-nccl-nvls --enable-p2p-check --enable-request-time-stats-logging
    --enable-single-batch-overlap --enable-symm-mem --enable-tokenizer-batch-encode --enable-torch-compile
    --enable-two-batch-overlap --enforce-shared-experts-fusion --ep-dispatch-algorithm --ep-num-redundant-experts
    --flashinfer-mla-disable-ragged --fp4-gemm-backend --fp8-gemm-backend --grammar-backend --hicache-io-backend
    --hicache-ratio --hicache-size --hicache-write-policy --load-balance-method --log-requests --log-requests-level
    --model-loader-extra-config --moe-a2a-backend --moe-dense-tp-size --moe-runner-backend --nccl-port
    --nsa-decode-backend --nsa-prefill-backend --num-continuous-decode-steps --prefill-attention-backend
    --prefill-max-requests --radix-eviction-policy --sampling-backend --schedule-conservativeness --schedule-policy
    --scheduler-recv-interval --show-time-cost --skip-server-warmup --sleep-on-idle --soft-watchdog-timeout
    --speculative-adaptive-config --speculative-attention-mode
    --speculative-draft-attention-backend --speculative-moe-a2a-backend --speculative-moe-runner-backend
    --speculative-ngram-branch-length --speculative-ngram-capacity --speculative-ngram-match-type
    --speculative-ngram-max-bfs-breadth --speculative-ngram-max-trie-depth --speculative-ngram-min-bfs-breadth
    --speculative-token-map --speculative-use-rejection-sampling --swa-full-tokens-ratio --tokenizer-mode
    --tokenizer-worker-num --torch-compile-max-bs --triton-attention-num-kv-splits --trust-remote-code
    --weight-loader-disable-mmap
""".split()  # noqa: SIM905

_IGNORED_SWITCHES = """
    --flashinfer-mla-disable-ragged --log-requests --show-time-cost --skip-server-warmup --sleep-on-idle
    --speculative-use-rejection-sampling --trust-remote-code --weight-loader-disable-mmap
""".split()  # noqa: SIM905


def is_switch(ignored: str) -> bool:
    return ignored.startswith(("--enable-", "--disable-", "--enforce-")) or ignored in _IGNORED_SWITCHES


@dataclass(frozen=True)
class Refused:
    spellings: str
    feature: str
    harmless: float | str | None = None  # The one value that asks for nothing.

    @property
    def names(self) -> list[str]:
        return self.spellings.split()


_LOSSY = "lossy acceptance of drafts"

REFUSED = (
    Refused("--dp-size --data-parallel-size --dp", "data parallelism", 1),
    Refused("--attn-dp-size", "data-parallel attention", 1),
    Refused("--pp-size --pipeline-parallel-size --pp", "pipeline parallelism", 1),
    Refused("--dcp-size", "dividing the cache among ranks", 1),
    Refused("--disaggregation-mode", "prefill and decode on separate servers", "null"),
    Refused(
        "--kt-num-gpu-experts --kt-weight-path --kt-method --kt-cpuinfer", "computing experts on the CPU beside a GPU"
    ),
    Refused("--download-dir", "choosing the download folder by flag (set HF_HUB_CACHE)"),
    Refused("--enable-lora --lora-paths --max-lora-rank --lora-target-modules --max-loras-per-batch", "LoRA"),
    Refused("--torchao-config --modelopt-quant --quantize-and-serve", "other quantisers than --quantization"),
    Refused("--speculative-draft-model-quantization", "a separate format for the drafter"),
    Refused("--quantization-param-path", "cache scales from a file"),
    Refused("--enable-fp32-lm-head", "a float32 output head in a 16-bit model"),
    Refused("--speculative-accept-threshold-single", _LOSSY, 1),
    Refused("--speculative-accept-threshold-acc", _LOSSY, 1),
    Refused("--speculative-draft-model-revision", "a separate revision for the drafter"),
    Refused("--model-impl", "running a model through another library", "auto"),
    Refused("--is-embedding", "serving embeddings"),
    Refused("--enable-multimodal", "image, audio and video input"),
    Refused("--enable-custom-logit-processor", "running code from a request"),
    Refused("--enable-return-hidden-states --enable-return-routed-experts", "returning a model's internal state"),
    Refused("--enable-watermark", "watermarking"),
    Refused("--enable-priority-scheduling", "scheduling by priority"),
    Refused("--completion-template", "fill-in-the-middle"),
    Refused("--preferred-sampling-params", "overriding the sampling defaults by flag"),
    Refused("--constrained-json-whitespace-pattern --constrained-json-disable-any-whitespace", "other JSON spacing"),
    Refused("--ssl-keyfile --ssl-certfile --ssl-ca-certs", "TLS (terminate it in a proxy)"),
    Refused("--grpc-mode", "gRPC"),
)
