"""Moves a closed model's tensors to a file and back, and leaves every object that refers to them in place."""

import contextlib
import ctypes
import mmap
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from busload.workers.engines.hardware.cores import torch_threads
from busload.workers.engines.hardware.holdings import blocks_of, held_tensors, is_borrowed

_PIECE_BYTES = 2**21


class HeldTensors:
    """All that `root` holds. Nothing may compute with them between `release` and `restore`."""

    def __init__(self, root: object) -> None:
        self.tensors = held_tensors(root)
        self.blocks = blocks_of(self.tensors)
        self.nbytes = sum(map(len, self.blocks))

    def release(self) -> None:
        for block in self.blocks:
            if is_borrowed(block):
                _drop_pages(block.data_ptr(), len(block))
            else:
                block.untyped_storage().resize_(0)

    def restore(self, file: "TensorFile") -> None:
        for block in self.blocks:
            if not is_borrowed(block):
                block.untyped_storage().resize_(len(block))
        file.read_into(self)


class TensorFile:
    """It has no name, so nothing else reads it, and it goes with the process however that ends."""

    def __init__(self, held: HeldTensors, folder: Path) -> None:
        if 2 * held.nbytes > shutil.disk_usage(folder).free:  # Redis may be writing to the same one
            raise OSError(f"it would take over half of the free space in {folder}")
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._tensors = list(map(weakref.ref, held.tensors))
        self._sums = []
        with _beside_other_models(held):
            for piece, buffer, checksum in _pieces(held):
                torch.from_numpy(buffer).copy_(piece)
                if self._file.write(buffer.data) != len(buffer):
                    raise OSError("the disk is full")
                self._sums.append(checksum())

    def has(self, held: HeldTensors) -> bool:
        """Weights never change, so a model is written only once."""
        return [id(tensor()) for tensor in self._tensors] == list(map(id, held.tensors))

    def read_into(self, held: HeldTensors) -> None:
        self._file.seek(0)
        with _beside_other_models(held):
            for (piece, buffer, checksum), expected in zip(_pieces(held), self._sums, strict=True):
                if self._file.readinto(buffer.data) != len(buffer) or checksum() != expected:
                    raise OSError("the file of its weights is damaged")
                piece.copy_(torch.from_numpy(buffer))


@contextlib.contextmanager
def _beside_other_models(held: HeldTensors) -> Iterator[None]:
    """On one core, and on a GPU in a stream of its own, or each copy would wait for another model's step."""
    with torch_threads(1), contextlib.ExitStack() as stack:
        if any(block.is_cuda for block in held.blocks):
            stream = torch.cuda.Stream(priority=-1)  # from another pool than those that capture graphs
            stream.wait_stream(torch.cuda.current_stream())
            stack.enter_context(torch.cuda.stream(stream))
        yield


def _pieces(held: HeldTensors) -> Iterator[tuple[Tensor, NDArray[np.uint8], Callable[[], int]]]:
    """Each with a buffer on the host for it to pass through, and a way to sum what is in that."""
    for block in held.blocks:
        for piece in block.split(_PIECE_BYTES):
            words = np.zeros(len(piece) // 8 + 1, np.uint64)
            yield piece, words.view(np.uint8)[: len(piece)], words.sum


def _drop_pages(address: int, size: int) -> None:
    """The whole pages in it go back to the system. Their addresses stay ours."""
    skipped = -address % mmap.PAGESIZE
    length = max(size - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
