"""Reads the public tables that the curves are fitted to. Their times are milliseconds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy
import pandas

from memkit.catalog.gpus import find_gpu
from memkit.timing.curves import Curve, bytes_sent

_SYSTEMS = {"a100_sxm": "a100-80gb", "l40s": "l40s", "h100_sxm": "h100", "h200_sxm": "h200"}
_SYSTEMS |= {"b200_sxm": "b200"}
# Their rates differ a little from those of the listed boards, so their own bandwidth stands here.
_NEUSIGHT_CARDS = {
    "Tesla T4": ("t4", None),
    "NVIDIA L4": ("l4", None),
    "Tesla V100-PCIE-32GB": ("v100", None),
    "NVIDIA A100 80GB PCIe": ("a100-80gb", 1935e9),
    "NVIDIA H100 80GB HBM3": ("h100", None),
}
_COLLECTIVES = {name: name for name in ("all_reduce", "all_gather", "reduce_scatter")}
_COLLECTIVES |= {"alltoall": "all_to_all"}
_PRODUCT = {"latency": 5e-6, "share": 0.7, "ramp": 50, "idle": 1e5, "bandwidth": 0.8}


@dataclass(frozen=True)
class Table:
    kind: str
    card: str
    seconds: numpy.ndarray
    estimate: Callable[[Curve], numpy.ndarray]
    start: dict[str, float]  # the numbers that are fitted, and a first guess


def read_all(folder: Path) -> Iterator[Table]:
    data = folder / "aiconfigurator/aic-core/src/aiconfigurator_core/systems/data"
    for system, card in _SYSTEMS.items():
        yield _products(_newest(data / system / "gemm/vllm"), card)
        yield _attention(_newest(data / system / "attention/vllm", "context_*"), card)
        if find_gpu(card).rates.peer_bandwidth:  # the L40S's server reaches 4% of its bus
            yield from _collectives(_newest(data / system / "comm/nccl"), card)
    for device, (card, bandwidth) in _NEUSIGHT_CARDS.items():
        yield from _plain_kernels(folder / "NeuSight", device, card, bandwidth)


def _newest(folder: Path, name: str = "*") -> pandas.DataFrame:
    files = folder.glob(f"*/{name}.parquet")
    return pandas.read_parquet(max(files, key=lambda f: [*map(int, f.parent.name.split("."))]))


def _columns(rows: pandas.DataFrame, *names: str) -> list[numpy.ndarray]:
    return [rows[name].to_numpy(float) for name in names]


def _product_table(card: str, dtype: str, sides: list, milliseconds: numpy.ndarray) -> Table:
    (count, m, n, k), rates = sides, find_gpu(card).rates
    size = (4 if dtype == "fp32" else 2) * count * (m * n + m * k + n * k)
    facts = 2 * count * m * n * k, k, size, rates.flops[dtype], rates.memory_bandwidth
    if dtype != "fp32":
        return Table("product", card, milliseconds / 1e3, lambda c: c.product(*facts), _PRODUCT)
    # NeuSight's times hold the host's for the call, so they cannot tell a kernel's latency.
    return Table(
        "plain_product",
        card,
        milliseconds / 1e3,
        lambda curve: replace(curve, latency=0).product(*facts),
        _PRODUCT,
    )


def _products(rows: pandas.DataFrame, card: str) -> Table:
    rows = rows[rows.gemm_dtype == "bfloat16"]
    *sides, milliseconds = _columns(rows, "m", "n", "k", "latency")
    return _product_table(card, "bf16", [1, *sides], milliseconds)


def _attention(rows: pandas.DataFrame, card: str) -> Table:
    """Causal, and forward only."""
    is_plain = (rows.kv_cache_dtype == "bfloat16") & (rows.get("window_size", 0) == 0)
    rows = rows[is_plain & (rows.head_dim <= 128) & (rows.isl >= 128)]
    names = "batch_size", "num_heads", "isl", "head_dim", "latency"
    batch, heads, length, width, milliseconds = _columns(rows, *names)
    facts = 2 * batch * heads * length**2 * width, length, find_gpu(card).rates.flops["bf16"]
    start = {"latency": 1e-5, "share": 0.6, "ramp": 200}
    return Table("attention", card, milliseconds / 1e3, lambda c: c.attention(*facts), start)


def _collectives(rows: pandas.DataFrame, card: str) -> Iterator[Table]:
    for theirs, name in _COLLECTIVES.items():
        own = rows[(rows.op_name == theirs) & (rows.nccl_dtype == "half")]
        elements, ranks, milliseconds = _columns(own, "message_size", "num_gpus", "latency")
        facts = bytes_sent(name, 2 * elements, ranks), ranks, find_gpu(card).rates.peer_bandwidth
        start = {"latency": 5e-6, "share": 0.7, "ramp": 1e6}
        yield Table(name, card, milliseconds / 1e3, lambda c, f=facts: c.collective(*f), start)


def _plain_kernels(
    folder: Path, device: str, card: str, bandwidth: float | None
) -> Iterator[Table]:
    def read(name: str) -> pandas.DataFrame:
        rows = pandas.read_csv(folder / f"scripts/asplos/data/dataset/test/{name}.csv")
        return rows[rows.Device == device]

    *sides, milliseconds = _columns(read("linear"), "B", "M", "N", "K", "Latency")
    yield _product_table(card, "fp32", sides, milliseconds)
    rate = bandwidth or find_gpu(card).rates.memory_bandwidth
    for kind, name in {"elementwise": "elem", "norm": "ln", "softmax": "softmax"}.items():
        if len(rows := read(name)):
            count, width, milliseconds = _columns(rows, "B", "H", "Latency")
            operands = numpy.where(rows.OPName.isin(["add", "mul", "pow", "div"]), 3, 2)
            facts = 4 * operands * count * width, rate
            # These kernels are too long to tell a latency, so the first guess stays.
            yield Table(
                kind,
                card,
                milliseconds / 1e3,
                lambda curve, f=facts: replace(curve, latency=0).traffic(*f),
                {"latency": 3e-6, "share": 0.8},
            )
