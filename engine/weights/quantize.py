"""`--quantize`: converts a model's float matrices once, and keeps them in a GGUF file of their own."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import xxhash

from engine.weights import formats
from engine.weights.extents import Extent
from engine.weights.progress import LoadProgress
from engine.weights.stored import MappedFiles
from engine.weights.tensor import Tensor
from ktcore.errors import PermanentError, UserError
from ktcore.files.checkpoint import Checkpoint
from ktcore.files.conversions import ARCHITECTURE, SOURCE_KEY, conversion_lock, conversion_path
from ktcore.files.disk import explaining_full_disk, require_space
from ktcore.files.gguf_header import read_gguf_header
from ktcore.hardware import usable_cores

logger = logging.getLogger(__name__)

CACHE_VERSION = 2
_CHECKSUMS = "checksums"  # the last tensor: the 64-bit XXH3 of each matrix of the others, in order
_VERSION_KEY = "ktserve.quantize_cache.version"
_DISK_REMEDY = "give another --cache-dir"
_WEIGHTS_PER_TASK = 1 << 18  # so that numpy's temporaries stay in cache

# These are small, and an error in one goes far: it changes which experts run, which positions are attended to, how
# residual streams mix, or how fast a recurrent state fades.
_KEPT_EXACT = (
    *(".bias", ".ffn_gate_inp", ".ffn_gate_tid2eid", ".indexer_proj", ".ssm_alpha", ".ssm_beta", "_conv1d"),
    *("_compressor_ape", "_fn", "_inject", "_norm", ".ple_norm_key", ".ple_norm_query", ".ple_norm_conv"),
)
_NGRAM_TABLE = ".ple_table"  # it is never loaded, so converting it would save no memory


class _Conversion:
    """One file, mapped. It hands out a matrix only once that has matched its checksum."""

    def __init__(self, path: Path, expected: Mapping[str, Tensor]) -> None:
        """Raises UserError or OSError unless the file is whole and holds just what is expected."""
        self.inode = path.stat().st_ino  # no other file can get it while this one is mapped
        header, files = read_gguf_header(path), MappedFiles()
        self._tensors = {name: files.unchecked_tensor(entry) for name, entry in header.tensors.items()}
        matrices = [(name, matrix) for name, tensor in expected.items() for matrix in range(tensor.count)]
        layout = {name: (tensor.format, tensor.shape) for name, tensor in expected.items()}
        layout[_CHECKSUMS] = "I64", (1, 1, len(matrices))
        found = {name: (tensor.format, tensor.shape) for name, tensor in self._tensors.items()}
        if header.metadata.get(_VERSION_KEY) != CACHE_VERSION or found != layout:
            raise UserError(f"{path} is of another version or model")
        checksums = self._tensors[_CHECKSUMS].read(0).view(np.uint64)[0].tolist()
        self._unchecked = dict(zip(matrices, checksums, strict=True))

    def extents(self, name: str, matrix: int) -> Sequence[Extent]:
        return self._tensors[name].extents(matrix)

    def read(self, name: str, matrix: int) -> formats.Bytes | None:
        """None if it is damaged."""
        rows = self._tensors[name].read(matrix)
        if (checksum := self._unchecked.get((name, matrix))) is not None and checksum != _checksum(rows):
            return None
        self._unchecked.pop((name, matrix), None)
        return rows


class QuantizeCache:
    """Nothing is converted until `ensure` is called or one of `tensors` is read, so a plan costs nothing.

    A matrix is checked when it is first read, so that an engine does not read the experts that its workers hold.
    Damage has the file made again there and then. The matrices that were read before it were sound.
    """

    def __init__(
        self, checkpoint: Checkpoint, originals: Mapping[str, Tensor], format: str, folder: Path, suffix: str = ""
    ) -> None:
        self.path = conversion_path(folder, checkpoint, format, suffix)
        self._source_folder = checkpoint.files.folder
        self._sources = {name: tensor for name, tensor in originals.items() if _should_convert(name, tensor, format)}
        self._format = format
        self._stored: _Conversion | None = None
        self._lock = threading.Lock()
        self.tensors = {name: self._promise(name) for name in self._sources}

    def ensure(self) -> Mapping[str, Tensor]:
        if self._sources:
            self._current()
        return self.tensors

    def _promise(self, name: str) -> Tensor:
        def extents(matrix: int) -> Sequence[Extent]:
            return self._current().extents(name, matrix)

        return Tensor(self._format, *self._sources[name].shape, partial(self._read, name), True, extents)

    def _read(self, name: str, matrix: int) -> formats.Bytes:
        stored = self._current()
        if (rows := stored.read(name, matrix)) is None:
            logger.warning("%s is damaged in %s, so it is being made again", self.path, name)
            if (rows := self._current(damaged=stored).read(name, matrix)) is None:
                raise self._unreadable()
        return rows

    def _current(self, damaged: _Conversion | None = None) -> _Conversion:
        with self._lock:
            if self._stored is None or self._stored is damaged:
                self._stored = self._open(damaged) or self._convert(damaged)
            return self._stored

    def _open(self, damaged: _Conversion | None = None) -> _Conversion | None:
        try:
            stored = _Conversion(self.path, self.tensors)
        except (UserError, OSError):
            return None
        return None if damaged and stored.inode == damaged.inode else stored

    def _convert(self, damaged: _Conversion | None) -> _Conversion:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with explaining_full_disk(self.path.parent, _DISK_REMEDY), conversion_lock(self.path):
                if self._open(damaged) is None:  # another process may have done it while we waited
                    self._replace_file()
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {error.strerror or error}; give another --cache-dir") from error
        if (stored := self._open()) is None:
            raise self._unreadable()
        return stored

    def _unreadable(self) -> PermanentError:
        return PermanentError(f"{self.path} does not read back as it was written; give another --cache-dir")

    def _replace_file(self) -> None:
        unfinished = self.path.with_suffix(".partial")
        for useless in (self.path, unfinished):
            useless.unlink(missing_ok=True)
        nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        require_space(self.path.parent, nbytes, f"converting to {self._format}", _DISK_REMEDY)
        logger.info("converting to %s once, into %s", self._format, self.path)
        try:
            self._write(unfinished)
            unfinished.replace(self.path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _write(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, ARCHITECTURE)
        writer.add_uint32(_VERSION_KEY, CACHE_VERSION)
        if self._source_folder:  # for `ktserve list` and `rm`; a GGUF's strings are UTF-8, and a path need not be
            writer.add_string(SOURCE_KEY, os.fsencode(self._source_folder.resolve()).decode(errors="replace"))
        kind = gguf.GGMLQuantizationType[self._format]
        for name, tensor in self.tensors.items():
            byte_shape = (tensor.count, tensor.rows, formats.row_bytes(self._format, tensor.columns))
            writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), tensor.nbytes, kind)
        num_matrices = sum(tensor.count for tensor in self.tensors.values())
        writer.add_tensor_info(_CHECKSUMS, (num_matrices,), np.dtype(np.int64), 8 * num_matrices)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        total = sum(source.nbytes for source in self._sources.values())
        checksums: list[int] = []
        with ThreadPoolExecutor(usable_cores()) as pool, LoadProgress("converting", total) as progress:
            for source in self._sources.values():
                matrices = np.stack([self._encode(pool, source, i, progress) for i in range(source.count)])
                writer.write_tensor_data(matrices)
                checksums += map(_checksum, matrices)
        writer.write_tensor_data(np.array(checksums, np.uint64).view(np.int64))
        writer.close()
        with path.open("rb") as file:
            os.fsync(file.fileno())  # or a power cut could leave a whole-looking file of zeros

    def _encode(self, pool: ThreadPoolExecutor, source: Tensor, matrix: int, progress: LoadProgress) -> formats.Bytes:
        def encode(rows: formats.Bytes) -> formats.Bytes:
            return formats.from_floats(self._format, formats.to_floats(source.format, rows))

        tasks = min(source.rows, max(1, source.rows * source.columns // _WEIGHTS_PER_TASK))
        encoded = np.concatenate(list(pool.map(encode, np.array_split(source.read(matrix), tasks))))
        progress.advance(source.nbytes // source.count)
        return encoded


def _checksum(rows: formats.Bytes) -> int:
    return xxhash.xxh3_64_intdigest(rows.data)


def _should_convert(name: str, tensor: Tensor, format: str) -> bool:
    is_kept = tensor.rows == 1 or tensor.format in formats.QUANTISED_FORMATS
    is_kept |= name.endswith((*_KEPT_EXACT, _NGRAM_TABLE))
    return not is_kept and tensor.columns % formats.block_of(format)[0] == 0
