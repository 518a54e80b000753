"""Writes a Markdown file for each document, from its pages' results.

A file's last line is a comment with three digests. That of its document's bytes shows whose file it
is, that of the answers shows whether it is up to date, and that of the text above shows whether
anyone has edited it. Only an unedited file of the same document is replaced, and no page is lost.
"""

import hashlib
import html
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from markdown_it import MarkdownIt

from jaxmm.batch.inputs import Item
from jaxmm.batch.listing import without_suffix
from jaxmm.batch.replacing import replacing
from jaxmm.batch.results import CUT_OFF, FAILED, LOOPED, Record, Results, fault_of, text_of
from jaxmm.common.progress import warn
from jaxmm.errors import SettingsError

_SEAL = re.compile(
    rb"(?P<above>.*)<!-- jaxmm (?P<origin>\w{12}) (?P<answers>\w{12}) (?P<text>\w{12}) -->\s*",
    re.DOTALL,
)
_UNREAD = "0" * 12  # the origin of a file whose pages all failed, which any document may replace
_PAGE_MARK = re.compile(rb"^<!-- page \d+ -->$", re.MULTILINE)
_WHAT_HAPPENED = {CUT_OFF: "was cut off", LOOPED: "looped"}
_PARSER = MarkdownIt()
BLANK_MARK = "<!-- blank -->"


class _Page(NamedTuple):
    number: int  # 0 for a result about a whole file
    fault: str | None
    is_blank: bool
    said: str  # its answer, or its error


class MarkdownFolder:
    def __init__(self, root: Path, results: Results, to_markdown: Callable[[str], str]) -> None:
        self.root = root
        self._results = results
        self._to_markdown = to_markdown
        self._paths: dict[str, PurePosixPath] = {}  # within the root, by document
        self._origins: dict[str, str] = {}  # a digest of each document
        self._unanswered: Counter[str] = Counter()  # pages, by document
        self._asked: set[str] = set()  # the sources of this run. OUT may hold other pages too.
        self.unwritten: set[str] = set()
        self.bad_pages: Counter[str] = Counter()  # by document
        self.blank_pages: Counter[str] = Counter()

    @property
    def written(self) -> int:
        return len(self._paths) - len(self.unwritten)

    def expect(self, items: list[Item], pending: list[Item]) -> None:
        """Writes the documents that have all their results."""
        files = [item.file for item in items if item.file]
        self._origins = {file.name: _digest(file.digest.encode()) for file in files}
        self._paths = _paths(self._origins)
        self._unanswered = Counter(item.file.name for item in pending if item.file)
        self._asked = {item.source for item in items}
        self.unwritten = set(self._paths)
        for document in self._paths:
            if not self._unanswered[document]:
                self._write(document)

    def on_stored(self, item: Item, record: Record) -> None:
        assert item.file
        if (fault := fault_of(record)) in (CUT_OFF, LOOPED):
            warn(f"{item.source}: its answer {_WHAT_HAPPENED[fault]}.")
        self._unanswered[item.file.name] -= 1
        if not self._unanswered[item.file.name]:
            self._write(item.file.name)

    def _write(self, document: str) -> None:
        path = self.root / self._paths[document]
        pages = {
            record["source"]: _page_of(record, document)
            for record in self._results.records_of(document)
        }
        asked = [page for source, page in pages.items() if source in self._asked]
        self.bad_pages[document] = sum(page.fault is not None for page in asked)
        self.blank_pages[document] = sum(page.is_blank for page in asked)
        try:
            self._replace(path, self._origins[document], sorted(pages.values()))
        except OSError as error:
            warn(f"Cannot write {path}: {error.strerror}.")
        except SettingsError as error:
            warn(str(error))
        else:
            self.unwritten.discard(document)

    def _replace(self, path: Path, origin: str, pages: list[_Page]) -> None:
        if not path.resolve().is_relative_to(self.root):
            raise SettingsError(f"Cannot write {path}: a link leads out of {self.root}.")
        answers = _digest(json.dumps(pages).encode())
        old_pages = set()
        if old := path.exists() and path.read_bytes().replace(b"\r\n", b"\n"):
            seal = _SEAL.match(old)
            if seal and seal["answers"].decode() == answers:
                return
            if not seal or seal["text"].decode() != _digest(seal["above"]) or seal.end() < len(old):
                raise _in_the_way(path, "it is not as jaxmm wrote it")
            if seal["origin"].decode() == origin:
                old_pages = set(_PAGE_MARK.findall(old))
            elif seal["origin"].decode() != _UNREAD:
                raise _in_the_way(path, "it was made from another document, or another version")
        text = "".join(self._shown(*page) for page in pages).encode(errors="backslashreplace")
        text = text.replace(b"\r\n", b"\n")
        if old_pages.difference(_PAGE_MARK.findall(text)):
            raise _in_the_way(path, "it has pages that OUT lacks")
        if all(page.fault == FAILED for page in pages):
            origin = _UNREAD
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as new:
            new.write_bytes(text + f"<!-- jaxmm {origin} {answers} {_digest(text)} -->\n".encode())

    def _shown(self, number: int, fault: str | None, is_blank: bool, said: str) -> str:
        blocks = [f"<!-- page {number} -->"] if number else []
        page = f"page {number}" if number else "this file"
        if is_blank:
            blocks.append(BLANK_MARK)
        elif fault == FAILED:
            cause = html.escape(re.sub(r"([\\`*_\[\]])", r"\\\1", " ".join(said.split())), False)
            blocks.append(f"> **jaxmm: {page} failed.** {cause}")
        else:
            if fault:
                what = _WHAT_HAPPENED[fault]
                blocks.append(f"> **jaxmm: {page} {what}, so its text is incomplete.**")
            blocks.append(_contained(self._to_markdown(said)))
        return "".join(f"{block}\n\n" for block in blocks if block)


