from memkit.records.caveats import Caveat, CaveatKind
from memkit.report.notes import grouped_caveats


def test_each_sentence_stands_once_and_what_can_change_the_figure_comes_first():
    reads = [
        Caveat(CaveatKind.MADE_UP_VALUE, "read", f"train.py:{number}") for number in range(1, 21)
    ]
    others = [
        Caveat(CaveatKind.CHECKPOINT, "held back"),
        Caveat(CaveatKind.MADE_UP_SHAPE, "size", "train.py:7"),
    ]
    assert grouped_caveats([*reads, *others]) == [
        "train.py:7: size",
        "train.py:1 and 19 more lines: read",
        "held back",
    ]
