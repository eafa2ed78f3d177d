"""Keeps closed engines, with their weights on disk, so that loading one again is little more than a read."""

import contextlib
import json
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from busload.workers.engines.failures import first_line, is_fatal
from busload.workers.engines.hardware.devices import pick_device
from busload.workers.engines.hardware.neighbours import common_folder
from busload.workers.engines.ladder import Ladder
from busload.workers.engines.loading import loading
from busload.workers.engines.memory import release_memory
from busload.workers.engines.offload import HeldTensors, TensorFile
from busload.workers.engines.protocol import EngineInfo, EngineOptions
from busload.workers.engines.snapshot import file_stamps

log = logging.getLogger(__name__)

# An estimate of what stays in memory, which is mostly tokenizers.
_BYTES_PER_WORD = 2048
_OTHER_BYTES = 2**20

Reopen = Callable[[EngineOptions], "Reloadable"]


class Reloadable(ABC):
    """A local engine, on a ladder."""

    info: EngineInfo
    _ladder: Ladder[Any]
    _words: int  # in its tokenizers
    _entry: "_Entry | None" = None

    def close(self) -> None:
        entry, self._entry = self._entry, None
        reopen = self._suspended() if entry and self._ladder.can_reopen else None
        self._close()
        if entry:
            _keep(entry, reopen, _OTHER_BYTES + self._words * _BYTES_PER_WORD)
        del reopen  # which holds the weights, if they were not kept
        # A kept model's weights are gone, whatever cycles it has.
        release_memory(collect=not (entry and entry.closed))

    @abstractmethod
    def _close(self) -> None: ...

    @abstractmethod
    def _suspended(self) -> Reopen:
        """What makes an engine like this one, out of its parts, once it has been closed."""


Local = TypeVar("Local", bound=Reloadable)


@dataclass(eq=False)
class _Entry:
    """One engine's place in the cache. While the engine is open, only its file is there."""

    load: object
    options: EngineOptions
    stamps: object
    revision: str | None  # the commit that it turned out to be
    device: str
    nbytes: int = 0
    file: TensorFile | None = None
    closed: tuple[Reopen, HeldTensors] | None = None

    def serves(self, load: object, options: EngineOptions) -> bool:
        """The memory that it is granted may differ."""
        own = self.options
        alike = replace(options, revision=own.revision, memory_bytes=own.memory_bytes)
        return (load, alike) == (self.load, own) and options.revision in (own.revision, self.revision)


_entries: list[_Entry] = []  # the least recently used first
_lock = threading.Lock()


def load_or_reopen(options: EngineOptions, load: Callable[[EngineOptions], Local]) -> Local:
    """What `load` gives. If it gave an engine for the same files and options before, that one again."""
    with loading(options):
        if not options.reload_cache_bytes:
            return load(options)
        stamps = _stamps(options)  # before any file is read
        engine: Local | None = _reopened(load, options, stamps)
        if engine is None:
            engine = load(options)
            engine._entry = _Entry(load, options, stamps, engine.info.revision, engine.info.device)
        return engine


def _reopened(load: object, options: EngineOptions, stamps: object) -> Any:
    with _lock:
        for stale in [each for each in _entries if each.serves(load, options) and each.stamps != stamps]:
            _forget(stale)
        entry = next((each for each in _entries if each.serves(load, options) and each.closed), None)
        if not (entry and entry.closed and entry.file):
            return None
        (reopen, held), file, entry.closed = entry.closed, entry.file, None
    try:
        pick_device(entry.device)  # a GPU is chosen for one thread
        held.restore(file)
        engine = reopen(options)
    except Exception as error:
        if is_fatal(error):
            raise
        log.warning("%s is loaded afresh: %s", options.model, first_line(error))
    else:
        engine._entry = entry
        return engine
    with _lock:
        _forget(entry)
    held.release()
    release_memory()  # there may be no room for two
    return None


def _keep(entry: _Entry, reopen: Reopen | None, other_bytes: int) -> None:
    with _lock:
        file = entry.file
        _forget(entry)
        if reopen is None:
            return
        try:
            held = HeldTensors(reopen)
            entry.nbytes = held.nbytes + other_bytes
            _make_room(entry.nbytes, entry.options.reload_cache_bytes)
            file = file if file and file.has(held) else TensorFile(held, common_folder())
            held.release()
        except (OSError, RuntimeError) as error:
            log.info("%s is not kept for a quick reload: %s", entry.options.model, first_line(error))
            return
        entry.file, entry.closed = file, (reopen, held)
        _entries.append(entry)


def _make_room(nbytes: int, bound: int) -> None:
    if nbytes > bound:
        raise OSError(f"it takes {nbytes:,} bytes, which is over --reload-cache-bytes")
    while nbytes + sum(each.nbytes for each in _entries) > bound:
        _forget(_entries[0])


def _forget(entry: _Entry) -> None:
    entry.file = entry.closed = None
    if entry in _entries:
        _entries.remove(entry)


def _stamps(options: EngineOptions) -> object:
    """Of the folders that it is read from. What came from the hub stays at the commit of its first load."""
    sources = list(map(Path, (options.model, *options.adapters.values())))
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # unless it is an adapter
        config = json.loads(Path(options.model, "adapter_config.json").read_bytes())
        sources.append(Path(config["base_model_name_or_path"]))
    return [file_stamps(source) for source in sources if source.is_dir()]
