"""The disk tier's files, and what can happen to them."""

import errno
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep.protocol.errors import SettingsError
from lockstep.tiers import files as module
from lockstep.tiers.files import PageFiles

PAGE_BYTES = 1000
FILE_BYTES = PAGE_BYTES + 50


def content(key):
    return key.ljust(PAGE_BYTES, b".")


def write(files, *keys):
    files.write([(key, [memoryview(content(key))]) for key in keys])


def read(files, key):
    page = bytearray(PAGE_BYTES)
    found = files.read(key, [memoryview(page)])
    assert not found or page == content(key)
    return found


def pages_in(folder):
    return sorted(folder.rglob("*.page"))


def keys(count, prefix=b""):
    return [b"%b%d" % (prefix, number) for number in range(count)]


def test_pages_outlast_the_process_and_are_private(tmp_path):
    previous_mask = os.umask(0)
    try:
        write(PageFiles(tmp_path / "new", None, "rank 0"), b"a")
    finally:
        os.umask(previous_mask)
    assert read(PageFiles(tmp_path / "new", None, "rank 0"), b"a")
    assert not PageFiles(tmp_path / "new", None, "rank 1").has(b"a")
    assert all(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*"))


DAMAGE = {
    "empty": lambda data, other: b"",
    "torn": lambda data, other: data[:500],
    "longer": lambda data, other: data + b"0",
    "one bit": lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
    "zeros": lambda data, other: bytes(len(data)),
    "another version": lambda data, other: data.replace(b" v1\n", b" v2\n"),
    "another page": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_a_log_line_and_is_written_again(tmp_path, caplog, damage):
    files = PageFiles(tmp_path, None, "")
    write(files, b"a")
    (path,) = pages_in(tmp_path)
    write(files, b"b")
    (other,) = set(pages_in(tmp_path)) - {path}
    path.write_bytes(DAMAGE[damage](path.read_bytes(), other.read_bytes()))
    assert not read(files, b"a")
    assert f"{path} is damaged" in caplog.text
    write(files, b"a")
    assert read(files, b"a")


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("../../notes")])
def test_what_is_not_a_file_is_a_miss_and_is_left_alone(tmp_path, caplog, make):
    (tmp_path / "notes").write_text("mine")
    files = PageFiles(tmp_path, None, "")
    write(files, b"a")
    (path,) = pages_in(tmp_path)
    path.unlink()
    make(path)
    assert not read(files, b"a")
    assert str(path) in caplog.text
    write(files, b"a")
    files.erase()
    assert os.path.lexists(path)
    assert (tmp_path / "notes").read_text() == "mine"


def test_the_least_recently_used_pages_go_and_nothing_else_does(tmp_path):
    files = PageFiles(tmp_path, 20 * FILE_BYTES, "")
    write(files, *keys(20))
    paths = pages_in(tmp_path)
    for path in paths:
        os.utime(path, (1, 1))
    foreign = [tmp_path / paths[0].name, files.folder / "notes", paths[0].with_name("notes.page")]
    orphan = paths[0].with_suffix(".part")
    for path in (*foreign, orphan):
        path.write_text("something")
    assert read(files, b"0")
    write(files, b"1", *keys(15, b"new"))
    assert all(files.has(key) for key in [b"0", b"1", *keys(15, b"new")])
    assert sum(files.has(key) for key in keys(20)) <= 5
    assert not orphan.exists()
    files.erase()
    assert not files.has(b"0")
    assert all(path.exists() for path in foreign)


def test_servers_that_share_a_folder_share_its_pages_and_its_limit(tmp_path):
    servers = [PageFiles(tmp_path, 30 * FILE_BYTES, "") for _ in range(3)]

    def serve(files):
        for key in keys(100):
            write(files, key, key + b" of %d" % id(files))
            read(files, key)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(serve, servers))
    assert 20 < len(pages_in(tmp_path)) <= 30
    write(servers[0], b"last")
    assert read(servers[1], b"last")
    write(PageFiles(tmp_path, 5 * FILE_BYTES, ""))
    assert len(pages_in(tmp_path)) == 5


def test_a_full_disk_is_one_log_line_and_leaves_nothing_behind(tmp_path, caplog, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    files = PageFiles(tmp_path, None, "")
    with monkeypatch.context() as patch:
        patch.setattr(module.Path, "rename", refuse)
        for key in keys(5):
            write(files, key)
    assert caplog.text.count("No space left") == 1
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["usage"]
    write(files, b"0")
    assert read(files, b"0")


def test_the_folder_may_be_removed_while_it_is_in_use(tmp_path):
    files = PageFiles(tmp_path / "cache", None, "")
    write(files, b"a")
    shutil.rmtree(tmp_path / "cache")
    assert not read(files, b"a")
    write(files, b"a")
    assert read(files, b"a")


def test_a_folder_that_cannot_be_used_is_refused_by_its_flag(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / f"lockstep-pages-{os.getuid()}").symlink_to(".")
    for parent in (tmp_path / "file", tmp_path):
        with pytest.raises(SettingsError, match="--hicache-storage-path"):
            PageFiles(parent, None, "")
