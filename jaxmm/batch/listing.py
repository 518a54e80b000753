"""Finds the files under a folder, and tells what each holds."""

import stat
from collections.abc import Iterator
from pathlib import Path

from jaxmm.batch.inputs import Skipped

_SUFFIXES = {
    "image": ".png .jpg .jpeg .jfif .webp .gif .bmp .tif .tiff .avif .heic .heif .mpo .jp2 .j2k",
    "video": ".mp4 .m4v .mov .webm .mkv .avi .mpg .mpeg .mts .m2ts .flv .wmv .3gp .ogv",
    "audio": ".wav .mp3 .m4a .aac .flac .ogg .oga .opus .aif .aiff .wma",
    "pdf": ".pdf",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# A library such as filetype knows other formats with each release, and a resumed batch must find
# the same files. Each entry is an offset, the bytes there, and the kind. They precede the suffix.
_SURE_MARKS = (
    (0, (b"%PDF-",), "pdf"),
    (0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "tiff"),
    (0, (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"\0\0\0\x0cjP  "), "image"),
    (8, (b"WEBP", b"avif", b"heic", b"heix", b"mif1"), "image"),
)
# These tell only where the suffix does not, as such a file may hold a video or only sound.
_OTHER_MARKS = (
    (8, (b"WAVE", b"M4A "), "audio"),
    (0, (b"ID3\2", b"ID3\3", b"ID3\4", b"fLaC", b"OggS"), "audio"),
    (4, (b"ftyp",), "video"),
    (8, (b"AVI ",), "video"),
    (0, (b"\x1a\x45\xdf\xa3",), "video"),
)
# An MPEG transport stream is told only by its packets' marks, as `.ts` is TypeScript too.
_PACKET_BYTES = 188
_HEAD_BYTES = 4 * _PACKET_BYTES


def kind_of(path: Path) -> str | None:
    """image, tiff, pdf, video or audio. None for anything else."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:  # its result will name the cause
        head = b""
    sure, other = (
        next((kind for at, starts, kind in marks if head.startswith(starts, at)), None)
        for marks in (_SURE_MARKS, _OTHER_MARKS)
    )
    if sure == "tiff" and path.suffix.lower() in (".cr2", ".nef", ".arw", ".dng"):
        return None  # a camera's raw file is a TIFF whose first page is only a preview
    if head[::_PACKET_BYTES] == b"GGGG" and not head.isascii():
        other = "video"
    return sure or _KINDS.get(path.suffix.lower()) or other


def without_suffix(name: str) -> str:
    """Only a suffix of media is taken off. In `2301.12345`, the dot is part of the name."""
    suffix = Path(name).suffix
    return name.removesuffix(suffix) if suffix.lower() in _KINDS else name


def files_under(root: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path | Skipped]:
    """In order of name, with a folder's own files before its subfolders. Links are followed."""
    if root.resolve() in ancestors:
        yield Skipped(str(root), "it links to a folder that holds it")
        return
    try:
        entries = sorted(root.iterdir())
    except OSError as error:
        yield Skipped(str(root), error.strerror or "it cannot be read")
        return
    subfolders = []
    for path in entries:
        if path.name.startswith("."):
            yield Skipped(str(path), "it is hidden")
            continue
        try:
            mode = path.stat().st_mode
        except FileNotFoundError:
            yield Skipped(str(path), "it is a broken link")
        except OSError as error:
            yield Skipped(str(path), error.strerror or "it cannot be read")
        else:
            if stat.S_ISDIR(mode):
                subfolders.append(path)
            else:
                yield path if stat.S_ISREG(mode) else Skipped(str(path), "it is no ordinary file")
    for path in subfolders:
        yield from files_under(path, (*ancestors, root.resolve()))
