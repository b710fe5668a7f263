"""Writes safetensors files that are a true header and the small tensors, and otherwise a hole.

The format: 8 bytes for the header's length, the header as JSON, and then the tensors' bytes.
"""

import json
import math
import os
import struct
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memkit.common.sizes import GIB, MIB, MOST_FLOATS, MOST_INTEGERS

Read = Callable[[int, int], bytes]  # from where, and how many bytes

_LENGTH = struct.Struct("<Q")
_LONGEST_HEADER = 100 * MIB
_MOST_KEPT_BYTES = 64 * MIB
# Linux refuses a private mapping that is larger than its RAM, and a loader maps a file whole.
_LARGEST_SHARD = GIB
_INTEGERS = ("BOOL", "I16", "U16", "I32", "U32", "I64", "U64")  # bytes are quantized weights
_DTYPE_NAMES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64"},
    **{"int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"},
    "float8_e4m3fn": "F8_E4M3",
}


@dataclass(frozen=True)
class Kept:
    """The most elements of a tensor that keeps its true values."""

    integers: int
    single_bytes: int
    floats: int


# All that the value layer would know.
FROM_DISK = Kept(MOST_INTEGERS, MOST_FLOATS, MOST_FLOATS)
# Each takes a request: ids and tables, the settings that bitsandbytes packs, and scalars.
FROM_THE_HUB = Kept(2**14, 2**10, 2**3)


def write_stand_in(target: Path, size: int, read: Read, kept: Kept) -> bool:
    """False if that would leave nothing out, or if it is no safetensors file."""
    (length,) = _LENGTH.unpack(read(0, _LENGTH.size).ljust(_LENGTH.size, b"\xff"))
    if length > min(size, _LONGEST_HEADER):
        return False
    header = read(_LENGTH.size, length)
    try:
        spans, is_all = _small_tensors(json.loads(header), _LENGTH.size + length, kept)
    except (ValueError, KeyError, TypeError, AttributeError):
        return False
    if is_all:
        return False

    def fetch(span: tuple[int, int]) -> tuple[int, bytes]:
        with suppress(OSError):
            return span[0], read(span[0], span[1] - span[0])
        return span[0], b""  # it stays zero, as the others do

    with ThreadPoolExecutor(8, "memkit-headers") as pool:
        _write(target, size, [(0, _LENGTH.pack(length) + header), *pool.map(fetch, spans)])
    return True


def copy_as_stand_in(source: Path, target: Path) -> bool:
    with source.open("rb") as file:

        def read(start: int, count: int) -> bytes:
            return os.pread(file.fileno(), count, start)

        return write_stand_in(target, source.stat().st_size, read, FROM_DISK)


def write_checkpoint(folder: Path, stem: str, tensors: Mapping[str, Any]) -> None:
    """Shards and their index, for tensors that need have no more than a shape and a dtype."""
    shards: list[dict[str, Any]] = []
    room = -1
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = _LARGEST_SHARD
        shards[-1][name] = tensor
        room -= tensor.nbytes
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        _write_shapes(folder / file, shard)
        places |= dict.fromkeys(shard, file)
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))


def _write_shapes(target: Path, tensors: Mapping[str, Any]) -> None:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    # The widest dtype first, so that each tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        start, end = end, end + tensor.nbytes
        dtype = _DTYPE_NAMES[str(tensor.dtype).removeprefix("torch.")]
        entries[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    _write(target, _LENGTH.size + len(header) + end, [(0, _LENGTH.pack(len(header)) + header)])


def _small_tensors(
    header: dict[str, dict[str, list[int]]], data_start: int, kept: Kept
) -> tuple[list[tuple[int, int]], bool]:
    """Where they are in the file, and whether there are no others."""
    header.pop("__metadata__", None)
    spans, room = [], _MOST_KEPT_BYTES
    for entry in sorted(header.values(), key=lambda each: math.prod(each["shape"])):
        start, end = entry["data_offsets"]
        most = kept.single_bytes if str(entry["dtype"]) in ("U8", "I8") else kept.floats
        most = kept.integers if str(entry["dtype"]) in _INTEGERS else most
        if math.prod(entry["shape"]) <= most and end - start <= room:
            room -= end - start
            spans.append((data_start + start, data_start + end))
    return [span for span in spans if span[0] < span[1]], len(spans) == len(header)


def _write(target: Path, size: int, pieces: Iterable[tuple[int, bytes]]) -> None:
    """Whole or not at all, since each rank writes it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = target.with_name(f".{os.getpid()}-{threading.get_ident()}.part")
    with staged.open("wb") as file:
        for start, content in pieces:
            file.seek(start)
            file.write(content)
        file.truncate(size)
    staged.replace(target)


def new_folder(within: Path) -> Path:
    within.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(dir=within))
