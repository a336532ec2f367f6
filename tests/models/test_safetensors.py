"""Reading safetensors files in place."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from lockstep.protocol.errors import CheckpointError
from lockstep.weights.checkpoint import Source
from lockstep.weights.sources.safetensors import SafetensorsCheckpoint

TENSORS = {
    "matrix": torch.arange(24.0).view(4, 6).bfloat16(),
    "codes": torch.arange(5.0).to(torch.float8_e4m3fn),
    "indices": torch.arange(3),
    "scalar": torch.tensor(2.5),
}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def read(checkpoint, name, *index):
    return checkpoint.read(Source(name, TENSORS[name].shape, TENSORS[name].dtype), index, torch.device("cpu"))


def assert_has_all(checkpoint):
    for name, expected in TENSORS.items():
        tensor = read(checkpoint, name)
        assert tensor.dtype == expected.dtype
        assert torch.equal(tensor.float(), expected.float())


def test_threads_read_tensors_and_their_parts(file):
    checkpoint = SafetensorsCheckpoint(file.parent, {})
    assert read(checkpoint, "matrix", slice(1, 3), slice(4, 6)).tolist() == [[10, 11], [16, 17]]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(assert_has_all, [checkpoint] * 32))


def test_a_table_of_contents_that_is_not_padded(file):
    stored = file.read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    table = json.dumps(json.loads(stored[8:end])).encode()
    table += b" " * (1 - len(table) % 2)
    file.write_bytes(len(table).to_bytes(8, "little") + table + stored[end:])
    assert_has_all(SafetensorsCheckpoint(file.parent, {}))


def test_a_file_that_is_saved_again_with_other_offsets(file):
    checkpoint = SafetensorsCheckpoint(file.parent, {})
    assert_has_all(checkpoint)
    checkpoint.close()
    save_file(TENSORS, file, metadata={"step": "100"})
    assert_has_all(checkpoint)


@pytest.mark.parametrize("others", [{"codes": TENSORS["codes"]}, {"matrix": torch.zeros(6, 4).bfloat16()}])
def test_a_file_that_is_replaced_by_other_tensors(file, others):
    checkpoint = SafetensorsCheckpoint(file.parent, {})
    assert_has_all(checkpoint)
    checkpoint.close()
    save_file(others, file)
    with pytest.raises(CheckpointError, match="has been replaced"):
        read(checkpoint, "matrix")


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-40])])
def test_a_file_that_goes_while_it_is_being_loaded(file, damage):
    checkpoint = SafetensorsCheckpoint(file.parent, {})
    assert_has_all(checkpoint)
    damage(file)
    with pytest.raises(CheckpointError, match=r"cannot map .*model\.safetensors"):
        read(checkpoint, "codes")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_a_mapping_ends_with_its_tensor(file):
    checkpoint = SafetensorsCheckpoint(file.parent, {})
    tensor = read(checkpoint, "matrix")
    assert str(file) in Path("/proc/self/maps").read_text()
    del tensor
    assert str(file) not in Path("/proc/self/maps").read_text()
