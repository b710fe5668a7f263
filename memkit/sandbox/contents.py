"""Tells logs and plots from what may be weights. Weights come in too many formats to list."""

import os
import re
from pathlib import Path

_SNIFFED = 4096
# How pictures, PDF, sound, video and the databases of experiment trackers begin.
_NOT_WEIGHTS = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*|%PDF|RIFF|OggS|fLaC|ID3|....ftyp|\x1aE\xdf\xa3"
    rb"|SQLite format 3|:W&B|\xff\xfe|\xfe\xff",  # the last two are text in UTF-16
    re.DOTALL,
)
_LOG_NAMES = re.compile(r"tfevents|\.(log|txt|csv|tsv|jsonl?)\.gz$|\.(xlsx|bmp)$")
_CHECKPOINT_NAMES = re.compile(
    r"\.(pt|pt2|pth|ckpt|bin|safetensors|onnx|gguf|distcp|metadata)(\.(tar|gz|bz2|xz|zst))?$"
)
_OLD_TORCH = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# Bytes that no text has. Progress bars write backspaces, carriage returns and escapes.
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x1a]")


def may_be_weights(file: Path) -> bool:
    if _LOG_NAMES.search(file.name) or is_bytecode(file):
        return False
    with file.open("rb") as opened:
        start = opened.read(_SNIFFED)
    return bool(_BINARY.search(start)) and not _NOT_WEIGHTS.match(start)


def is_checkpoint(file: Path) -> bool:
    """Narrower than `may_be_weights`: only what is known to be one, by its name or its start."""
    if not file.is_file():
        return False
    descriptor = os.open(file, os.O_RDONLY)  # `open` itself may be diverted
    try:
        start = os.read(descriptor, _SNIFFED)
    finally:
        os.close(descriptor)
    # torch writes a zip file, or once wrote a pickle with a magic number.
    is_from_torch = (start.startswith(b"PK") and b"data.pkl" in start) or _OLD_TORCH in start[:32]
    is_pickled_model = file.suffix in (".pkl", ".pickle") and b"torch" in start
    is_safetensors = start[4:10] == b'\0\0\0\0{"'  # 8 bytes of length, and then JSON
    return is_named_as_checkpoint(file.name) or is_from_torch or is_pickled_model or is_safetensors


def is_named_as_checkpoint(name: str) -> bool:
    return _CHECKPOINT_NAMES.search(name) is not None


def is_bytecode(path: Path) -> bool:
    return "__pycache__" in path.parts


def is_lock(file: Path) -> bool:
    return file.suffix == ".lock" and file.lstat().st_size == 0
