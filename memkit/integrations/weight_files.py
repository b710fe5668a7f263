"""Files in the place of weights: a true header and the small tensors, and otherwise nothing.

A safetensors file is 8 bytes for its header's length, the header as JSON, and the tensors' bytes.
Inside a job's folder, a file in its place has the true size, and a hole. Anywhere else it is a
stand-in that no loader can read: a notice, the true size, and each piece with its place and length.
backends/null/csrc/weight_files.c turns that into the first kind, under a command on null.
"""

import json
import math
import os
import re
import struct
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from memkit.common.sizes import KIB, MIB, MOST_FLOATS, MOST_INTEGERS

Read = Callable[[int, int], bytes]  # from where, and how many bytes
Header = dict[str, dict[str, Any]]
Span = tuple[int, int]

_MARK = b"memkit stand-in 1:"
_NOTICE = (
    _MARK + b" these are NOT the weights, only their shapes, for `memkit run` without a GPU.\n"
    b"To train, delete this file and download the real one.\n"
).ljust(255) + b"\n"
_LENGTH, _PIECE = struct.Struct("<Q"), struct.Struct("<QQ")
_LONGEST_HEADER = 100 * MIB
_MOST_KEPT_BYTES = 64 * MIB
_INTEGERS = ("BOOL", "I16", "U16", "I32", "U32", "I64", "U64")  # bytes are quantized weights
_DTYPE_NAMES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64"},
    **{"int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"},
    "float8_e4m3fn": "F8_E4M3",
}
_OF_A_MODEL = re.compile(r"(.*\.)?(q?weight(_packed)?|kernel)|.*\b(layers?|blocks?)\.\d+\..*")
_IN_A_LAYER = re.compile(r"(?P<layer>.*\.\d+\.)(?P<rest>.*)")


@dataclass(frozen=True)
class Kept:
    """The most elements of a tensor that keeps its true values."""

    integers: int
    single_bytes: int
    floats: int
    reads_are_dear: bool = False


# All that the value layer would know.
FROM_DISK = Kept(MOST_INTEGERS, MOST_FLOATS, MOST_FLOATS)
# Ids and tables, the settings that bitsandbytes packs, and scalars.
FROM_THE_HUB = Kept(2**14, 2**10, 2**3, reads_are_dear=True)
_LARGEST_GAP_READ = 256 * KIB  # to save a request


class Outline(NamedTuple):
    size: int  # of the whole file
    pieces: list[tuple[int, bytes]]  # each with its place


def outline_of(size: int, read: Read, kept: Kept, is_of_a_model: bool) -> Outline | None:
    """None for a file that is needed whole: data, only small tensors, or no safetensors file.

    Unless its caller knows that it `is_of_a_model`, the names of its tensors decide.
    """
    (length,) = _LENGTH.unpack(read(0, _LENGTH.size).ljust(_LENGTH.size, b"\xff"))
    if not 0 < length <= min(size, _LONGEST_HEADER):
        return None
    text, data_start = read(_LENGTH.size, length), _LENGTH.size + length
    try:
        header: Header = json.loads(text)
        header.pop("__metadata__", None)
        small = _small_tensors(header, kept)
        if len(small) == len(header) or not (is_of_a_model or _holds_weights(header)):
            return None
        sources = _first_of_their_kind(header, small) if kept.reads_are_dear else small
        spans = {name: tuple(header[name]["data_offsets"]) for name in small}
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    wanted = sorted({spans[source] for source in sources.values()})
    content = _read_spans(lambda start, count: read(data_start + start, count), wanted, kept)
    pieces = [(data_start + spans[name][0], content[spans[sources[name]]]) for name in small]
    return Outline(size, [(0, _LENGTH.pack(length) + text), *pieces])


def _holds_weights(header: Header) -> bool:
    return any(_OF_A_MODEL.fullmatch(name) and each["shape"][1:] for name, each in header.items())


def _small_tensors(header: Header, kept: Kept) -> dict[str, str]:
    """Each name, with itself as the one to read."""
    names, room = {}, _MOST_KEPT_BYTES
    for name, entry in sorted(header.items(), key=lambda item: math.prod(item[1]["shape"])):
        start, end = entry["data_offsets"]
        most = kept.single_bytes if entry["dtype"] in ("U8", "I8") else kept.floats
        most = kept.integers if entry["dtype"] in _INTEGERS else most
        if math.prod(entry["shape"]) <= most and end - start <= room:
            room -= end - start
            names[name] = name
    return names


