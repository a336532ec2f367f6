"""Where a rank's host experts and their threads go on a machine with several NUMA nodes."""

import os
import threading
from pathlib import Path

import pytest
import torch

from lockstep.experts.numa import NumaPlace
from lockstep.experts.pinned import pinned

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")

FIRST, SECOND = {0, 1, 4, 5}, {2, 3, 6}


@pytest.mark.parametrize(
    ("cpu_lists", "allowed", "own_node", "nodes_of_ranks", "expected"),
    [
        (["0-7"], range(8), 0, {0}, ((), set())),
        (["0-1,4-5", "2-3,6", ""], range(8), 1, {1}, ((0, 1), set(range(8)))),
        (["0-1,4-5", "2-3,6", ""], range(8), 1, {0, 1}, ((1,), SECOND)),
        (["0-1,4-5", "2-3,6"], range(7), -1, {-1}, ((0, 1), FIRST | SECOND)),
        (["0-1,4-5", "2-3,6"], FIRST, 1, {1}, ((0,), FIRST)),
    ],
    ids=["one node", "one rank", "a rank on each node", "an unknown node", "confined to a node"],
)
def test_the_choice(tmp_path, monkeypatch, cpu_lists, allowed, own_node, nodes_of_ranks, expected):
    for node, cpu_list in enumerate(cpu_lists):
        folder = tmp_path / f"sys/devices/system/node/node{node}"
        folder.mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpu_list}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    place = NumaPlace.choose(own_node, nodes_of_ranks, tmp_path)
    assert (place.nodes, place.cpus) == expected


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="needs a kernel with NUMA")
def test_memory_is_bound(caplog):
    memory = pinned(1 << 20, torch.device("cpu"), place=NumaPlace((0,)))
    if "not permitted" in caplog.text:
        pytest.skip("this container may not place memory")
    assert f"{memory.data_ptr():x} prefer:0" in Path("/proc/self/numa_maps").read_text()


def test_only_new_threads_are_confined():
    before = os.sched_getaffinity(0)
    seen = []
    with NumaPlace((0,), frozenset([min(before)])).for_new_threads():
        thread = threading.Thread(target=lambda: seen.append(os.sched_getaffinity(0)))
        thread.start()
    thread.join()
    assert seen == [{min(before)}]
    assert os.sched_getaffinity(0) == before
