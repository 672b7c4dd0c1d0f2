"""Timers, peak memory, and the machine description that is reported with each timing."""

from __future__ import annotations

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from utl.encoders.linear import select_matmul_backend

Measurements = dict[str, float]
Workload = Callable[[], object]


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and its terminated children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


CLOCKS = {"wall": time.perf_counter, "cpu": get_cpu_seconds}
clock = "wall"


def _read_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return CLOCKS[clock]()


def time_once(workload: Workload) -> float:
    """Return the seconds of one call, without warm-up. Intended for long workloads."""
    start = _read_clock()
    workload()
    return _read_clock() - start


def time_median(workload: Workload, repeat_count: int) -> float:
    """Return the median seconds of `repeat_count` calls, after one warm-up call."""
    workload()
    return statistics.median(time_once(workload) for _ in range(repeat_count))


def time_interleaved(workloads: Mapping[str, Workload], round_count: int) -> Measurements:
    """Return median seconds per warmed-up workload, interleaved to equalize the system load."""
    times = [
        {name: time_once(workload) for name, workload in workloads.items()}
        for _ in range(round_count)
    ]
    return {
        name: statistics.median(round_seconds[name] for round_seconds in times)
        for name in workloads
    }


def get_peak_gigabytes(status_path: Path = Path("/proc/self/status")) -> float:
    """Return the peak resident memory in GB from a Linux status file, or NaN if it is missing."""
    peak = re.search(r"VmHWM:\s*(\d+)", status_path.read_text()) if status_path.exists() else None
    return int(peak[1]) * 1024 / 1e9 if peak else float("nan")


def describe_machine(device: str = "cpu") -> str:
    if device.startswith("cuda"):
        return f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{name[1] if name else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, PyTorch {torch.__version__}, "
        f"{select_matmul_backend(torch.device('cpu'))} matmuls, {clock} time"
    )
