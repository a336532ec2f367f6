"""The synthetic GGUF file, and the comparison with llama.cpp on it."""

import re

import pytest

from benchmarks import synthetic_gguf, versus_offload
from lockstep.bench.shapes import SHAPES
from lockstep.client.errors import ServerError
from lockstep.protocol.errors import SettingsError
from tests.server.process import Server

NARROW = SHAPES["v4-flash"] | {
    "num_hidden_layers": 4,
    "vocab_size": 2944,
    "hidden_size": 128,
    "num_attention_heads": 8,
    "head_dim": 128,
    "q_lora_rank": 64,
    "o_lora_rank": 32,
    "index_n_heads": 4,
    "moe_intermediate_size": 64,
    "n_routed_experts": 16,
}
LOOKUP = "--speculative-algorithm NGRAM --speculative-num-steps 3 --speculative-ngram-min-match 1"


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    path = tmp_path_factory.mktemp("synthetic") / "model.gguf"
    synthetic_gguf.write(path, NARROW)
    small = "--max-total-tokens", "4096", "--cpu-threads", "1"
    with (
        Server(str(path), *small, "--speculative-algorithm", "NONE") as plain,
        Server(str(path), *small, *LOOKUP.split()) as verifier,
    ):
        yield plain.ready().url, verifier.ready().url


def test_the_table_compares_with_the_fastest_peer(urls, monkeypatch, capsys):
    plain, verifier = urls
    peer_seconds = {plain: 2.0, verifier: 1.0}

    async def time_extending(peer, text):  # Only llama.cpp has that route.
        return peer_seconds[peer.address.url]

    monkeypatch.setattr(versus_offload, "_time_extending", time_extending)
    flags = ["--url", plain, "--verify-url", verifier, "--peer-urls", plain, verifier, "--rounds", "1", "--steps", "8"]
    assert versus_offload.run(flags) == 0
    _, *rows = (re.split(" {2,}", line) for line in capsys.readouterr().out.splitlines())
    table = {name: list(map(float, cells)) for name, *cells in rows}
    assert (table[plain][1], table[verifier][1]) == (2000, 1000)
    assert table["The best peer over Lockstep"][1] == pytest.approx(1000 / table["Lockstep"][1], rel=0.02)
    assert all(len(cells) == 3 and min(cells) > 0 for cells in table.values())


def test_a_verifier_without_drafts_is_refused(urls):
    plain, _ = urls
    with pytest.raises(ServerError, match="does not speculate"):
        versus_offload.run(["--url", plain, "--verify-url", plain, "--peer-urls", plain, "--steps", "4"])


def test_an_existing_file_is_kept(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_text("mine")
    with pytest.raises(SettingsError, match="cannot make a new file"):
        synthetic_gguf.run(["--output", str(path)])
    assert path.read_text() == "mine"
