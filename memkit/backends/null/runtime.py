"""Python's handle on the C library. It exists only in a process that has the library preloaded."""

import ctypes
import enum
import os
from collections.abc import Callable

from memkit.catalog.gpus import GpuProfile
from memkit.common.sizes import KIB

PROFILE_VARIABLE = "MEMKIT_NULL_DEVICE"
CARD_VARIABLE = "MEMKIT_NULL_CARD"  # the same card for NVML, which can be asked without torch
STAND_INS_VARIABLE = "MEMKIT_STAND_INS"  # csrc/weight_files.c opens them
COUNT_VARIABLE = "MEMKIT_NULL_COUNT"  # the node has at least so many such cards
OWNER_VARIABLE = "MEMKIT_NULL_OWNER"  # the one process that may allocate on them
FOLDER_VARIABLE = "MEMKIT_NULL_FOLDER"  # that of the library


class Note(enum.IntEnum):
    """Keep in step with `enum note` in csrc/null.h."""

    UNKNOWN_CALL = 0
    WORKSPACE = 1
    NATIVE_READ = 2
    TIMED_ENGINE = 3
    MADE_UP_SHAPE = 4
    STAND_IN_FILE = 5
    STATIC_RUNTIME = 6


def describe_card(gpu: GpuProfile, binary: int) -> str:
    """The value of PROFILE_VARIABLE, in the order of `read_profile` in csrc/device.c."""
    limits = gpu.architecture
    fields = (
        *(gpu.sm, binary, gpu.multiprocessors, limits.threads, limits.blocks),
        *(limits.shared_per_block_kib * KIB, limits.shared_kib * KIB, gpu.l2_cache),
        *(gpu.memory, gpu.context, int(bool(gpu.rates and gpu.rates.peer_bandwidth))),
        *(gpu.rates.memory_bandwidth if gpu.rates else 0, gpu.name),
    )
    return " ".join(map(str, fields))


def describe_for_nvml(gpu: GpuProfile) -> str:
    return f"{gpu.sm} {gpu.memory} {gpu.name}"


def provide_cards(count: int) -> None:
    """For this process, and for those that it starts."""
    if count > int(os.environ.get(COUNT_VARIABLE, 1)):
        os.environ[COUNT_VARIABLE] = str(count)


def take_the_cards() -> None:
    os.environ[OWNER_VARIABLE] = str(os.getpid())


class Runtime:
    def __init__(self) -> None:
        # PyDLL keeps the GIL, which makes these short calls cheaper.
        library = self._library = ctypes.PyDLL(None)
        if not hasattr(library, "memkit_null_certainty"):
            raise RuntimeError(
                "the null device was not preloaded; is its cache on a noexec file system? "
                "Set MEMKIT_CACHE_DIR to another folder"
            )
        pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64
        self.certainty = self._function("certainty", ctypes.c_int, pointer, size)
        self.set_certainty = self._function("set_certainty", None, pointer, size, ctypes.c_int)
        self.recipe = self._function("recipe", integer, pointer, size)
        self.set_recipe = self._function("set_recipe", None, pointer, size, integer)
        self._live_recipes = self._function("live_recipes", size, pointer, size)
        self.has_room = self._function("has_room", ctypes.c_int, size)
        self.preset_read = self._function("preset_read", integer, integer)
        self.enter_operator = self._function("enter_operator", None, ctypes.c_int)
        self.enter_own_work = self._function("enter_own_work", None, ctypes.c_int)
        self.count_host = self._function("count_host", None, integer)
        self.restart_host_peak = self._function("restart_host_peak", None)
        self.is_zero = self._function("is_zero", ctypes.c_int, pointer, size)
        self.is_left_out = self._function("is_left_out", ctypes.c_int, pointer, size)
        self.mark_left_out = self._function("mark_left_out", None, pointer, size)
        self.adopt_static_runtimes = self._function("adopt_static_runtimes", None)
        self.end_events = self._function("end_events", None)
        self.has_ended = self._function("has_ended", ctypes.c_int, pointer)
        self.log_waits = self._function("log_waits", None, pointer)
        self.log_line = self._function("log_line", None, ctypes.c_char_p, size, integer, integer)
        self.plan_jump = self._function("plan_jump", None, ctypes.c_uint64, pointer)
        self.jump = self._function("jump", None, pointer, pointer)
        self.make_zero = self._function("make_zero", ctypes.c_int, pointer, size)

    def counter(self, name: str) -> int:
        return ctypes.c_size_t.in_dll(self._library, f"memkit_null_{name}").value

    def live_recipes(self) -> list[int]:
        numbers = (ctypes.c_int64 * self._live_recipes(None, 0))()
        return numbers[: self._live_recipes(numbers, len(numbers))]

    def take_allocation_log(self) -> list[int] | None:
        """The addresses that torch has allocated since the last call. None if they are too many."""
        counter = ctypes.c_size_t.in_dll(self._library, "memkit_null_log_length")
        length, counter.value = counter.value, 0
        if length > self.counter("log_capacity"):
            return None
        return (ctypes.c_size_t * length).in_dll(self._library, "memkit_null_log")[:]

    def listen(self, listener: Callable[[Note, str, int, int], None]) -> None:
        """It gets the arguments of `null_note_sizes` in csrc/null.h."""
        size = ctypes.c_size_t
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, size, size)
        # Kept on the object, since ctypes frees a callback that nothing refers to.
        self._listener = signature(
            lambda kind, call, *sizes: listener(Note(kind), os.fsdecode(call), *sizes)
        )
        self._library.memkit_null_listen(self._listener)

    def set_cudnn_trial(self, passes: Callable[[int], bool]) -> None:
        """It gets cuDNN's version at cuDNN's first use, and says whether to ask that for sizes."""
        self._cudnn_trial = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_size_t)(passes)
        self._library.memkit_null_set_cudnn_trial(self._cudnn_trial)

    def _function(self, name: str, result: type | None, *arguments: type) -> Callable[..., int]:
        function: ctypes._NamedFuncPointer = getattr(self._library, f"memkit_null_{name}")
        function.restype, function.argtypes = result, arguments
        return function
