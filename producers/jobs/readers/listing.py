"""The files that an input names, in a fixed order, and whether they are documents or shards."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from busload.errors import JobError
from busload.producers.jobs.formats import FORMAT_BY_SUFFIX, META, PARTIAL, SIDE_FILES, suffix_of

_DOCUMENT_SUFFIXES = (".txt", ".md", ".markdown")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
# What jobs leave beside their outputs, which may well be the shards of a later job.
_SIDE_FILE = re.compile(rf"(.+)\.(?:{'|'.join(map(re.escape, SIDE_FILES))})")
_UNFINISHED = re.compile(rf"\.\w+\.{PARTIAL}/[^/]+$")


class Listing(NamedTuple):
    root: Path | None  # the folder, or a glob's part before its first wildcard; None for a lone file
    names: list[str]  # paths from there, sorted
    input_format: str | None  # of them all; None if each is of its own format
    notes: list[str]

    @property
    def digest(self) -> str | None:
        return hashlib.sha256(json.dumps(self.names).encode()).hexdigest() if self.root else None

    def path_of(self, name: str) -> str:
        return str(self.root / name) if self.root else name


def list_files(path: str, input_format: str | None, is_own: Callable[[Path], bool]) -> Listing:
    """`is_own` tells the files that the job itself makes or reuses, which are never its input."""
    is_folder = path not in ("", "-") and Path(path).is_dir()
    if not is_folder and (os.path.lexists(path) or not _WILDCARD.search(path)):
        return Listing(None, [path], input_format, [])
    root = next(folder for folder in (Path(path), *Path(path).parents) if folder.is_dir())
    pattern = "/".join(Path(path).relative_to(root).parts)
    found = {name for name in _matches(root, pattern) if not is_own(root / name)}
    names = sorted(name for name in found if not (_is_side_file(name, found) or _UNFINISHED.search(name)))
    if not names:
        raise JobError(f"{path}: {'no file matches it' if pattern else 'the folder has no files'}")
    chosen, input_format = _choose(names, input_format, by_pattern=bool(pattern))
    notes = []
    if left_out := sorted(set(names).difference(chosen)):
        notes.append(f"leaving out {len(left_out):,} of its {len(names):,} files, such as {left_out[0]!r}")
    if input_format == "document":
        notes.append("reading each file as one document; with --input-format text, each line is a row")
    return Listing(root, chosen, input_format, notes)


def _matches(root: Path, pattern: str) -> Iterator[str]:
    """The files that match, and those in the folders that do. Hidden ones need a pattern with their dot."""
    for name in glob.iglob(pattern, root_dir=root, recursive=True) if pattern else [""]:  # noqa: PTH207
        for path in _files_in(root / name) if (root / name).is_dir() else [root / name]:
            if path.is_file() or not path.exists():  # no pipe or device; but a broken link is reported
                yield path.relative_to(root).as_posix()


def _files_in(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise JobError(f"{error.filename} cannot be read: {error.strerror}")

    for folder, subfolders, files in os.walk(top, onerror=refuse):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from (Path(folder, name) for name in files if not name.startswith("."))


def _is_side_file(name: str, names: set[str]) -> bool:
    match = _SIDE_FILE.fullmatch(name)
    return match is not None and match[1] in names and f"{match[1]}.{META}" in names


def _choose(names: list[str], input_format: str | None, *, by_pattern: bool) -> tuple[list[str], str | None]:
    """The files to read, and the format of them all."""
    if input_format and by_pattern:
        return names, input_format
    documents = [name for name in names if suffix_of(name) in _DOCUMENT_SUFFIXES]
    # Spark and its kin keep their own records beside the shards, as _SUCCESS and _delta_log/.
    data = [name for name in names if "/_" not in f"/{name}"]
    shards = [name for name in data if suffix_of(name) in FORMAT_BY_SUFFIX]
    if input_format in ("document", "text"):
        return documents or data, input_format
    if input_format:
        of_format = [name for name in shards if FORMAT_BY_SUFFIX[suffix_of(name)] == input_format]
        return of_format or data, input_format
    if documents and shards:
        raise JobError(
            f"the input has both documents ({documents[0]!r}) and shards ({shards[0]!r}); "
            "pick some with a glob in quotes, or with --input-format"
        )
    if documents:
        return documents, "document"
    if shards or by_pattern:
        return shards or names, None
    raise JobError(f"no file's name tells its format (it has {names[0]!r}); pass --input-format")
