"""`nvidia-smi` for the cards that are played. It asks the null device's NVML (csrc/nvml.c)."""

import argparse
import ctypes
import sys
from typing import Any

from memkit.common.sizes import MIB

_ABSENT = "[N/A]"
_UNITS = {"memory": "MiB", "used_memory": "MiB", "used_gpu_memory": "MiB", "utilization": "%"}
_OTHER_NAMES = {"gpu_name": "name", "gpu_uuid": "uuid", "used_gpu_memory": "used_memory"}
_MOST_PROCESSES = 256
Row = dict[str, Any]


class _Process(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("used", ctypes.c_uint64), ("more", ctypes.c_uint64))


def _cards() -> list[Row]:
    nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    return [_card(nvml, index) | {"count": count.value} for index in range(count.value)]


def _card(nvml: ctypes.CDLL, index: int) -> Row:
    def text(function: Any, *arguments: object) -> str:
        function(*arguments, buffer := ctypes.create_string_buffer(128), len(buffer))
        return buffer.value.decode()

    nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle := ctypes.c_void_p()))
    nvml.nvmlDeviceGetMemoryInfo(handle, memory := (ctypes.c_uint64 * 3)())
    major, minor, cuda = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
    nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda))
    count, processes = ctypes.c_uint(_MOST_PROCESSES), (_Process * _MOST_PROCESSES)()
    nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle, ctypes.byref(count), processes)
    return {
        "index": index,
        "name": text(nvml.nvmlDeviceGetName, handle),
        "uuid": text(nvml.nvmlDeviceGetUUID, handle),
        "driver_version": text(nvml.nvmlSystemGetDriverVersion),
        "cuda": f"{cuda.value // 1000}.{cuda.value % 1000 // 10}",
        "compute_cap": f"{major.value}.{minor.value}",
        **{f"memory.{n}": memory[i] // MIB for i, n in enumerate(("total", "free", "used"))},
        **dict.fromkeys(("utilization.gpu", "utilization.memory", "temperature.gpu"), 0),
        "processes": [
            {"pid": p.pid, "used_memory": p.used // MIB} for p in processes[: count.value]
        ],
    }


def _query(rows: list[Row], fields: str, style: str) -> list[str]:
    names = [name.strip() for name in fields.split(",")]
    units = {name: _UNITS.get(name.partition(".")[0], "") for name in names}

    def cell(row: Row, name: str) -> str:
        value = row.get(_OTHER_NAMES.get(name, name), _ABSENT)
        return f"{value} {'' if 'nounits' in style or value == _ABSENT else units[name]}".strip()

    header = [f"{name} [{units[name]}]" if units[name] else name for name in names]
    lines = [[cell(row, name) for name in names] for row in rows]
    return [", ".join(line) for line in (lines if "noheader" in style else [header, *lines])]


def _overview(cards: list[Row]) -> list[str]:
    versions = "NVIDIA-SMI {driver_version}  Driver Version: {driver_version}  CUDA Version: {cuda}"
    return [f"| {versions.format_map(cards[0])} |"] + [
        f"| {c['index']}  {c['name']} | {c['memory.used']}MiB / {c['memory.total']}MiB |"
        for c in cards
    ]


def main() -> int:
    parser = argparse.ArgumentParser("nvidia-smi", description="memkit's stand-in")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu")
    parser.add_argument("--query-compute-apps")
    parser.add_argument("--format", default="csv")
    options = parser.parse_args()
    cards = _cards()
    if options.id:
        cards = [c for c in cards if {str(c["index"]), c["uuid"]} & set(options.id.split(","))]
    if not cards:
        print("No devices were found")
        return 6  # as the real one does
    if options.list_gpus:
        lines = ["GPU {index}: {name} (UUID: {uuid})".format_map(card) for card in cards]
    elif options.query_gpu:
        lines = _query(cards, options.query_gpu, options.format)
    elif options.query_compute_apps:
        rows = [card | process for card in cards for process in card["processes"]]
        lines = _query(rows, options.query_compute_apps, options.format)
    else:
        lines = _overview(cards)
    sys.stdout.writelines(f"{line}\n" for line in lines)
    return 0


if __name__ == "__main__":
    sys.exit(main())
