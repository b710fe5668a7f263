"""A figure that is measured for some inputs, and wanted for many."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

_BUCKETS_IN_A_DOUBLING = 8
_MOST_MEASUREMENTS = 2  # in a bucket; the first may hold work that is done only once


class Curves:
    """One for each kind of thing. Like sizes share a bucket, so its memory does not grow."""

    def __init__(self) -> None:
        self._points: dict[Hashable, dict[int, tuple[int, float]]] = defaultdict(dict)
        self._measured: Counter[tuple[Hashable, int]] = Counter()
        self._counts: Counter[tuple[Hashable, int]] = Counter()
        self._sizes: Counter[tuple[Hashable, int]] = Counter()  # their sum

    def count(self, kind: Hashable, size: int) -> None:
        self._counts[kind, _bucket(size)] += 1
        self._sizes[kind, _bucket(size)] += size

    def wants(self, kind: Hashable, size: int) -> bool:
        return self._measured[kind, _bucket(size)] < _MOST_MEASUREMENTS

    def measure(self, kind: Hashable, size: int, figure: float) -> None:
        self._measured[kind, _bucket(size)] += 1
        earlier_size, earlier = self._points[kind].get(_bucket(size), (None, 0))
        # Of two for one size the lower counts, since the other may hold a save.
        self._points[kind][_bucket(size)] = (
            size,
            min(earlier, figure) if earlier_size == size else figure,
        )

    def estimate(self, kind: Hashable, size: float) -> float | None:
        """On the line between its neighbours. Beyond the last one, it is that one's figure."""
        points = sorted(self._points.get(kind, {}).values())
        place = bisect.bisect(points, (size,))
        if place in (0, len(points)):
            return points[min(place, len(points) - 1)][1] if points else None
        (left, low), (right, high) = points[place - 1 : place + 1]
        return low + (high - low) * (size - left) / (right - left)

    def total(self) -> float:
        return sum(figure * count for figure, count in self._estimates())

    def median(self) -> float | None:
        estimates = sorted(self._estimates())
        to_go = sum(count for _, count in estimates) / 2
        for figure, count in estimates:
            if (to_go := to_go - count) <= 0:
                return figure
        return None

    def _estimates(self) -> Iterator[tuple[float, int]]:
        for (kind, bucket), count in list(self._counts.items()):
            if (figure := self.estimate(kind, self._sizes[kind, bucket] / count)) is not None:
                yield figure, count


def _bucket(size: int) -> int:
    return round(_BUCKETS_IN_A_DOUBLING * math.log2(size + 1))
