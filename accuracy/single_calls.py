"""Writes what CUDA's libraries allocate: `-m accuracy.single_calls FILE [KIND...]`.

Run it bare on a GPU, and through `memkit run` on null. Each list has the sizes that were asked of
torch's allocator, in order.
"""

import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from accuracy.compat.history import sizes_asked_for

Calls = Iterator[tuple[str, Callable[[], object]]]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def both_passes(forward: Callable[[], torch.Tensor]) -> Callable[[], None]:
    return lambda: (out := forward()).backward(out.detach())


def recurrent() -> Calls:
    # Steps, sequences, inputs, hidden units, layers, directions.
    plain = (50, 16, 96, 160, 2, 1)
    others = [(51, 100, 400), (1, 17, 64), (32, 200, 1024), (64, 320, 1000), (1, 3, 5), (2,)]
    shapes = [plain, (200, 64, 256, 512, 2, 1), (30, 8, 700, 48, 3, 2), (120, 48, 64, 384, 1, 2)]
    shapes += [(*plain[:i], size, *plain[i + 1 :]) for i, row in enumerate(others) for size in row]
    for kind, dtype, shape in itertools.product(("LSTM", "GRU", "RNN"), ("fp32", "fp16"), shapes):
        steps, count, inputs, hidden, layers, directions = shape
        model = getattr(nn, kind)(inputs, hidden, layers, bidirectional=directions == 2)
        model, name = model.to("cuda", DTYPES[dtype]), f"{kind} {dtype} {shape}"
        given = torch.zeros(steps, count, inputs, device="cuda", dtype=DTYPES[dtype])
        yield name, both_passes(lambda: model(given)[0])
        yield f"{name} eval", torch.no_grad()(lambda: model.eval()(given))
        model.train()
        if shape in shapes[:3]:
            packed = pack_padded_sequence(given, torch.arange(steps, 0, -1)[:count])
            yield f"{name} packed", both_passes(lambda: model(packed)[0].data)
            model.dropout = 0.1
            yield f"{name} dropout", both_passes(lambda: model(given)[0])


def fft() -> Calls:
    lengths = [64, 127, 131, 400, 1000, 1009, 2048, 4093, 4099, 8192, 10007, 16000, 20014, 32768]
    lengths += [44100, 65536, 65537, 100003, 160000, 262144, 1048576]
    shapes = [(rows, length) for length in lengths for rows in (4, 60)]
    shapes += [(8, 64, 64), (8, 224, 224), (8, 211, 211), (2, 1024, 1024), (2, 64, 64, 64)]
    for shape, name in itertools.product(shapes, ("rfftn", "fftn", "irfftn")):
        given = torch.zeros(shape, device="cuda")
        sides = {"dim": list(range(1, len(shape))), "s": shape[1:]}
        given = {"rfftn": given, "fftn": given + 0j}.get(name, torch.fft.rfftn(given, **sides))
        yield f"{name} {shape}", lambda: getattr(torch.fft, name)(given, **sides)


def eigh() -> Calls:
    shapes = [(count, n, n) for n in (3, 16, 32, 54, 128, 512) for count in (2, 16, 128)]
    for shape, dtype in itertools.product(shapes, (torch.float32, torch.float64)):
        given = torch.eye(shape[1], device="cuda", dtype=dtype).repeat(shape[0], 1, 1)
        yield f"eigh {dtype} {shape}", lambda: torch.linalg.eigh(given)


def convolution() -> Calls:
    # Batch, channels in and out, kernel, stride, groups, and the sides.
    shapes = [
        (16, 3, 64, 7, 2, 1, 224, 224),
        (16, 64, 128, 3, 1, 1, 112, 112),
        (16, 128, 128, 3, 1, 128, 112, 112),
        (16, 128, 256, 1, 2, 1, 112, 112),
        (64, 256, 256, 3, 1, 1, 14, 14),
        (64, 512, 2048, 1, 1, 1, 7, 7),
        (2, 320, 320, 3, 1, 1, 64, 64),
        (1, 128, 128, 3, 1, 1, 512, 512),
        (32, 3, 768, 16, 16, 1, 224, 224),
        (8, 80, 512, 3, 1, 1, 3000),
        (2, 32, 64, 3, 1, 1, 16, 96, 96),
        (2, 64, 64, 3, 1, 1, 14, 94, 94),
        (1, 96, 96, 3, 2, 1, 9, 64, 64),
    ]
    for shape, dtype, last in itertools.product(shapes, DTYPES, (False, True)):
        batch, inputs, outputs, kernel, stride, groups, *sides = shape
        make = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(sides) - 1]
        model = make(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
        model = model.to("cuda", DTYPES[dtype])
        given = torch.zeros(batch, *sides, inputs, device="cuda", dtype=DTYPES[dtype])
        given = (given.movedim(-1, 1) if last else given.movedim(-1, 1).contiguous()).detach()
        name = f"conv {dtype} {shape}{' channels last' if last else ''}"
        yield name, both_passes(lambda: model(given.requires_grad_()))


if __name__ == "__main__":
    found = {}
    for kind in sys.argv[2:] or ["recurrent", "fft", "eigh", "convolution"]:
        found |= {name: sizes_asked_for(call) for name, call in globals()[kind]()}
        lines = [f"{json.dumps(name)}: {json.dumps(sizes)}" for name, sizes in found.items()]
        Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
