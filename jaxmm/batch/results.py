"""The results file: OpenAI's batch output, a line for each request, in the order that they end.

It is also the record of what is done, so a run that was killed carries on from it. Each line has a
`format_version` and the `source` that it answers. A line that lacks `engine`, `file` or `weights`
is trusted.
"""

import fcntl
import json
import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from jaxmm.batch.inputs import Item, Question
from jaxmm.batch.replacing import replacing
from jaxmm.errors import SettingsError

FORMAT_VERSION = 1
_OPENING = b'{"id": "batch_req_'  # of every line
_SYNC_SECONDS = 5
_NAMED_AT_MOST = 5
_CHANGED_FILE = "The file has changed since then."
_CHANGED_REQUEST = (
    "The request has changed since then. Check its line in IN, if it has one, and --prompt, "
    "--system, --schema, --dpi, --temperature, --extra-body, --markdown and (without --markdown) "
    "--max-tokens."
)

# What can be wrong with a result.
FAILED = "failed"
CUT_OFF = "cut off"
LOOPED = "looped"

type Record = dict[str, Any]  # one line of the file
type OnResult = Callable[[Record], None]


def result(item: Item, question: Question, status: int = 400, body: Any = None) -> Record:
    """The record of a question's response, or of the problem that kept it from being sent."""
    error = None
    if question.problem:
        error = {"code": "invalid_request", "message": f"{item.source}: {question.problem}."}
    elif status != 200:
        cause = body["error"]["message"].removeprefix(f"{item.source}: ")
        error = {"code": body["error"]["type"], "message": f"{item.source}: {cause}"}
    response = {"status_code": status, "request_id": item.id, "body": body}
    record = {
        "id": item.id,
        "custom_id": question.custom_id,
        "response": None if question.problem else response,
        "error": error,
        "source": item.source,
        "format_version": FORMAT_VERSION,
    }
    if item.file:
        record["file"] = {"name": item.file.name, "digest": item.file.digest}
    return record


def fault_of(record: Record) -> str | None:
    if record["error"] is not None:
        return FAILED
    body = (record.get("response") or {}).get("body") or {}
    reasons = {choice.get("finish_reason") for choice in body.get("choices", ())}
    if "repetition" in reasons:
        return LOOPED
    return CUT_OFF if "length" in reasons else None


def text_of(record: Record) -> str:
    """Of a result that has no error."""
    body = record["response"]["body"]
    if "data" in body:
        embeddings = [each["embedding"] for each in body["data"]]
        return json.dumps(embeddings[0] if len(embeddings) == 1 else embeddings)
    choice = body["choices"][0]
    return (choice["message"]["content"] if "message" in choice else choice["text"]) or ""


class _Done(NamedTuple):
    """What is kept of a line."""

    id: str
    offset: int
    fault: str | None
    file: tuple[str, str] | None  # its name and its digest
    is_of_this_engine: bool


class Counts(NamedTuple):
    answered: int
    failed: int
    cut_off: int  # among those answered
    looped: int  # also among them


