"""The disk tier's files: one for each entry, in a folder that is private to the user and bounded in size.

A file is `_HEADER`, a SHA-256 of its name and its pages, and then the pages. So one that is torn, or was copied from
under another name, is told apart without an `fsync`. A file's time of modification is that of its last use.

Any number of processes may share the folder. They read without a lock. They write under a lock on the file `usage`,
which holds an upper bound of the bytes in the folder.
"""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from lockstep.protocol.errors import SettingsError

FORMAT_VERSION = 1
DEFAULT_MAX_BYTES = 100 * 10**9

_HEADER = b"lockstep pages v%d\n" % FORMAT_VERSION
_DIGEST_BYTES = 32
_SUBFOLDER = re.compile(r"[0-9a-f]{2}")
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(page|part)")  # Nothing else is ever removed.
_USAGE_DIGITS = 20
_TRIMMED_SHARE = 0.9  # Of the limit. Trimming lists the whole folder, so it makes room for many writes.
_QUIET_SECONDS = 10  # Between two warnings of one kind.

logger = logging.getLogger(__name__)

Pages = Sequence[memoryview]


class _File(NamedTuple):
    used_at: int
    num_bytes: int
    path: str


class PageFiles:
    """After it has been opened, no fault of the disk raises: a page is then a miss, with a line in the log."""

    def __init__(self, parent: Path, max_bytes: int | None, owner: str) -> None:
        """Files of different `owner`s never mix. `max_bytes` of None takes the default."""
        self.folder = parent / f"lockstep-pages-{os.getuid()}"
        self._max_bytes = max_bytes
        self._owner = owner.encode()
        self._warned_at: dict[str, float] = {}
        self._limit_bytes: int | None = None  # Settled when the folder is first counted.
        try:
            self._make_folder()
        except OSError as error:
            raise SettingsError(f"--hicache-storage-path: cannot keep pages in {self.folder}: {error}") from error

    def has(self, key: bytes) -> bool:
        return os.path.exists(self._path(key))

    def read(self, key: bytes, pages: Pages) -> bool:
        """Fill `pages` from the key's file. A damaged file is removed, so that it can be written again."""
        path = self._path(key)
        try:
            if _read_file(path, pages):
                os.utime(path)
                return True
            self._warn("damaged", f"{path} is damaged, or is not the page that its name says: recomputing it")
            if _is_own_file(path.lstat()):
                path.unlink()
        except FileNotFoundError:  # It was trimmed meanwhile.
            pass
        except OSError as error:
            self._warn("reading", f"cannot read {path}, so it is recomputed: {error}")
        return False

    def write(self, entries: Sequence[tuple[bytes, Pages]]) -> None:
        """Write the entries that have no file yet, and mark the others as used."""
        try:
            new = [(self._path(key), pages) for key, pages in entries if not _touch(self._path(key))]
            if new or self._limit_bytes is None:
                self._write_new(new)
        except OSError as error:
            self._warn("writing", f"cannot write to {self.folder}, so some pages stay off the disk: {error}")

    def erase(self) -> None:
        try:
            with self._usage() as usage:
                _write_count(usage, self._trim(self._list_files(), 0))
        except OSError as error:
            self._warn("erasing", f"cannot empty {self.folder}: {error}")

    def _write_new(self, entries: list[tuple[Path, Pages]]) -> None:
        digests = [_digest(path, pages) for path, pages in entries]  # Before the lock, which others wait for.
        with self._usage() as usage:
            num_used = _read_count(usage)
            if num_used is None or self._limit_bytes is None:
                num_used = self._count()
                _write_count(usage, num_used)
            assert self._limit_bytes is not None
            for (path, pages), digest in zip(entries, digests, strict=True):
                size = _file_bytes(pages)
                if size > self._limit_bytes:
                    self._warn("size", f"an entry of {size} bytes is over the disk cache's limit, and is left out")
                    continue
                if num_used + size > self._limit_bytes:
                    target = min(int(self._limit_bytes * _TRIMMED_SHARE), self._limit_bytes - size)
                    num_used = self._trim(self._list_files(), target)
                num_used += size
                _write_count(usage, num_used)  # First, so that a crash leaves it too high rather than too low.
                _write_file(path, digest, pages)

    def _count(self) -> int:
        """Settle the limit, and bring the folder within it. Returns the bytes that are left."""
        files = self._list_files()
        free_bytes = shutil.disk_usage(self.folder).free + sum(file.num_bytes for file in files)
        self._limit_bytes = min(DEFAULT_MAX_BYTES, free_bytes // 2) if self._max_bytes is None else self._max_bytes
        return self._trim(files, self._limit_bytes)

    def _trim(self, files: list[_File], target_bytes: int) -> int:
        """Remove the least recently used of `files`. Returns the bytes of the rest."""
        num_used = sum(file.num_bytes for file in files)
        for file in sorted(files):
            if num_used <= target_bytes:
                break
            with suppress(FileNotFoundError):
                os.unlink(file.path)
            num_used -= file.num_bytes
        return num_used

    def _list_files(self) -> list[_File]:
        """Under the lock. A file that is still partial was then left by a process that died, and is removed."""
        files = []
        for subfolder in list(os.scandir(self.folder)):
            if not _SUBFOLDER.fullmatch(subfolder.name) or not subfolder.is_dir(follow_symlinks=False):
                continue
            for entry in list(os.scandir(subfolder)):
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    if not _FILE_NAME.fullmatch(entry.name) or not _is_own_file(status):
                        continue
                    if entry.name.endswith(".part"):
                        os.unlink(entry)
                    else:
                        files.append(_File(status.st_mtime_ns, status.st_size, entry.path))
        return files

    @contextmanager
    def _usage(self) -> Iterator[int]:
        """The descriptor of the locked file. The folder is made again if someone has removed it."""
        self._make_folder()
        descriptor = _open_privately(self.folder / "usage", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _make_folder(self) -> None:
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        status = self.folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise PermissionError("it is a link, or belongs to another user")
        if stat.S_IMODE(status.st_mode) & 0o077:
            self.folder.chmod(0o700)

    def _path(self, key: bytes) -> Path:
        name = hashlib.sha256(_HEADER + self._owner + b"\n" + key).hexdigest()
        return Path(self.folder, name[:2], f"{name}.page")

    def _warn(self, kind: str, message: str) -> None:
        now = time.monotonic()
        if kind not in self._warned_at or now - self._warned_at[kind] > _QUIET_SECONDS:
            self._warned_at[kind] = now
            logger.warning("disk cache: %s", message)


def _file_bytes(pages: Pages) -> int:
    return len(_HEADER) + _DIGEST_BYTES + sum(page.nbytes for page in pages)


def _digest(path: Path, pages: Pages) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    for page in pages:
        digest.update(page)
    return digest.digest()


def _open_privately(path: Path | str, flags: int) -> int:
    """It follows no link, and does not wait on a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _is_own_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid()


def _read_file(path: Path, pages: Pages) -> bool:
    with open(path, "rb", opener=_open_privately) as file:
        status = os.fstat(file.fileno())
        if not _is_own_file(status) or status.st_size != _file_bytes(pages) or file.read(len(_HEADER)) != _HEADER:
            return False
        digest = file.read(_DIGEST_BYTES)
        for page in pages:
            file.readinto(page)
    return digest == _digest(path, pages)


def _write_file(path: Path, digest: bytes, pages: Pages) -> None:
    path.parent.mkdir(0o700, exist_ok=True)
    partial = path.with_suffix(".part")
    try:
        with open(partial, "wb", opener=_open_privately) as file:
            file.writelines([_HEADER, digest, *pages])
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)


def _touch(path: Path) -> bool:
    """False if there is no such file."""
    try:
        os.utime(path, follow_symlinks=False)
    except FileNotFoundError:
        return False
    return True


def _read_count(usage: int) -> int | None:
    text = os.pread(usage, _USAGE_DIGITS, 0)
    return int(text) if len(text) == _USAGE_DIGITS and text.isdigit() else None


def _write_count(usage: int, num_bytes: int) -> None:
    os.pwrite(usage, b"%0*d" % (_USAGE_DIGITS, num_bytes), 0)