def _in_the_way(path: Path, reason: str) -> SettingsError:
    return SettingsError(
        f"{path} is left as it is, because {reason}. Move or delete it, or name another folder, "
        "and run the command again. No page will be read twice."
    )


def _paths(documents: Iterable[str]) -> dict[str, PurePosixPath]:
    """`a.pdf` becomes `a.md`. If that would be another's name too, it becomes `a.pdf.md`."""
    paths = {name: PurePosixPath(f"{without_suffix(name)}.md") for name in documents}
    folders = {_folded(folder) for path in paths.values() for folder in path.parents}
    while True:
        by_name = defaultdict(list)
        for name, path in paths.items():
            by_name[_folded(path)].append(name)
        clashes = [names for key, names in by_name.items() if len(names) > 1 or key in folders]
        if not clashes:
            return paths
        for names in clashes:
            for number, name in enumerate(names, 1):
                longer = PurePosixPath(f"{name}.md")
                # Names that differ only in case still clash, and are numbered.
                is_short = len(str(paths[name])) < len(str(longer))
                paths[name] = longer if is_short else paths[name].with_suffix(f".{number}.md")


def _folded(path: PurePosixPath) -> str:
    """As the file systems of macOS and Windows compare names."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _page_of(record: Record, document: str) -> _Page:
    number = int(record["source"].removeprefix(document).removeprefix("#page=") or 0)
    said = record["error"]["message"] if record["error"] else text_of(record)
    return _Page(number, fault_of(record), record.get("blank", False), said)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _contained(markdown: str) -> str:
    """A code block or a comment that a page leaves open would swallow the pages after it."""
    while (last := _PARSER.parse(f"{markdown}\n\nThe next page")[-1]).type == "html_block":
        assert last.map
        lines = re.split(r"\r\n?|\n", markdown)
        # A loop opens the same block on every line, so all those lines are escaped at once.
        opening = lines[last.map[0]].lstrip()[:4]
        for number in range(last.map[0], len(lines)):
            if lines[number].lstrip().startswith(opening):
                lines[number] = lines[number].replace("<", "&lt;")
        markdown = "\n".join(lines)
    return f"{markdown}\n{last.markup}" if last.type == "fence" else markdown
