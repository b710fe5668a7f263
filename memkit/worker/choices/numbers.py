"""Numbers that are made up. What is computed from one is so too, and a comparison is reported."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class MadeUp:
    __slots__ = ()
    # Gets the outcome of each comparison, and gives the one that the program is to see.
    on_comparison: ClassVar[Callable[[bool], bool]] = staticmethod(bool)

    def as_plain_number(self: Any) -> float:
        return float.__float__(self) if isinstance(self, float) else int.__index__(self)

    def __reduce_ex__(self, _: object) -> tuple[type, tuple[float]]:
        """No file, and no other process, needs memkit to read it."""
        return type(plain := self.as_plain_number()), (plain,)


def as_made_up(value: Any) -> Any:
    kind = {float: MadeUpFloat, int: MadeUpInt}.get(type(value))
    return kind(value) if kind else value


def _plain(value: Any) -> Any:
    return value.as_plain_number() if isinstance(value, MadeUp) else value


def _computing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: as_made_up(function(*map(_plain, numbers)))


def _comparing(function: Callable[..., Any]) -> Callable[..., Any]:
    def compare(first: Any, second: Any) -> Any:
        outcome = function(_plain(first), _plain(second))
        return MadeUp.on_comparison(outcome) if type(outcome) is bool else outcome

    return compare


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda first, second: function(second, first)


for _name in _ARITHMETIC:
    setattr(MadeUp, f"__{_name}__", _computing(getattr(operator, _name)))
    setattr(MadeUp, f"__r{_name}__", _computing(_reflected(getattr(operator, _name))))
for _name, _function in (("neg", operator.neg), ("abs", abs), ("round", round)):
    setattr(MadeUp, f"__{_name}__", _computing(_function))
for _name in _COMPARISONS:
    setattr(MadeUp, f"__{_name}__", _comparing(getattr(operator, _name)))


class MadeUpFloat(MadeUp, float):
    __slots__ = ()
    __hash__ = float.__hash__


class MadeUpInt(MadeUp, int):
    __slots__ = ()
    __hash__ = int.__hash__
