"""Tells the sizes of a call's outputs from those of its inputs, by the calls that have run."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Sizes = tuple[int, ...]
_MOST_EXAMPLES = 48
_MOST_MULTIPLIED = 6  # sizes, of which products are tried


class _Rule(NamedTuple):
    """(factor * x + offset) // divisor, where x is the product of some of the input's sizes."""

    places: Sizes
    factor: int
    offset: int
    divisor: int = 1

    def apply(self, sizes: Sizes) -> int:
        return (self.factor * _product(sizes, self.places) + self.offset) // self.divisor


class Dimensions:
    """It answers only for sizes that it has seen vary, and if all rules that fit agree."""

    def __init__(self) -> None:
        self._examples: dict[Sizes, Sizes] = {}
        self._lowest: Sizes = ()
        self._highest: Sizes = ()
        self._rules: list[list[_Rule]] | None = None  # for each size of the outputs
        self._is_erratic = False

    def add(self, inputs: Sizes, outputs: Sizes) -> None:
        self._is_erratic |= self._examples.setdefault(inputs, outputs) != outputs
        self._lowest = tuple(map(min, inputs, self._lowest or inputs))
        self._highest = tuple(map(max, inputs, self._highest or inputs))
        if len(self._examples) > _MOST_EXAMPLES:
            del self._examples[next(iter(self._examples))]
        self._rules = None

    def predict(self, inputs: Sizes) -> Sizes | None:
        if self._is_erratic or not self._examples:
            return None
        if inputs in self._examples:
            return self._examples[inputs]
        ranges = zip(self._lowest, inputs, self._highest, strict=True)
        if any(size > high or (low == high != size) for low, size, high in ranges):
            return None
        if self._rules is None:
            self._rules = self._fit()
        answers = [{rule.apply(inputs) for rule in rules} for rules in self._rules]
        is_sure = all(len(each) == 1 and min(each) >= 0 for each in answers)
        return tuple(map(min, answers)) if is_sure else None

    def _fit(self) -> list[list[_Rule]]:
        varying = [i for i, low in enumerate(self._lowest) if low != self._highest[i]]
        some = varying[:_MOST_MULTIPLIED]
        products = [
            *((place,) for place in varying),
            *itertools.combinations_with_replacement(some, 2),
            *itertools.combinations(some, 3),
        ]
        xs = {places: [_product(sizes, places) for sizes in self._examples] for places in products}
        columns = list(zip(*self._examples.values(), strict=True))
        rules = {
            ys: [rule for places in products for rule in _rules_that_fit(places, xs[places], ys)]
            if len(set(ys)) > 1
            else [_Rule((), 0, ys[0])]
            for ys in set(columns)
        }
        return [rules[ys] for ys in columns]


def _rules_that_fit(places: Sizes, xs: Sequence[int], ys: Sequence[int]) -> Iterator[_Rule]:
    """Of those that differ in their offset alone, the two extremes."""
    (first_x, first_y), *_, (last_x, last_y) = sorted(zip(xs, ys, strict=True))
    if last_x == first_x or last_y <= first_y:
        return
    slope = (last_y - first_y) / (last_x - first_x)
    strides = range(max(2, round(1 / slope) - 1), round(1 / slope) + 2) if slope < 1 else ()
    for factor, divisor in [(round(slope), 1), *((1, stride) for stride in strides)]:
        least = [y * divisor - factor * x for x, y in zip(xs, ys, strict=True)]
        low, high = max(least), min(least) + divisor - 1
        # Some line goes through any two points.
        if low <= high and (len(set(xs)) > 2 or low <= 0 <= high):
            yield from (_Rule(places, factor, offset, divisor) for offset in {low, high})


def _product(sizes: Sizes, places: Sizes) -> int:
    return math.prod(sizes[place] for place in places)
