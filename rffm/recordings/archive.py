"""The files in a tar or a zip. Plain ones are read in place; compressed ones are expanded first."""

import functools
import io
import struct
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO

from rffm.errors import RecordingError
from rffm.recordings import limits
from rffm.recordings.storage import Extent, Scratch

BLOCK_BYTES = 1 << 20
_FIX = "Unpack it, and give the folder"


def members_of(path: Path, zipped: bool = False) -> dict[str, Extent]:
    """Return the members by name. Names serve only as keys, so no member chooses where it is written."""
    with limits.parsing("a zip archive" if zipped else "a tar archive"):
        return _zip_members(path) if zipped else _tar_members(path)


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:  # tarfile's hook for subclasses
        if not self.isreg():
            limits.check_metadata(self.size)  # long names and pax records are read into memory
        return super()._proc_member(archive)  # type: ignore[misc]


def _tar_members(path: Path) -> dict[str, Extent]:
    members: dict[str, Extent] = {}
    with tarfile.open(path, tarinfo=_Header) as archive:
        plain, expanded = isinstance(archive.fileobj, io.BufferedReader), 0
        for number, member in enumerate(archive, 1):
            _check_count(number)
            in_place = plain and not member.issparse()
            expanded += 0 if in_place else member.size
            limits.check_expansion(expanded, _FIX)  # by the header's word, before any of it is expanded
            if not member.isreg() or not (name := _name(member.name, members)):
                continue
            if not in_place:
                members[name] = _expand(functools.partial(archive.extractfile, member), member.size)
            elif member.offset_data + member.size > path.stat().st_size:
                raise RecordingError(f"it is cut short, within {name}. Copy it again")
            else:
                members[name] = Extent(path, member.offset_data, member.size)
        # tarfile takes a cut between members for the end, and stops short of a compressed stream's checksum.
        if not archive.fileobj.read(BLOCK_BYTES):
            raise RecordingError("it is cut short: the mark that ends a tar archive is missing. Copy it again")
    return members


def _zip_members(path: Path) -> dict[str, Extent]:
    members: dict[str, Extent] = {}
    with zipfile.ZipFile(path) as archive:
        _check_count(len(archive.infolist()))
        packed = [x for x in archive.infolist() if x.compress_type != zipfile.ZIP_STORED]
        limits.check_expansion(sum(member.file_size for member in packed), _FIX)
        for member in archive.infolist():
            if member.is_dir() or not (name := _name(member.filename, members)):
                continue
            if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:  # the flag is for encryption
                members[name] = _expand(functools.partial(archive.open, member), member.file_size)
            else:  # its bytes follow a header of 30 bytes, a name and extra fields
                sizes = struct.unpack("<26xHH", Extent(path, member.header_offset, 30).head(30))
                members[name] = Extent(path, member.header_offset + 30 + sum(sizes), member.file_size)
    return members


def _check_count(count: int) -> None:
    if count > limits.ARCHIVE_MEMBERS:
        raise RecordingError(f"it has more than the limit of {limits.ARCHIVE_MEMBERS:,} members. {_FIX}")


def _name(stored: str, members: dict[str, Extent]) -> str | None:
    """Return the member's name, or None for a hidden file, such as the `._x` that macOS packs beside each `x`."""
    name = PurePosixPath(stored)
    if str(name) in members:
        raise RecordingError(f"it holds {name} twice. {_FIX}")
    return None if name.name.startswith(".") else str(name)


def _expand(open_member: Callable[[], IO[bytes] | None], size: int) -> Extent:
    member = open_member()
    assert member is not None  # it is a regular file
    with member:
        scratch = Scratch(iter(lambda: member.read(BLOCK_BYTES), b""))
    if Path(scratch).stat().st_size != size:
        raise RecordingError("a member is shorter than its header says. Copy the archive again")
    return Extent(scratch, 0, size)
