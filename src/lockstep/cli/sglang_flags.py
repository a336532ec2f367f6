"""SGLang's flags that Lockstep does not act on. With those in `flags`, they are all the flags of SGLang 1.0.1.

An entry of the tables has one of these forms, and `|` joins the spellings of one flag:

    --name        a switch
    --name=*      takes one value
    --name=...    takes any number of values
    --name=8      takes one value, and is accepted at SGLang's default, here 8
"""

from dataclasses import dataclass
from typing import Literal

# By the feature that they ask for. docs/flags.md shows the first flag of each.
_REFUSED = {
    "copies of all experts in each group of ranks": "--moe-dp-size|--moe-data-parallel-size=1",
    "pipeline parallelism": """
        --pp-size|--pipeline-parallel-size|--pp=1 --pp-max-micro-batch-size=* --pp-async-batch-depth=0
    """,
    "dividing the cache among ranks": """
        --dcp-size|--decode-context-parallel-size=1 --enable-kv-cache-sharding --enable-dsa-cache-layer-split
        --cp-kv-layout=*
    """,
    "passing weights between ranks in each step": """
        --dwdp-size=1 --shared-experts-dwdp-size=* --dense-dwdp-size=* --kda-dwdp-size=*
    """,
    "changing the number of ranks while serving": """
        --elastic-ep-backend=* --elastic-ep-join-mode=* --elastic-ep-scale-timeout=600
        --elastic-ep-retiree-lifecycle=self_exit --elastic-ep-reuse-cuda-graph --elastic-ep-join-rank-offset=0
        --elastic-ep-initial-size=* --enable-elastic-expert-backup --max-ep-size=*
    """,
    "prefill and decode on separate servers": """
        --disaggregation-mode=null --disaggregation-decode-allocation-policy=early
        --disaggregation-decode-first-token-stream=* --disaggregation-transfer-backend=mooncake
        --disaggregation-enable-kv-checksum --disaggregation-bootstrap-port=8998 --disaggregation-ib-device=*
        --disaggregation-max-top-logprobs-num=128 --disaggregation-decode-enable-radix-cache
        --disaggregation-decode-radix-cache-prompt-only --disaggregation-decode-enable-offload-kvcache
        --disaggregation-decode-retraction-backup=* --disaggregation-decode-extra-slots=*
        --disaggregation-decode-polling-interval=1 --disaggregation-decode-host-receive-threshold=1
        --enable-pd-role-switch --optimistic-prefill-attempts=0
    """,
    "drafting on a separate server": """
        --decoupled-spec-role=null --decoupled-spec-bind-endpoint=* --decoupled-spec-connect-endpoints=*
        --decoupled-spec-rank=*
    """,
    "an outside launcher": "--use-ray --gated-launch-port=* --checkpoint-prepare-on-startup",
    "skipping GPUs (set CUDA_VISIBLE_DEVICES)": "--gpu-id-step=1",
    "computing experts on the CPU beside a GPU": """
        --kt-num-gpu-experts=* --kt-weight-path=* --kt-method=AMXINT4 --kt-cpuinfer=* --kt-threadpool-count=2
        --kt-max-deferred-experts-per-token=*
    """,
    "other offloading than --cpu-offload-gb": """
        --enable-paged-experts --paged-experts-num-resident=* --paged-experts-enable-disk
        --paged-experts-host-memory-gb=* --offload-group-size=-1 --offload-num-in-group=1 --offload-prefetch-step=1
        --offload-mode=cpu
    """,
    "a cache in another service": """
        --enable-lmcache --lmcache-config-file=* --enable-flexkv --flexkv-config-file=*
        --enable-unified-cache-external-linker --unified-cache-external-linker-backend=mooncake
        --unified-cache-external-linker-config=* --enable-linker-mla-dedup --radix-cache-backend=* --enable-hi-engram
        --hi-engram-config=*
    """,
    "keeping a running request's cache in host memory": """
        --enable-hisparse --hisparse-config|--hierarchical-sparse-attention-extra-config=*
    """,
    "keeping a copy of released weights, or another way to update them": """
        --enable-weights-cpu-backup --enable-draft-weights-cpu-backup --custom-weight-loader=...
        --checkpoint-engine-wait-weights-before-ready --enable-prefill-weight-versions
    """,
    "loading weights from another process": """
        --weight-cache-mode=off --weight-cache-socket=* --weight-cache-timeout=1800 --weight-cache-transport=auto
        --remote-instance-weight-loader-seed-instance-ip=* --remote-instance-weight-loader-seed-instance-service-port=*
        --remote-instance-weight-loader-send-weights-group-ports=* --remote-instance-weight-loader-backend=nccl
        --remote-instance-weight-loader-start-seed-via-transfer-engine --modelexpress-config=*
    """,
    "choosing the download folder by flag (set HF_HUB_CACHE)": "--download-dir=*",
    "checking, decrypting or deleting a checkpoint": """
        --model-checksum=... --decrypted-config-file=* --decrypted-draft-config-file=* --delete-ckpt-after-loading
    """,
    "running a model through another library": "--model-impl=auto --model-config-parser=auto",
    "LoRA": """
        --enable-lora --lora-target-modules=... --lora-paths=... --lora-backend=csgmv --lora-use-virtual-experts
        --lora-strict-loading --lora-drain-wait-threshold=0 --lora-eviction-policy=lru --enable-lora-overlap-loading
        --max-lora-rank=* --max-host-loras=* --max-device-loras=8 --max-lora-chunk-size=16 --max-loaded-loras=*
        --max-loras-per-batch=8 --device-lora-eviction-policy=lru --experts-shared-outer-loras --uno-lora-path=*
    """,
    "other quantisers than --quantization": """
        --modelopt-quant=* --modelopt-checkpoint-restore-path=* --modelopt-checkpoint-save-path=*
        --modelopt-export-path=* --torchao-config=* --quantize-and-serve --rl-quant-profile=*
    """,
    "cache scales from a file": "--quantization-param-path=*",
    "a float32 output head in a 16-bit model": "--enable-fp32-lm-head",
    "changing the model's arithmetic": """
        --enable-deepseek-v4-fp4-indexer --enable-fp4-indexer --enable-dsa-fp4-indexer --enable-flashindexer
        --indexer-kv-cache-dtype=* --enable-quant-communications --enable-w4a4-mxfp4-megamoe
        --enable-encoder-swa-bounded-replay --enable-decoder-swa-bounded-replay --training-free-loop=*
        --rl-on-policy-target=*
    """,
    "lossy acceptance of drafts": "--speculative-accept-threshold-single=1 --speculative-accept-threshold-acc=1",
    "a separate format or revision for the drafter": """
        --speculative-draft-model-quantization=* --speculative-draft-model-revision=*
        --speculative-draft-load-format=auto
    """,
    "this kind of drafter": """
        --enable-multi-layer-eagle --speculative-dflash-block-size=* --speculative-dfly-block-size=*
        --speculative-ngram-external-corpus-path=*
    """,
    "serving embeddings or scores": """
        --is-embedding --disable-normalize-embedding --enable-mis --prefill-only-disable-kv-cache
    """,
    "image, audio and video input": """
        --enable-multimodal --encoder-only --encoder-transfer-backend=auto --encoder-urls=...
        --encoder-bootstrap-port=8997 --encoder-register-urls=... --language-only --enable-adaptive-dispatch-to-encoder
        --uocr-doc-split --uocr-doc-page-window=1 --uocr-max-page-tokens=0
    """,
    "text diffusion": "--dllm-algorithm=* --dllm-algorithm-config=*",
    "running code or templates from a request": "--enable-custom-logit-processor --trust-request-chat-template",
    "returning a model's internal state": """
        --enable-return-hidden-states --enable-return-aux-hidden-states
        --enable-return-indexer-topk --return-hidden-states-mode=* --return-aux-hidden-state-layer-ids=...
        --debug-tensor-dump-output-folder=* --debug-tensor-dump-layers=... --debug-tensor-dump-input-file=*
        --forward-hooks=* --msprobe-dump-config=*
    """,
    "adding fields to every reply by flag": """
        --stream-response-default-include-usage --return-input-ids --return-output-ids
    """,
    "watermarking": "--enable-watermark --watermark-algorithm=gumbel --watermark-config=*",
    "a second limit beside --max-running-requests": "--max-running-requests-cap=*",
    "fill-in-the-middle": "--completion-template=*",
    "choosing a chat template by name (use --chat-template)": "--hf-chat-template-name=*",
    "sampling defaults for every route (use --chat-sampling)": "--preferred-sampling-params=*",
    "banning tokens while the model thinks": "--enable-strict-thinking=false",
    "other JSON spacing": """
        --constrained-json-whitespace-pattern=* --constrained-json-disable-any-whitespace
        --constrained-json-max-whitespace-cnt=*
    """,
    "keeping sessions, files or tools on the server": """
        --enable-streaming-session --enable-response-store --file-storage-path=* --tool-server=*
    """,
    "TLS, HTTP/2 or a path prefix (use a proxy)": """
        --ssl-keyfile=* --ssl-certfile=* --ssl-ca-certs=* --ssl-keyfile-password=* --enable-ssl-refresh --enable-http2
        --http2-max-concurrent-streams=200 --http2-initial-connection-window-size=1048576 --fastapi-root-path=
    """,
    "gRPC": "--grpc-mode --grpc-port=* --grpc-response-timeout-secs=300 --sidecar=* --sidecar-args=*",
    "telemetry other than /metrics": """
        --enable-trace --trace-modules=request --otlp-traces-endpoint=localhost:4317 --otlp-service-name=*
        --export-metrics-to-file --export-metrics-to-file-dir=* --kv-events-config=* --load-publish-endpoint=*
        --enable-forward-pass-metrics --forward-pass-metrics-worker-id= --forward-pass-metrics-ipc-name=*
    """,
    "adding labels to the metrics": """
        --extra-metric-labels=* --tokenizer-metrics-custom-labels-header=x-custom-labels
        --tokenizer-metrics-allowed-custom-labels=...
    """,
}

