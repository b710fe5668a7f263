"""Which tests on a made-up value put a verdict in doubt. No process is started."""

import inspect
import pickle
import runpy
import textwrap
from types import SimpleNamespace

import pytest
import torch

from memkit.worker.choices.numbers import MadeUp, as_made_up
from memkit.worker.choices.watch import ChoiceWatch

HARMLESS = {
    "logging": "print(f'{read():.3f}', round(read(), 2))",
    "a test for NaN": "if math.isnan(loss := read()) or loss != loss:\n    reload()",
    "giving up": "if read() > 100:\n    raise RuntimeError('diverged')",
    "passing over a spike": "if read() > 100:\n    optimizer.zero_grad()\n    continue",
    "clipping": "norm = read()\nif norm > 5:\n    for p in []:\n        p.grad.mul_(5 / norm)",
    "a lower rate": "if read() > 5:\n    group['lr'] *= 0.5",
    "keeping the best": "loss = read()\nif loss < best:\n    best = loss\n    work()",
    "patience": (
        "loss = read()\nif loss >= best - 0.1:\n    bad += 1\nelse:\n    best, bad = loss, 0\n"
        "if bad > 1:\n    raise AssertionError('it stopped early')"
    ),
    "no best yet": (
        "loss = read()\nif not best or loss < best:\n    best = loss\nelse:\n    assert _ == 'a'"
    ),
    "a copy of a file": "is_low = read() < 0.5\nif is_low:\n    shutil.copyfile('a', 'b')",
    "a branch that was taken": "if read() > 0.5:\n    work()",
    "a mean that is only logged": "losses.append(float(read()))\nif len(losses) > 9:\n    work()",
}
DOUBTFUL = {
    "a second stage": "if read() < 0.5:\n    work()",
    "a mean of losses": "losses.append(read())\nif sum(losses) / len(losses) < 0.5:\n    work()",
    "through a name": "is_low = read() < 0.5\nif is_low:\n    work()",
    "through float": "loss = float(read())\nif loss < 0.5:\n    work()",
    "a larger batch": "work(bad)\nif read() < 0.5:\n    bad *= 2",
    "unfreezing": "if not read() > 0.5:\n    group.weight.requires_grad = True",
    "a target that is reached at once": "if read() < 2:\n    break",
    "a step that is never made": "if read() > 0.5:\n    continue\nwork()",
    "a size": "count = int(read())\nwork(list(range(count)))",
}


@pytest.fixture
def doubts(tmp_path, monkeypatch):
    """Runs the code in a loop. `read()` gives what `loss.item()` would."""
    monkeypatch.setattr(MadeUp, "on_comparison", MadeUp.on_comparison)
    monkeypatch.setattr("memkit.compat.patching.Patch.apply", lambda *_, **__: None)
    log = SimpleNamespace()
    watch = ChoiceWatch(log, follows_numbers=True, is_in_a_model=bool)

    def read():
        log.on_made_up_read()
        return as_made_up(1.0)

    read.__code__ = read.__code__.replace(co_filename=inspect.getfile(torch.Tensor))

    def run(code):
        start = "import math\nbest, bad, losses, group = 9, 0, [], {'lr': 1}\nfor _ in 'abcd':\n"
        (file := tmp_path / "train.py").write_text(start + textwrap.indent(code, "    "))
        runpy.run_path(str(file), {"read": read, "work": lambda *_: None})
        return watch.caveats()

    return run


@pytest.mark.parametrize("code", HARMLESS.values(), ids=HARMLESS)
def test_what_a_healthy_job_does_with_its_loss_leaves_no_doubt(doubts, code):
    assert doubts(code) == []


@pytest.mark.parametrize("code", DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_choice_that_could_take_more_memory_is_named_by_its_line(doubts, code):
    (caveat,) = doubts(code)
    line = code.splitlines()[int(caveat.source.rpartition(":")[2]) - 4]
    assert (caveat.kind, line.startswith("if") or "range" in line) == ("guessed-choice", True)


def test_a_made_up_number_computes_and_is_saved_as_a_plain_one():
    number = (as_made_up(3) + 1) / 8
    assert (isinstance(number, MadeUp), repr(number), {number: 1}[0.5]) == (True, "0.5", 1)
    assert type(pickle.loads(pickle.dumps(number))) is float
    assert (number * torch.ones(1)).tolist() == [0.5]
