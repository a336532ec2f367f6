"""The arithmetic of dividing work among ranks, and the sum that puts it together."""

import threading
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.ops import load_ops
from lockstep.ops.reference import ReferenceOps
from lockstep.ops.types import Rows, RowSplit
from lockstep.parallel.context import rows_per_rank
from lockstep.parallel.group import Group
from lockstep.parallel.layout import Layout
from lockstep.parallel.share import Share, share_heads
from lockstep.parallel.transport import Connector
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings

CPU = torch.device("cpu")


def counted(shares):
    return [index for share in shares if share.counts for index in share.span]


@given(st.integers(1, 300), st.integers(1, 16), st.sampled_from([1, 16, 32]))
def test_every_channel_counts_once_and_no_rank_is_empty(total, num_ranks, unit):
    shares = [Share.of(total, num_ranks, rank, unit) for rank in range(num_ranks)]
    assert counted(shares) == list(range(total))
    assert all(len(share) > 0 and share.span.start % unit == 0 for share in shares)
    assert max(map(len, shares)) <= -(-total // unit // num_ranks) * unit + unit


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 16))
def test_query_heads_stay_with_their_key_value_head(num_kv_heads, group, num_ranks):
    shares = [share_heads(num_kv_heads * group, num_kv_heads, num_ranks, rank) for rank in range(num_ranks)]
    assert counted(queries for queries, _ in shares) == list(range(num_kv_heads * group))
    for queries, kv in shares:
        assert Counter(head // group for head in queries.span) == dict.fromkeys(kv.span, len(queries) // len(kv))


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(2, 8), st.sampled_from(["zigzag", "interleave"])
)
def test_split_rows_keep_their_positions_and_come_back_in_order(run_lengths, num_ranks, strategy):
    rows = [(slot, 10 * slot + offset, 7 + offset, offset) for slot, n in enumerate(run_lengths) for offset in range(n)]
    whole, dealt = Rows(*torch.tensor(rows, dtype=torch.int32).T), []
    for rank in range(num_ranks):
        layout = Layout(context=Group(rank, num_ranks), cp_strategy=strategy)
        *own, taken = torch.zeros((5, rows_per_rank(layout, len(rows))), dtype=torch.int32)
        split = RowSplit(
            rank=rank,
            num_ranks=num_ranks,
            interleaved=strategy == "interleave",
            rows=Rows(*own),
            sources=taken,
            places=torch.zeros(len(rows), dtype=torch.int32),
        )
        ReferenceOps.split_rows(whole, split)
        own = torch.stack(own).T.tolist()
        for index, (slot, position, _, offset) in enumerate(own):
            assert offset == 0 or (own[index - 1][:2] == [slot, position - 1] and own[index - 1][3] == offset - 1)
        dealt += own
    assert [tuple(dealt[index][:3]) for index in split.places.tolist()] == [row[:3] for row in rows]
    assert sum(row[0] >= 0 for row in dealt) == len(rows)


def test_a_sum_is_in_rank_order_at_every_size():
    parts, store, results = (
        torch.randn(3, 3072, 96) * 10.0 ** torch.randint(-3, 4, (3, 3072, 96)),
        torch.distributed.HashStore(),
        {},
    )

    def rank(index):
        transport = Connector(store, "gloo", index, CPU, "127.0.0.1", one_node=True)("all", [0, 1, 2])
        group, ops = Group(index, 3, transport), load_ops("cpu", CPU, torch.float32, 1)
        results[index] = [group.sum(ops, parts[index, :num_rows].clone()) for num_rows in (1, 50, 3072)]

    threads = [threading.Thread(target=rank, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = parts[0] + parts[1] + parts[2]
    assert not torch.equal(expected, parts[2] + parts[1] + parts[0])
    assert all(torch.equal(total, expected[: len(total)]) for index in range(3) for total in results[index])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp_size": 4, "ep_size": 3}, "--ep-size 3 must divide --tp-size 4"),
        ({"attn_cp_size": 2}, "--attn-cp-size 2 must divide --tp-size 1"),
        ({"tp_size": 2, "nnodes": 2}, "needs --dist-init-addr HOST:PORT"),
        (
            {"tp_size": 2, "nnodes": 2, "dist_init_addr": "127.0.0.1:1", "node_rank": 2},
            "--node-rank must be from 0 to 1",
        ),
        ({"tp_size": 0}, "--tp-size must be a positive integer"),
    ],
)
def test_bad_layouts(settings, message):
    with pytest.raises(SettingsError, match=message):
        Settings(model_path="", **settings)
