"""The mock driver's counters, in a process that has it loaded."""

import ctypes
import os
from functools import cache

from tests.nullgpu.build import LIBRARY
from tests.nullgpu.cards import CARDS


class Counters(ctypes.Structure):
    """As in driver/state.h. The fields are live."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("launches", "waits", "captures", "copied_bytes", "sent_bytes"))


@cache
def counters():
    return Counters.in_dll(ctypes.CDLL(LIBRARY), "null_gpu_counters")


def card():
    return CARDS[os.environ["NULL_GPU_CARD"]]