# By what they tune in SGLang. None changes what a request returns here.
_IGNORED = {
    "Kernels, graphs and compilation": """
        --attention-backend=* --bf16-gemm-backend=* --cuda-graph-backend-decode=* --cuda-graph-backend-prefill=*
        --cuda-graph-bs-decode=... --cuda-graph-bs-prefill=... --cuda-graph-config=* --cuda-graph-max-bs-prefill=*
        --cuda-graph-max-seq-len-prefill=* --cuda-graph-persistence-config=* --cuda-graph-persistence=*
        --cuda-graph-prefill-max-context|--context-bucket=* --debug-cuda-graph --decode-attention-backend=*
        --disable-cuda-graph-padding --disable-flashinfer-autotune --disable-prefill-cuda-graph --dsa-decode-backend=*
        --dsa-paged-mqa-logits-backend=* --dsa-prefill-backend=* --dsa-topk-backend=* --dsa-triton-union=*
        --dsv4-attn-backend=* --dsv4-prefill-backend=* --enable-amd-monokernel --enable-cudagraph-gc
        --enable-deterministic-inference --enable-dsa-fused-indexer --enable-flashmla-prefill-token-packing
        --enable-fused-qk-norm-rope --enable-lean-attention --enable-nvidia-megakernel
        --enable-precise-embedding-interpolation --enable-profile-cuda-graph --enable-tf32-matmul --enable-torch-compile
        --enable-torch-compile-debug-mode --flashinfer-autotune-skip-ops=... --flashinfer-mla-disable-ragged
        --fp4-gemm-backend=* --fp8-gemm-backend=* --grammar-backend=* --monokernel-backend=*
        --no-enable-dsa-fused-indexer --no-enable-flashmla-prefill-token-packing --no-enable-fused-qk-norm-rope
        --no-enable-tf32-matmul --prefill-attention-backend=* --prefill-kv-cache-dequant-dtype=* --sampling-backend=*
        --torch-compile-max-bs=* --triton-attention-num-kv-splits=* --triton-attention-reduce-in-fp32
        --triton-attention-split-tile-size=*
    """,
    "Communication and the placement of experts": """
        --boundary-reduction=* --dcp-comm-backend=* --dcp-replicate-q-proj --deepep-config=*
        --deepep-dispatcher-output-dtype=* --deepep-mode=* --deepep-v2-mode=* --disable-aiter-allreduce-fusion-in-decode
        --disable-aiter-allreduce-fusion-in-prefill --disable-attn-tp-gather
        --disable-flashinfer-cutlass-moe-fp4-allgather --enable-aiter-allreduce-fusion|--enable-rocm-allreduce-fusion
        --enable-attn-tp-input-scattered --enable-cp-decode-attn-tp --enable-dense-mlp-attn-tp
        --enable-dp-attention-local-control-broadcast --enable-dp-lm-head
        --enable-flashinfer-allreduce-fusion --enable-fused-moe-sum-all-reduce --enable-layernorm-sp
        --enable-layerwise-nvtx-marker --enable-megamoe-for-layernorm-sp --enable-mscclpp --enable-nccl-nvls
        --enable-p2p-check --enable-scattered-sconv --enable-shared-experts-attn-tp --enable-single-batch-overlap
        --enable-symm-mem --enable-torch-symm-mem --enable-tp-lm-head-all-to-all --enable-two-batch-overlap
        --enable-waterfill --enforce-disable-flashinfer-allreduce-fusion --enforce-shared-experts-fusion
        --ep-dispatch-algorithm=* --eplb-algorithm=*
        --eplb-min-rebalancing-utilization-threshold=* --eplb-rebalance-layers-per-chunk=*
        --expert-balancedness-report-mode=*
        --expert-distribution-recorder-buffer-size=* --expert-distribution-recorder-mode=*
        --flashinfer-a2a-dispatch-type=* --flashinfer-allreduce-fusion-backend=* --flashinfer-mxfp4-moe-precision=*
        --fuseep-mode=* --init-expert-location=* --layernorm-sp-min-tokens=* --lm-head-vp-size=* --load-balance-method=*
        --moe-a2a-backend=* --moe-ascend-ops-config=* --moe-dense-tp-size=* --moe-runner-backend=*
        --mooncake-ib-device=* --nccl-port=* --no-dcp-replicate-q-proj --no-enable-megamoe-for-layernorm-sp
        --no-enable-tp-lm-head-all-to-all --pre-warm-nccl --shared-experts-tp-size=*
        --tbo-token-distribution-threshold=*
    """,
    "The scheduler and the cache": """
        --c128-page-size=* --disable-chunked-prefix-cache --disable-hybrid-swa-memory
        --enable-dynamic-chunking --enable-mixed-chunk
        --enable-page-major-kv-layout --enable-prefill-delayer --enable-session-radix-cache --enable-uniboost-gamma-ada
        --enable-unified-memory --hicache-host-memory-fraction=* --hicache-host-memory-mode=* --hicache-io-backend=*
        --hicache-mem-layout=* --hicache-storage-backend-extra-config=*
        --hicache-storage-head-partition=* --hicache-storage-key-scheme=* --hicache-storage-layer-partition=*
        --hicache-storage-prefetch-policy=* --hicache-storage-prefetch-retry-max-attempts=*
        --hicache-storage-prefetch-retry-poll-interval=* --hicache-write-policy=* --min-free-slots-delay=*
        --num-continuous-decode-steps=* --num-reserved-decode-tokens=* --prefill-decode-interval-min-bs=*
        --prefill-decode-interval=* --prefill-delayer-fill-ratio=* --prefill-delayer-forward-passes-buckets=...
        --prefill-delayer-kv-high-watermark=* --prefill-delayer-max-delay-ms=* --prefill-delayer-max-delay-passes=*
        --prefill-delayer-mode=* --prefill-delayer-queue-min-ratio=* --prefill-delayer-stall-ticks=*
        --prefill-delayer-token-usage-low-watermark=* --prefill-delayer-ttft-ticks=*
        --prefill-delayer-wait-seconds-buckets=... --prefill-max-requests=* --radix-eviction-policy-config=*
        --radix-eviction-policy=* --retraction-policy=* --schedule-conservativeness=* --schedule-policy=*
        --scheduler-recv-interval=* --shortest-prefill-aging-factor=* --swa-full-tokens-ratio=* --swa-prefix-tails=*
        --uniboost-gamma=*
    """,
    "Drafting, which cannot change the output": """
        --no-speculative-enable-w4a4-mxfp4-megamoe --spec-trace-dir=* --speculative-adaptive-config=*
        --speculative-attention-mode=* --speculative-domino-candidate-pool-size=*
        --speculative-draft-attention-backend=* --speculative-draft-kv-cache-dtype=* --speculative-draft-sink-size=*
        --speculative-draft-window-size=* --speculative-dsa-topk-backend=*
        --speculative-dspark-align-verify-tokens-to-graph-tier --speculative-dspark-confidence-sts-path=*
        --speculative-dspark-lm-head-dtype=* --speculative-dspark-sps-table-path=*
        --speculative-enable-w4a4-mxfp4-megamoe --speculative-moe-a2a-backend=* --speculative-moe-runner-backend=*
        --speculative-ngram-capacity=* --speculative-ngram-external-corpus-max-tokens=*
        --speculative-ngram-external-sam-budget=* --speculative-ngram-match-type=* --speculative-ngram-max-bfs-breadth=*
        --speculative-ngram-max-trie-depth=* --speculative-ngram-min-bfs-breadth=* --speculative-token-map=*
        --speculative-use-block-verification --speculative-use-rejection-sampling
    """,
    "Loading, tokenising and the processes": """
        --batch-notify-size=* --detokenizer-worker-num=* --disable-outlines-disk-cache --disable-tokenizer-batch-decode
        --dynamic-batch-tokenizer-batch-size=* --dynamic-batch-tokenizer-batch-timeout=*
        --enable-dynamic-batch-tokenizer --enable-http-worker-reuseport --enable-tokenizer-batch-encode
        --engine-info-bootstrap-port=* --gc-freeze-on-idle-secs=* --gc-threshold=... --model-loader-extra-config=*
        --numa-node=... --sampling-mask-max-tokens=* --skip-server-warmup --sleep-on-idle --soft-watchdog-timeout=*
        --startup-weight-load-mode=* --strip-thinking-cache --tokenizer-backend=* --tokenizer-mode=*
        --tokenizer-worker-num=* --trust-remote-code --warmups=* --weight-loader-disable-mmap
        --weight-loader-drop-cache-after-load --weight-loader-prefetch-checkpoints
        --weight-loader-prefetch-num-threads=*
    """,
    "Logs and diagnostics": """
        --bucket-e2e-request-latency=... --bucket-inter-token-latency=... --bucket-time-to-first-token=...
        --crash-dump-folder=* --decode-log-interval=* --enable-metrics-for-all-schedulers --enable-mfu-metrics
        --enable-request-time-stats-logging --gc-warning-threshold-secs=* --generation-tokens-buckets=...
        --kv-canary-real-data=* --kv-canary-sweep-interval=* --kv-canary=* --load-snapshot-publish-interval=*
        --log-requests --log-requests-format=* --log-requests-level=* --log-requests-target=... --log-schedule-decisions
        --prompt-tokens-buckets=... --show-time-cost --uvicorn-access-log-exclude-prefixes=...
    """,
    "Kinds of model or adapter that Lockstep does not load": """
        --allow-local-media-files --allow-private-media-hosts --allowed-local-media-paths=...
        --allowed-media-domains=... --asr-max-buffer-seconds=* --asr-max-concurrent-sessions=*
        --disable-fast-image-processor --disable-multimodal --dllm-fdfo --enable-broadcast-mm-inputs-process
        --enable-int8-mamba-checkpoint --enable-linear-replayssm --enable-linear-replayssm-spec
        --enable-mamba-cache-stochastic-rounding --enable-mm-global-cache --enable-prefix-mm-cache
        --enable-token-space-processor --engram-config=* --hybrid-cache-checkpoints-level=* --image-processor-backend=*
        --inkling2-loop-num-passes=* --inkling2-loop-share-cache --inkling2-tool-call-author-name-mode=*
        --int8-mamba-ckpt-size=* --language-model-only --limit-mm-data-per-request=* --linear-attn-backend=*
        --linear-attn-decode-backend=* --linear-attn-prefill-backend=* --linear-attn-verify-backend=*
        --linear-replayssm-cache-len=* --mamba-backend=* --mamba-cache-philox-rounds=* --mamba-full-memory-ratio=*
        --mamba-max-states-per-path=* --mamba-radix-cache-strategy=* --mamba-ssm-dtype=* --mamba-track-interval=*
        --max-mamba-cache-size=* --media-url-max-file-size-mb=* --media-url-timeout=* --mlx-enable-sampling
        --mm-attention-backend=* --mm-enable-dp-encoder --mm-feature-transport=* --mm-global-cache-backend=*
        --mm-io-worker-num=* --mm-preprocess-cache-size-mb=* --mm-process-config=* --mm-processor-worker-num=*
        --no-allow-local-media-files --no-allow-private-media-hosts --no-dllm-fdfo
        --no-enable-decoder-swa-bounded-replay --no-experts-shared-outer-loras --no-lora-strict-loading
        --no-mm-enable-dp-encoder --no-ple-offload-embedding --ple-offload-backend=* --ple-offload-dir=*
        --ple-offload-embedding --qsa-indexer-dtype=* --trust-mm-content-hashes
    """,
    "Flags of SGLang's earlier releases": """
        --cuda-graph-bs=... --disable-piecewise-cuda-graph --enable-deepep-moe --enable-flashinfer-mla
        --enable-nan-detection --nsa-decode-backend=* --nsa-prefill-backend=* --speculative-ngram-branch-length=*
    """,
}


@dataclass(frozen=True)
class SglangFlag:
    names: tuple[str, ...]
    topic: str  # The key of its table.
    takes: Literal["nothing", "one value", "a list"]
    default: str | None = None

    def is_default(self, value: str) -> bool:
        if self.default is None:
            return False
        try:
            return float(value) == float(self.default)
        except ValueError:
            return value.lower() == self.default.lower()


def _read_entry(entry: str, topic: str) -> SglangFlag:
    spellings, equals, value = entry.partition("=")
    names = tuple(spellings.split("|"))
    if not equals:
        return SglangFlag(names, topic, "nothing")
    if value == "...":
        return SglangFlag(names, topic, "a list")
    if value == "*":
        return SglangFlag(names, topic, "one value")
    return SglangFlag(names, topic, "one value", default=value)


def _read_table(table: dict[str, str]) -> list[SglangFlag]:
    return [_read_entry(entry, topic) for topic, entries in table.items() for entry in entries.split()]


REFUSED = _read_table(_REFUSED)
IGNORED = _read_table(_IGNORED)
