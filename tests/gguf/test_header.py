"""The header's parser, on good files and on every kind of bad one."""

import random
import shutil
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.gguf.file import open_gguf
from lockstep.gguf.folder import make_file
from lockstep.gguf.header import parse_header, read_header
from lockstep.models import plan_model
from lockstep.protocol.errors import CheckpointError, SettingsError
from lockstep.system.hub import find_model
from lockstep.weights.plan import WeightPlan
from lockstep.weights.sources import open_checkpoint
from tests.gguf import files
from tests.gguf.files import Contents, Stored, read

SMALL = Contents(
    {"general.architecture": "llama", "words": ["a", "bc"], "numbers": [1, 2, 3], "switch": True, "ratio": 0.5},
    {"first": Stored.of([[1.0] * 32] * 2, "Q8_0"), "second": Stored.of([1.0] * 8)},
)
START = b"GGUF" + struct.pack("<I", 3)
ONE_KEY = START + struct.pack("<QQQ", 0, 1, 1) + b"k"


def parse(data):
    return parse_header(files.TOYS / "x.gguf", data, len(data))


@pytest.mark.parametrize("parts", [(files.V4,), (files.V3, files.V3_SECOND)])
def test_it_agrees_with_the_gguf_package(parts):
    expected = read(*parts)
    file = open_gguf(parts[0])
    assert {key: value for key, value in file.metadata.items() if "split." not in key} == expected.metadata
    assert file.tensors.keys() == expected.tensors.keys()
    data = {part: part.read_bytes() for part in parts}
    for name, info in file.tensors.items():
        assert (info.type.id, info.shape) == expected.tensors[name][:2]
        assert data[info.path][info.offset : info.offset + info.nbytes] == expected.tensors[name].data.tobytes()


def test_a_file_that_is_cut_anywhere_is_called_truncated():
    data = SMALL.to_bytes()
    for length in range(len(data)):
        with pytest.raises(CheckpointError, match=r"x\.gguf is truncated"):
            parse(data[:length])
    assert parse(data).metadata == SMALL.metadata


def with_tensor(**changes):
    return Contents({}, {"blk.0.w": SMALL.tensors["first"]._replace(**changes)}).to_bytes()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "not a GGUF file: it begins with b'version https"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (START + struct.pack("<QQ", 2**63, 0), "claims 9223372036854775808 tensors"),
        (START + struct.pack("<QQ", 0, 2**40), "metadata keys"),
        (START + struct.pack("<QQQ", 0, 1, 2**60), "bytes in a metadata key"),
        (ONE_KEY + struct.pack("<IQ", 8, 2**62), "the value of 'k' ends at byte"),
        (ONE_KEY + struct.pack("<IIQ", 9, 8, 2**50), "items in 'k'"),
        (ONE_KEY + struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
        (ONE_KEY + struct.pack("<I", 77), "unknown type 77"),
        (SMALL.to_bytes().replace(b"ratio", b"words"), "'words' comes twice"),
        (SMALL.renamed(lambda name: name[:5]).to_bytes().replace(b"secon", b"first"), "same name"),
        (SMALL.with_keys({"general.alignment": 0}).to_bytes(), "general.alignment is 0"),
        (with_tensor(shape=(2**40, 2**40, 32)), "truncated.*'blk.0.w'"),
        (with_tensor(shape=(2, 31)), r"\[2, 31\], which Q8_0 cannot have"),
        (with_tensor(shape=(0, 32)), "cannot have"),
        (with_tensor(shape=(1, 1, 1, 1, 32)), "5 dimensions"),
        (with_tensor(type_id=137), "'blk.0.w' has ik_llama.cpp's private type IQ2_K "),
        (with_tensor(type_id=153), "IQ2_KT"),
        (with_tensor(type_id=344), "IQ4_KS_R4"),
        (with_tensor(type_id=208), "Q8_0_R8"),
        (with_tensor(type_id=42), "Q2_0.*FP8"),
        (with_tensor(type_id=35), "TQ2_0"),
        (with_tensor(type_id=9999), r"unknown type \(id 9999\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_by_name(data, message, tmp_path):
    (tmp_path / "x.gguf").write_bytes(data)
    with pytest.raises(CheckpointError, match=rf"x\.gguf.*{message}"):
        read_header(tmp_path / "x.gguf")


def test_tensors_may_not_overlap():
    wider = Contents({}, SMALL.tensors | {"first": SMALL.tensors["first"]._replace(shape=(3, 32))})
    with pytest.raises(CheckpointError, match=r"'second'.*overlaps"):
        parse(wider.to_bytes())


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 319), st.binary(min_size=1, max_size=8)), min_size=1, max_size=4))
def test_any_bytes_are_parsed_or_refused(edits):
    data = bytearray(SMALL.to_bytes())
    for start, replacement in edits:
        data[start : start + len(replacement)] = replacement
    with suppress(CheckpointError):
        for info in parse(bytes(data)).tensors.values():
            assert 0 < info.offset < info.offset + info.nbytes <= len(data)


