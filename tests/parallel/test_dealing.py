"""Dealing experts to DP ranks by their load."""

import numpy as np
import pytest

from lockstep.parallel.dealing import NUM_TURNS, cell_loads, destinations, home_deal, improve, moves_between

SIZES = [(256, 8, 32), (256, 16, 0), (16, 3, 4), (4, 8, 0), (8, 2, 8)]  # Experts, ranks and redundant experts.


def skewed_loads(num_experts, seed):
    return np.random.default_rng(seed).permutation(1e6 / np.arange(1, num_experts + 1) ** 0.9)


def excess(deal, loads):
    by_rank = cell_loads(deal, loads).sum(axis=1)
    return by_rank.max() / by_rank.mean()


def carry_out(deal, moves, num_experts):
    for move in moves:
        move.apply(deal)
        assert set(deal.flat) == set(range(num_experts))


@pytest.mark.parametrize(("num_experts", "num_ranks", "num_redundant"), SIZES)
def test_no_move_loses_an_expert_and_all_find_their_way_home(num_experts, num_ranks, num_redundant):
    home = home_deal(num_experts, num_ranks, num_redundant)
    assert all(len(set(hand)) == len(hand) for hand in home.tolist())
    for first_seed in range(0, 12, 3):
        deal = home.copy()
        for seed in range(first_seed, first_seed + 3):
            carry_out(deal, improve(deal, skewed_loads(num_experts, seed), max_moves=40), num_experts)
        carry_out(deal, list(moves_between(deal, home)), num_experts)
        assert (deal == home).all()


def test_copies_even_out_what_swaps_alone_cannot():
    loads = skewed_loads(256, seed=0)
    results = []
    for num_redundant in (0, 32):
        deal = home_deal(256, 16, num_redundant)
        assert excess(deal, loads) > 1.5
        carry_out(deal, improve(deal, loads, max_moves=200), 256)
        assert not improve(deal, loads, max_moves=200)
        results.append(excess(deal, loads))
    assert results[0] > 2
    assert results[1] < 1.05


def test_an_even_load_or_none_moves_nothing():
    deal = home_deal(64, 4, 8)
    assert not improve(deal, np.full(64, 100.0), max_moves=8)
    assert not improve(deal, np.zeros(64), max_moves=8)


def test_rows_take_turns_among_an_experts_copies_and_keep_the_shared_expert_at_home():
    deal = np.array([[0, 1], [2, 0], [0, 2]])
    table = destinations(deal, rank=1, num_shared=1)
    assert (table[:, 0] == -1).all()
    assert (table[:, 4] == [1, 2]).all()
    for expert in range(3):
        cells, counts = np.unique(table[:, 1 + expert], axis=0, return_counts=True)
        assert cells.tolist() == np.argwhere(deal == expert).tolist()
        assert (counts == NUM_TURNS // len(cells)).all()
