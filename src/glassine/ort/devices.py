"""Descriptions of devices and their memory. The only device is the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glassine.ort.enums import OrtAllocatorType, OrtDeviceMemoryType, OrtMemoryInfoDeviceType, OrtMemType
from glassine.ort.errors import error


def require_cpu(device_type: str) -> None:
    """Refuse memory on any other device."""
    if str(device_type).lower() != "cpu":
        raise error(RuntimeError, f'glassine has no device "{device_type}"; use "cpu"')


@dataclass(frozen=True)
class OrtDevice:
    """The CPU."""

    _number: int = 0
    _vendor: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """Return the device of this name, which must be "cpu"."""
        require_cpu(ort_device_name)
        return OrtDevice(device_id, max(vendor_id, 0))

    def device_id(self) -> int:
        """Return the device's number."""
        return self._number

    def device_vendor_id(self) -> int:
        """Return its maker's number."""
        return self._vendor

    def device_type(self) -> int:
        """Return the number that means a CPU."""
        return OrtMemoryInfoDeviceType.CPU

    def device_mem_type(self) -> int:
        """Return the number that means ordinary memory."""
        return OrtDeviceMemoryType.DEFAULT


@dataclass(frozen=True)
class OrtMemoryInfo:
    """A description of CPU memory."""

    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_ARENA_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0

    def __post_init__(self) -> None:
        require_cpu(self.name)

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> OrtMemoryInfo:
        """Describe memory by its kind of device, which must be the CPU."""
        require_cpu(device_type.name)
        return OrtMemoryInfo("Cpu", allocator_type, device_id, OrtMemType.DEFAULT, device_mem_type, vendor_id)


class OrtArenaCfg:
    """The settings of an arena: one dict of them, or the first four in order. They are stored, with no effect."""

    max_mem = 0
    arena_extend_strategy = initial_chunk_size_bytes = max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = max_power_of_two_extend_bytes = -1

    def __init__(self, *given: Any) -> None:
        in_order = ("max_mem", "arena_extend_strategy", "initial_chunk_size_bytes", "max_dead_bytes_per_chunk")
        is_dict = len(given) == 1 and isinstance(given[0], Mapping)
        if not is_dict and len(given) != len(in_order):
            raise error(TypeError, "OrtArenaCfg takes a dict, or " + ", ".join(in_order))
        for name, value in given[0].items() if is_dict else zip(in_order, given):
            if not hasattr(self, name):
                raise error(RuntimeError, f'an arena has no setting "{name}"')
            setattr(self, name, value)


def create_and_register_allocator(memory_info: Any, arena: Any) -> None:
    """Do nothing: each model plans its own arena."""


def create_and_register_allocator_v2(provider: str, memory_info: Any, options: Any, arena: Any) -> None:
    """Do nothing: each model plans its own arena."""
