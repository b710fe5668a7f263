"""Where transformers reads a trainer's settings: from words, from a file's keys, or from code."""

import dataclasses
import sys
from functools import partial
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import Process, libraries
from memkit.integrations.settings import Dialect, Keys, Style, as_flags, make_changes

_PURPOSE = "tries a trainer's own settings, for --advise"
_PARSER = "transformers.hf_argparser.HfArgumentParser"
PARSE_WORDS = Patch(_PURPOSE, f"{_PARSER}.parse_args_into_dataclasses", is_required=False)
PARSE_KEYS = Patch(_PURPOSE, f"{_PARSER}.parse_dict", is_required=False)
CONSTRUCT = Patch(
    _PURPOSE, "transformers.training_args.TrainingArguments.__post_init__", is_required=False
)
PATCHES = PARSE_WORDS, PARSE_KEYS, CONSTRUCT
_TRAINER = Dialect("Trainer")


def install(process: Process) -> None:
    PARSE_WORDS.apply_on_import(partial(_parse_words, process))
    PARSE_KEYS.apply_on_import(partial(_parse_keys, process))
    CONSTRUCT.apply_on_import(partial(_construct, process, []))


def _dialect_of(kinds: Any) -> Dialect | None:
    """None if these classes are no trainer's settings."""
    if not any(
        field.name == _TRAINER.batch for kind in kinds for field in dataclasses.fields(kind)
    ):
        return None
    dialects = {each.package or each.name: each.dialect for each in libraries() if each.dialect}
    packages = (base.__module__.partition(".")[0] for kind in kinds for base in kind.__mro__)
    return next((dialects[name] for name in packages if name in dialects), _TRAINER)


def _parse_words(
    process: Process, parse: Call, parser: Any, args: Any = None, *a: Any, **k: Any
) -> Any:
    if dialect := _dialect_of(parser.dataclass_types):
        process.trainer = dialect.name
    if dialect and process.trial:
        words = list(sys.argv[1:] if args is None else args)
        given = vars(parser.parse_known_args(words)[0])
        style = Style.YAML if process.has_yaml else Style.FLAGS
        args = [*words, *as_flags(make_changes(process, dialect, given, style))]
    return parse(parser, args, *a, **k)


def _parse_keys(process: Process, parse: Call, parser: Any, args: Any, *a: Any, **k: Any) -> Any:
    if dialect := _dialect_of(parser.dataclass_types):
        fields = (field for kind in parser.dataclass_types for field in dataclasses.fields(kind))
        defaults = {f.name: None if f.default is dataclasses.MISSING else f.default for f in fields}
        args = {**args, **make_changes(process, dialect, defaults | dict(args), Style.YAML)}
    return parse(parser, args, *a, **k)


def _construct(process: Process, made: list[Keys], finish: Call, settings: Any) -> None:
    """A trainer makes copies of its settings, which must not be changed a second time."""
    if process.trainer is None:
        kind = type(settings)
        dialect = _dialect_of([kind]) or _TRAINER
        made.append(make_changes(process, dialect, vars(settings), Style.PYTHON, kind.__name__))
    for keys in made:
        vars(settings).update(keys)
    finish(settings)
