"""The published launch lines, on the published dimensions."""

from lockstep.bench.shapes import write_config
from lockstep.cli.serve import read_settings

MTP = "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-num-draft-tokens 4"
V4 = f"--tp 8 --cuda-graph-max-bs 256 --max-running-requests 256 --mem-fraction-static 0.8 {MTP}"
LINES = {
    "r1": ("v3", "--tp 8 --speculative-algorithm NEXTN --speculative-num-steps 3"),
    "r1-large-chunks": (
        "v3",
        "--tp 8 --disable-radix-cache --max-running-requests 256 --cuda-graph-max-bs 256 --chunked-prefill-size 32768 "
        "--mem-fraction-static 0.82",
    ),
    "r1-ep": ("v3", f"--tp 8 --ep-size 8 --mem-fraction-static 0.85 {MTP}"),
    "v3.2": ("v3.2", f"--tp 8 {MTP}"),
    "v3.2-plain": ("v3.2", "--tp 8 --speculative-algorithm NONE"),
    "v3.2-small-chunks": ("v3.2", "--tp 8 --speculative-algorithm NONE --chunked-prefill-size 2048"),
    "v3.2-cp": ("v3.2", "--tp 8 --attn-cp-size 8 --max-running-requests 32"),
    "v4-flash": ("v4-flash", V4),
    "v4-flash-dspark": ("v4-flash-dspark", "--tp 4 --speculative-algorithm DSPARK"),
    "v4-flash-q2": ("v4-flash-q2", ""),
    "v4-pro": ("v4-pro", V4),
    "v4.1": ("v4.1-flash", "--tp 4 --ep-size 4 --speculative-algorithm DSPARK --cuda-graph-max-bs-decode 64"),
    "v4-pro-defaults": ("v4-pro", "--tp 8"),
}

# Every kind of V4.1's layers comes up in these.
FEW_V41_LAYERS = {
    "num_hidden_layers": 6,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "engram_layer_ids": [1, 2],
    "engram_vocab_size": 10_000,
    "dspark_target_layer_ids": [3, 4, 5],
}


def settings_of(shape, flags, folder, **changes):
    return read_settings([str(write_config(shape, folder, **changes)), *flags.split()], {})[0]
