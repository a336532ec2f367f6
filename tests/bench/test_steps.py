"""What the step benchmarks count. Their times are not tested."""

import json

from safetensors import safe_open

from lockstep.bench.steps import DirectDriver, Load, count_decoding, count_prefill
from lockstep.bench.trace import Profile, Span
from lockstep.cli import main
from tests.engine.driving import TOYS, start


def test_a_verify_step_has_its_rows_and_touches_more_experts():
    settings = {"speculative_algorithm": "NGRAM", "speculative_num_steps": 3, "speculative_ngram_min_match": 1}
    core, loads = start("deepseek-v3", **settings), [Load(1, 64, 8, depth) for depth in (0, 3)]
    assert [DirectDriver(core).time(load).rows for load in loads] == [1, 4]
    plain, verifying = (count_decoding(core, load) for load in loads)
    assert plain.experts_per_layer == 5  # Four routed, and the shared one.
    assert 5 < verifying.experts_per_layer <= 17
    assert plain.weight_bytes < verifying.weight_bytes


def touched(size):
    """The total `size` of the matrices that one row of the V3 toy meets."""
    total = 0
    for path in (TOYS / "deepseek-v3").glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                if tensor.ndim == 2 and not any(part in name for part in ("layers.4.", "embed_tokens", "scale")):
                    total += size(tensor) * (4 / 16 if ".experts." in name else 1)
    return total


def test_a_step_touches_each_matrix_once_and_only_the_chosen_experts():
    expected = touched(lambda tensor: tensor.nbytes)
    counted = count_decoding(start("deepseek-v3", kernel_backend="reference"), Load(1, 8, 2)).weight_bytes
    assert expected < counted < 1.01 * expected  # The scales are the rest.


def test_the_commands_print_a_row_for_each_size(capsys):
    flags = ["--model-path", str(TOYS / "deepseek-v4"), "--device", "cpu", "--max-total-tokens", "2048"]
    assert main(["bench", "decode", *flags, "--batch-sizes", "1", "3", "--steps", "4", "--rounds", "1"]) == 0
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()[2:]] == [["1", "1.0"], ["3", "1.0"]]
    assert main(["bench", "prefill", *flags, "--prompt-tokens", "100", "1k"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == ["100", "1000"]


def test_a_share_of_the_batch_runs_under_a_schema(capsys):
    flags = ["--model-path", str(TOYS / "deepseek-v3"), "--device", "cpu", "--max-total-tokens", "8k"]
    flags += ["--prompt-tokens", "8", "--steps", "8", "--rounds", "1"]
    assert main(["bench", "decode", *flags, "--batch-sizes", "10", "--schema-share", "0.2"]) == 0
    header, row = capsys.readouterr().out.splitlines()[-2:]
    assert "others keep" in header
    assert row.split()[:2] == ["10", "2"]


def test_through_http_each_row_has_its_depth(capsys):
    flags = ["--model-path", str(TOYS / "deepseek-v3"), "--device", "cpu", "--max-total-tokens", "8k", "--http"]
    flags += ["--speculative-algorithm", "NGRAM", "--speculative-num-steps", "3", "--steps", "4", "--rounds", "1"]
    assert main(["bench", "decode", *flags, "--batch-sizes", "1:0", "3:2"]) == 0
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()[2:]] == [["1", "1.0"], ["3", "3.0"]]
    assert main(["bench", "decode", *flags, "--batch-sizes", "1:4"]) == 2
    assert "the depth goes up to 3" in capsys.readouterr().err


def test_prefill_counts_the_flops_that_the_config_implies():
    config, rows = json.loads((TOYS / "deepseek-v3" / "config.json").read_text()), 100
    head = config["hidden_size"] * config["vocab_size"]  # Only the last row meets it.
    pair = config["num_attention_heads"] * (2 * config["kv_lora_rank"] + config["qk_rope_head_dim"])
    tally = count_prefill(start("deepseek-v3", chunked_prefill_size=64), rows)
    assert tally.weight_flops == 2 * (rows * (touched(lambda tensor: tensor.numel()) - head) + head)
    assert tally.attention_flops == 2 * config["num_hidden_layers"] * sum(range(rows + 1)) * pair


def test_a_profile_charges_overlap_once_and_finds_the_gaps():
    spans = [Span(0, 10, "a"), Span(15, 40, "b"), Span(20, 50, "a"), Span(65, 100, "b")]
    profile = Profile.of(spans, num_steps=2)
    assert profile.microseconds == {"a": 20, "b": 60}
    assert profile.idle_share == 15 / 75  # The first gap is in the quarter that is left out.


def test_launch_ends_with_a_time_or_with_the_servers_error(capsys):
    flags = ["--model-path", str(TOYS / "deepseek-v3"), "--device", "cpu"]
    assert main(["bench", "launch", *flags, "--skip-self-check"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("launch to first token")
    assert main(["bench", "launch", *flags, "--no-such-flag"]) == 1
    assert "--no-such-flag" in capsys.readouterr().err