ODD_VALUES = [0, 1, -1, 3, 2**31, 2**62, -(2**40), 0.5, float("nan"), float("inf"), True, "", "x", [0], [2**40], ["x"]]


def mutate(contents, generator):
    """Change one key or tensor, and leave the file well formed."""
    key = generator.choice([key for key in contents.metadata if not key.startswith("general.") or "arch" in key])
    name = generator.choice(list(contents.tensors))
    tensor = contents.tensors[name]
    match generator.randrange(8):
        case 0:
            del contents.metadata[key]
        case 1:
            del contents.tensors[name]
        case 2:
            shapes = [(1, *tensor.shape), tensor.shape[1:] or (1,), tensor.shape[-1:], (1, 1, tensor.shape[-1])]
            contents.tensors[name] = tensor._replace(shape=generator.choice(shapes))
        case _:
            contents.metadata[key] = generator.choice(ODD_VALUES)


@pytest.mark.parametrize("num_files", [5, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("toy", [files.V32, files.V4, files.V41, files.DSPARK], ids=lambda path: path.stem)
def test_any_keys_and_tensors_are_planned_or_refused(toy, num_files, tmp_path):
    generator = random.Random(num_files)
    for number in range(num_files):
        contents = read(toy)
        mutate(contents, generator)
        path = contents.write(tmp_path / f"{number}.gguf")
        for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
            with suppress(CheckpointError):
                make_file(path, name)
        with suppress(CheckpointError, SettingsError):
            plan = WeightPlan(open_checkpoint(path))
            plan_model(plan)
            plan.check()
        path.unlink()


def test_the_parts_of_a_split_file_are_checked(tmp_path):
    first = tmp_path / files.V3.name
    second = tmp_path / files.V3_SECOND.name
    shutil.copy(files.V3, first)
    with pytest.raises(CheckpointError, match=f"{second} is missing: it is part 2 of 2"):
        open_gguf(first)
    shutil.copy(files.V3, second)
    with pytest.raises(CheckpointError, match=f"{second} has split.no 0"):
        open_gguf(first)
    second.write_bytes(files.V3_SECOND.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=f"{second} is truncated"):
        open_gguf(first)
    with pytest.raises(CheckpointError, match=f"give the first, {first.name}"):
        open_gguf(second)
    first.rename(tmp_path / "renamed.gguf")
    with pytest.raises(CheckpointError, match="parts must keep their names"):
        open_gguf(tmp_path / "renamed.gguf")
    (tmp_path / "renamed.gguf").unlink()
    with pytest.raises(CheckpointError, match=f"{first} is missing"):
        open_gguf(find_model(str(tmp_path), with_weights=True))


def test_the_first_part_may_hold_no_tensor(tmp_path):
    split = {"split.count": 2, "split.tensors.count": 2}
    first = Contents(SMALL.metadata | split | {"split.no": 0}, {}).write(tmp_path / "x-00001-of-00002.gguf")
    Contents(split | {"split.no": 1}, SMALL.tensors).write(tmp_path / "x-00002-of-00002.gguf")
    assert open_gguf(first).tensors.keys() == SMALL.tensors.keys()
