"""A command line as a workload."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal
from urllib.parse import urlsplit

from memkit.common.errors import check_count
from memkit.common.words import choose

ANY_HOST = "all"
EXTENSIONS = ("flash-attn", "flash-attn-3", "xformers")
_OTHER_NAMES = {
    **dict.fromkeys(("flash-attention", "flash-attention-2", "flash-attn-2", "fa2"), "flash-attn"),
    **dict.fromkeys(("flash-attention-3", "fa3"), "flash-attn-3"),
}
Word = str | os.PathLike[str]


@dataclass(frozen=True)
class Command:
    """The words that `memkit run` takes after its options, and the options of the job itself."""

    words: Sequence[Word]
    _: KW_ONLY
    world_size: int | None = None
    ranks: Sequence[int] | Literal["all"] | None = None
    allow_writes: Sequence[Word] = ()
    allow_network: Sequence[str] = ()
    real_weights: bool = False
    every_step: bool = False
    extensions: Sequence[str] = ()  # that the GPU machine has

    def __post_init__(self) -> None:
        if isinstance(self.words, str):
            raise TypeError(f"a Command takes a list of words, as in {shlex.split(self.words)}")
        if not self.words:
            raise ValueError("a Command needs a script or a program, as in Command(['train.py'])")
        if self.world_size is not None:
            check_count("world size", self.world_size)
        folders = self.allow_writes
        folders = [folders] if isinstance(folders, str | os.PathLike) else folders
        hosts = [self.allow_network] if isinstance(self.allow_network, str) else self.allow_network
        names = (name.strip() for each in hosts for name in each.split(","))
        object.__setattr__(self, "allow_network", tuple(name for name in names if parse_host(name)))
        # As tuples of text, so that equal commands are equal and can be hashed.
        object.__setattr__(self, "words", tuple(map(_as_text, self.words)))
        object.__setattr__(self, "allow_writes", tuple(map(_as_text, folders)))
        object.__setattr__(self, "extensions", _extension_names(self.extensions))
        if self.ranks is not None and self.ranks != "all":
            object.__setattr__(self, "ranks", self._sorted_ranks(self.ranks))

    def _sorted_ranks(self, ranks: object) -> tuple[int, ...]:
        if isinstance(ranks, str) or not isinstance(ranks, Sequence) or not ranks:
            raise ValueError(f"ranks are a list such as [0, 7], or 'all', not {ranks!r}")
        for rank in ranks:
            check_count("a rank", rank, least=0)
            if self.world_size is not None and rank >= self.world_size:
                raise ValueError(
                    f"there is no rank {rank} among {self.world_size}; they start at 0"
                )
        return tuple(sorted(set(ranks)))

    @property
    def has_yaml(self) -> bool:
        """Among its words, and other than that of `accelerate launch`."""
        pairs = zip(("", *self.words), map(str, self.words), strict=False)
        return any(
            word.endswith((".yaml", ".yml")) and "--config_file" not in f"{flag}{word}"
            for flag, word in pairs
        )

    def __str__(self) -> str:
        return shlex.join(map(str, self.words))


def _extension_names(given: str | Sequence[str]) -> tuple[str, ...]:
    words = " ".join([given] if isinstance(given, str) else given).replace(",", " ").split()
    # As pip takes them, with a version.
    names = (choose("extension", re.split("[=<>~]", w)[0], EXTENSIONS, _OTHER_NAMES) for w in words)
    return tuple(sorted(set(names)))


def _as_text(word: object) -> str:
    if isinstance(word, int | float) and not isinstance(word, bool):
        return str(word)
    if not isinstance(word, str | os.PathLike):
        raise TypeError(f"a Command's words are text, paths or numbers, not {word!r}")
    return os.fspath(word)


def parse_host(text: str) -> tuple[str, int | None]:
    """Reads "host", "host:443", "[::1]:443", a URL, or a socket's path."""
    if text.startswith(("/", "@")):
        return text.lower(), None
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        if re.fullmatch(r"[\w.:-]+", parts.hostname or ""):
            return str(parts.hostname), parts.port
    except ValueError:
        pass
    raise ValueError(
        f"--allow-network takes HOST, HOST:PORT, a socket's path or `{ANY_HOST}`, and not {text!r}"
    )