def _first_of_their_kind(header: Header, small: Mapping[str, str]) -> dict[str, str]:
    """Layers whose large tensors have the same shapes get the settings of the first of them."""
    parts = {name: found for name in header if (found := _IN_A_LAYER.fullmatch(name))}
    large: defaultdict[str, set[Hashable]] = defaultdict(set)
    for name in parts.keys() - small.keys():
        large[parts[name]["layer"]].add((parts[name]["rest"], *header[name]["shape"]))
    firsts: dict[Hashable, str] = {}

    def kind(name: str) -> Hashable:
        if name not in parts or not (beside := large[parts[name]["layer"]]):
            return name
        entry = header[name]
        return re.sub(r"\.\d+\.", "..", name), entry["dtype"], *entry["shape"], frozenset(beside)

    return {name: firsts.setdefault(kind(name), name) for name in small}


def _read_spans(read: Read, spans: list[Span], kept: Kept) -> dict[Span, bytes]:
    """`spans` are in order. A read that fails is an error, since zeros could change a size."""
    groups: list[list[Span]] = []
    for span in (span for span in spans if span[0] < span[1]):
        if not groups or span[0] - groups[-1][-1][1] > _LARGEST_GAP_READ * kept.reads_are_dear:
            groups.append([])
        groups[-1].append(span)

    def read_group(group: list[Span]) -> dict[Span, bytes]:
        first = group[0][0]
        content = read(first, group[-1][1] - first)
        return {(start, end): content[start - first : end - first] for start, end in group}

    with ThreadPoolExecutor(8, "memkit-headers") as pool:
        found = {span: data for each in pool.map(read_group, groups) for span, data in each.items()}
    return dict.fromkeys(spans, b"") | found


def outline_on_disk(file: Path) -> Outline | None:
    with file.open("rb") as opened:
        number = opened.fileno()
        size = os.fstat(number).st_size
        return outline_of(size, lambda start, n: os.pread(number, n, start), FROM_DISK, True)


def outline_of_sparse(file: Path) -> Outline:
    """All but its holes."""
    size, pieces, end = file.stat().st_size, [], 0
    with file.open("rb", buffering=0) as opened, suppress(OSError):  # no more data
        while True:
            start = opened.seek(end, os.SEEK_DATA)
            end = opened.seek(start, os.SEEK_HOLE)
            pieces.append((start, os.pread(opened.fileno(), end - start, start)))
    return Outline(size, pieces)


def outline_for(tensors: Mapping[str, Any]) -> Outline:
    """The tensors need have no more than a shape and a dtype."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    # The widest dtype first, so that each tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        start, end = end, end + tensor.nbytes
        dtype = _DTYPE_NAMES[str(tensor.dtype).removeprefix("torch.")]
        entries[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return Outline(_LENGTH.size + len(header) + end, [(0, _LENGTH.pack(len(header)) + header)])


def write_with_holes(target: Path, outline: Outline) -> None:
    """Only inside a job's folder, since a loader would take it for weights."""
    with _staged(target) as file:
        for start, content in outline.pieces:
            file.seek(start)
            file.write(content)
        file.truncate(outline.size)


def write_stand_in(target: Path, outline: Outline) -> None:
    with _staged(target) as file:
        file.write(_NOTICE + _LENGTH.pack(outline.size))
        for start, content in (piece for piece in outline.pieces if piece[1]):
            file.write(_PIECE.pack(start, len(content)) + content)
        file.write(_PIECE.pack(0, 0))


def is_stand_in(file: Path) -> bool:
    """Not for use under a command, where reading one gives the file with holes."""
    with file.open("rb") as opened:
        return opened.read(len(_MARK)) == _MARK


@contextmanager
def _staged(target: Path) -> Iterator[IO[bytes]]:
    """Whole or not at all, since each rank writes it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = target.with_name(f".{os.getpid()}-{threading.get_ident()}.part")
    try:
        with staged.open("wb") as file:
            yield file
        staged.replace(target)
    finally:
        staged.unlink(missing_ok=True)


def new_folder(within: Path) -> Path:
    within.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(dir=within))
