"""Asks the driver and torch about this machine's GPUs, and prints their answers as JSON.

cards.py runs this file in a process of its own, with the major version of torch's CUDA as its
argument. It imports nothing of memkit, and makes no context on any card.
"""

import ctypes
import json
import sys
import uuid
import warnings
from typing import Any

_NVML_MIG_ENABLED = 1


def survey(needed_major: int) -> dict[str, Any]:
    """The fields of a `card_problems.Survey`."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return {}
    version = ctypes.c_int()
    if status := driver.cuDriverGetVersion(ctypes.byref(version)):
        return {"driver_status": status}
    found: dict[str, Any] = {"driver_cuda": version.value}
    if version.value // 1000 < needed_major:
        return found  # before the slow import of torch
    try:
        return found | _ask_torch(driver)
    except Exception as error:
        return found | {
            "torch_error": str(error).strip().partition("\n")[0] or type(error).__name__,
            "driver_status": driver.cuInit(0) if hasattr(driver, "cuInit") else 0,
            "has_mig_mode": _has_mig_mode(),
        }


def _ask_torch(driver: ctypes.CDLL) -> dict[str, Any]:
    import torch

    warnings.simplefilter("ignore")
    # Until CUDA has started, torch counts with NVML, which lists cards that MIG hides from CUDA.
    torch.cuda.init()
    cards = []
    for index in range(torch.cuda.device_count()):
        card: Any = torch.cuda.get_device_properties(index)  # its stub lacks some fields
        is_a_slice = " MIG " in card.name
        cards.append(
            {
                "name": card.name,
                "uuid": (is_a_slice and _slice_uuid(driver, index)) or str(card.uuid),
                "is_mig_slice": is_a_slice,
                "major": card.major,
                "minor": card.minor,
                "memory": card.total_memory,
                "multiprocessors": card.multi_processor_count,
                "threads": card.max_threads_per_multi_processor,
                "shared_memory": card.shared_memory_per_multiprocessor,
                "shared_memory_per_block": card.shared_memory_per_block_optin,
                "l2_cache": card.L2_cache_size,
            }
        )
    return {"cards": cards, "kernels": torch.cuda.get_arch_list()}


def _slice_uuid(driver: ctypes.CDLL, index: int) -> str | None:
    """This call is documented to name the slice, and not the card that it is part of."""
    device, name = ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid_v2(name, device):
        return None
    return str(uuid.UUID(bytes=name.raw))


def _has_mig_mode() -> bool:
    """Whether it is on for any card. False also where NVML is absent, or refuses to say."""
    count, card = ctypes.c_uint(), ctypes.c_void_p()
    mode, pending = ctypes.c_uint(), ctypes.c_uint()
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            return False
        return any(
            not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(card))
            and not nvml.nvmlDeviceGetMigMode(card, ctypes.byref(mode), ctypes.byref(pending))
            and mode.value == _NVML_MIG_ENABLED
            for index in range(count.value)
        )
    except (OSError, AttributeError):
        return False


if __name__ == "__main__":
    print("\n" + json.dumps(survey(int(sys.argv[1]))))
