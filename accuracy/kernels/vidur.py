"""Estimates the kernels that Vidur has measured: a decoder's products and sums, and all-reduce."""

from collections.abc import Iterator
from pathlib import Path

import numpy
import pandas

from memkit.catalog.gpus import find_gpu
from memkit.records.work import Group, Kind, Operation
from memkit.timing.durations import FITTED, duration

_CARDS = {"a100": "a100-80gb", "h100": "h100", "a40": "a40"}
Test = tuple[str, numpy.ndarray, numpy.ndarray]  # a name, our seconds and the measured ones


def _product(m: int, n: int, k: int) -> Operation:
    return Operation(Kind.MATMUL, 2 * (m * n + m * k + n * k), 2 * m * n * k, "fp16", depth=k)


def _layer(row: dict) -> dict[str, Operation]:
    tokens, width, ranks = row["num_tokens"], row["n_embd"], row["num_tensor_parallel_workers"]
    inner, gates = row["n_expanded_embd"] // ranks, 2 if row["use_gated_mlp"] else 1
    heads = (row["n_head"] + 2 * row["n_kv_head"]) // ranks * (width // row["n_head"])
    return {
        "attn_pre_proj": _product(tokens, heads, width),
        "attn_post_proj": _product(tokens, width, width // ranks),
        "mlp_up_proj": _product(tokens, gates * inner, width),
        "mlp_down_proj": _product(tokens, width, inner),
        "mlp_act": Operation(Kind.MEMORY, 2 * tokens * inner * (gates + 1)),
        "add": Operation(Kind.MEMORY, 6 * tokens * width),
        "input_layernorm": Operation(Kind.MEMORY, 4 * tokens * width, name="rms_norm"),
    }


def _test(name: str, card: str, measured: list[tuple[Operation, float]]) -> Test:
    gpu = find_gpu(card)
    ours = [duration(operation, gpu, FITTED)[0] for operation, _ in measured]
    return f"{name}, {card}", numpy.array(ours), numpy.array([ms / 1e3 for _, ms in measured])


def estimates(folder: Path) -> Iterator[Test]:
    for theirs, card in _CARDS.items():
        files = sorted((folder / "data/profiling/compute" / theirs).rglob("mlp.csv"))
        rows = pandas.concat(map(pandas.read_csv, files)).to_dict("records")
        kernels = [
            (operation, row[f"time_stats.{name}.median"])
            for row in rows
            for name, operation in _layer(row).items()
        ]
        for name, kind in {"products": Kind.MATMUL, "others": Kind.MEMORY}.items():
            yield _test(name, card, [(op, ms) for op, ms in kernels if op.kind is kind and ms > 0])
        if (file := folder / f"data/profiling/network/{theirs}_dgx/all_reduce.csv").exists():
            table = pandas.read_csv(file).query("num_workers == devices_per_node")
            columns = table["size"], table["num_workers"], table["time_stats.all_reduce.median"]
            measured = [
                (Operation(Kind.COLLECTIVE, size, name="all_reduce", group=Group(n, n)), ms)
                for size, n, ms in zip(*columns, strict=True)
            ]
            yield _test("all-reduce", card, measured)