class Results:
    def __init__(self, path: Path, engine: Mapping[str, Any] | None = None) -> None:
        """`engine` has the model and the settings that shape its answers."""
        self._path = path
        self._engine = json.loads(json.dumps(engine or {}))
        self._image_cap: int | None = None  # of the plan that gave the answers so far
        self.weights: str | None = None  # the fingerprint of those that gave them
        self._done: dict[str, _Done] = {}  # by source
        self._sources: dict[str, set[str]] = defaultdict(set)  # that have had results, by file
        self._synced = time.monotonic()
        self._open_files = ExitStack()  # a replaced file stays locked, as others may have it open
        try:
            with self._writing():
                path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._locked(path)
                self._read_back()
        except BaseException:
            self._open_files.close()
            raise

    def __len__(self) -> int:
        return len(self._done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._open_files:
            os.fsync(self._file.fileno())

    @property
    def counts(self) -> Counts:
        faults = Counter(done.fault for done in self._done.values())
        return Counts(len(self) - faults[FAILED], faults[FAILED], faults[CUT_OFF], faults[LOOPED])

    def pending(self, items: Iterable[Item], *, retry_failed: bool = False) -> list[Item]:
        """The items that need a result. It refuses to go on beside an answer that is stale.

        A failure is removed, and so tried again, if its request or its file has changed. For an
        item with retries, an answer that was cut off or looped is a failure too.
        """
        items = list(items)
        for source, count in Counter(item.source for item in items).items():
            if count > 1:
                raise SettingsError(f"{source} names both a file and a page. Rename that file.")
        digests = {item.file.name: item.file.digest for item in items if item.file}
        ids = {item.file.name: item.file.id for item in items if item.file}
        ids |= {item.source: item.id for item in items}
        must_end = {item.source for item in items if item.retries}
        stale = {}
        again = set()
        for source, done in self._done.items():
            failed = done.fault == FAILED or (done.fault and source in must_end)
            mismatch = None
            if done.file and digests.get(done.file[0], done.file[1]) != done.file[1]:
                mismatch = _CHANGED_FILE
            elif ids.get(source, done.id) != done.id:
                mismatch = _CHANGED_REQUEST
            if mismatch and not failed:
                stale[source] = mismatch
            is_due = mismatch or (source in ids and (retry_failed or not done.is_of_this_engine))
            if failed and is_due:
                again.add(source)
        self._refuse(stale)
        if again:
            self._keep_only(self._done.keys() - again)
        return [item for item in items if not self._has_result(item)]

    def add(self, record: Record) -> bool:
        """Returns False if its source has a result, as when a lost worker's share is redone."""
        if record["source"] in self._done:
            return False
        record = {**record, "engine": self._engine}
        self._check_engine(record)
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        with self._writing():
            offset = os.fstat(self._file.fileno()).st_size
            while line:
                written = os.write(self._file.fileno(), line)
                line = line[written:]
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        self._note(record, offset)
        return True

    def check_weights(self, weights: str | None) -> None:
        if weights and self.weights not in (None, weights):
            raise SettingsError(
                f"{self._path} holds answers from other weights than MODEL or its adapter has now. "
                "Name a new file, or bring the old weights back."
            )
        self.weights = weights or self.weights

    def records(self, key: Callable[[str], Any]) -> Iterator[Record]:
        """One at a time, in the order that `key` gives their sources."""
        return self._read(sorted(self._done, key=key))

    def records_of(self, file_name: str) -> Iterator[Record]:
        return self._read(source for source in self._sources[file_name] if source in self._done)

    def _read(self, sources: Iterable[str]) -> Iterator[Record]:
        with self._path.open("rb") as file:
            for source in sources:
                file.seek(self._done[source].offset)
                yield json.loads(file.readline())

    def _has_result(self, item: Item) -> bool:
        """A result for a whole TIFF, from before pages had their own, is about its first."""
        whole = self._done.get(item.file.name) if item.file and item.page == 1 else None
        return item.source in self._done or (whole is not None and whole.file is None)

    def _refuse(self, stale: Mapping[str, str]) -> None:
        if not stale:
            return
        found = []
        for cause in dict.fromkeys(stale.values()):
            sources = [source for source in stale if stale[source] == cause]
            named = ", ".join(sources[:_NAMED_AT_MOST])
            if len(sources) > _NAMED_AT_MOST:
                named += f" and {len(sources) - _NAMED_AT_MOST:,} more"
            found.append(f"{self._path} holds a result for {named}. {cause}")
        raise SettingsError(f"{' '.join(found)} Name a new file, or delete those results.")

    def _check_engine(self, record: Record) -> None:
        """The same command can find other weights, and its planner can lower an unset cap."""
        if record["error"]:
            return
        self.check_weights(record.get("weights"))
        cap = record.get("max_image_tokens")
        if cap is None:
            return
        if self._image_cap not in (None, cap):
            raise SettingsError(
                f"{self._path} holds answers to images of up to {self._image_cap} tokens, and this "
                f"plan has {cap}. Give it the same memory as before, or name a new file."
            )
        self._image_cap = cap

    def _note(self, record: Record, offset: int) -> None:
        failed = record["error"] is not None
        engine = record.get("engine", self._engine)
        if engine != self._engine and not failed:
            key = next(k for k in engine | self._engine if engine.get(k) != self._engine.get(k))
            raise SettingsError(
                f"{self._path} holds answers whose {key} was {engine.get(key, 'unset')}, and now "
                f"it is {self._engine.get(key, 'unset')}. Name a new file."
            )
        self._check_engine(record)
        file = (record["file"]["name"], record["file"]["digest"]) if "file" in record else None
        self._done[record["source"]] = _Done(
            record["id"], offset, fault_of(record), file, engine == self._engine
        )
        if file:
            self._sources[file[0]].add(record["source"])

    def _read_back(self) -> None:
        """Notes the results of earlier runs, and mends what a kill or a power cut has left."""
        self._file.seek(0)
        offset = 0
        has_holes = False
        for number, line in enumerate(self._file, 1):
            try:
                if line.strip():
                    record = json.loads(line.decode("utf-8-sig"))
                    if record["format_version"] != FORMAT_VERSION:
                        raise SettingsError(f"{self._path} was written by a newer jaxmm.")
                    self._note(record, offset)
                if not line.endswith(b"\n"):
                    os.write(self._file.fileno(), b"\n")
                    break
            except SettingsError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                written = line.partition(b"\0")[0]  # blocks that never reached the disk are zeros
                is_ours = written.startswith(_OPENING) or _OPENING.startswith(written)
                is_after_ours = (
                    bool(self._done) or line.startswith(_OPENING) or not line.strip(b"\0")
                )
                if not is_ours or written.endswith(b"\n") or (b"\0" in line and not is_after_ours):
                    raise SettingsError(
                        f"Line {number} of {self._path} is not a batch result. Name a new file."
                    ) from error
                if line.endswith(b"\n"):
                    has_holes = True
                else:
                    self._file.truncate(offset)
                    break
            offset += len(line)
        if has_holes:
            self._keep_only(set(self._done))

    def _keep_only(self, sources: set[str]) -> None:
        kept = {}
        with replacing(self._path) as new_path, self._path.open("rb") as old:
            new = self._locked(new_path)
            new.truncate(0)
            for source, done in self._done.items():
                if source in sources:
                    old.seek(done.offset)
                    kept[source] = done._replace(offset=new.seek(0, os.SEEK_END))
                    new.write(old.readline())
            new.flush()
            os.fsync(new.fileno())
            shutil.copymode(self._path, new_path)
        self._file = new
        self._done = kept

    def _locked(self, path: Path) -> IO[bytes]:
        file = self._open_files.enter_context(path.open("a+b"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise SettingsError(f"Another run is writing {self._path}.") from None
        except OSError as error:
            raise SettingsError(f"Cannot write {self._path}: {error.strerror}.") from None
