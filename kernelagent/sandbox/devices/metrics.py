"""The few Nsight Compute metrics that say what limits a kernel. A model does worse when it is shown them all."""

import csv
import math
import re
from contextlib import suppress

_DURATION = "gpu__time_duration.sum"
METRICS = {
    _DURATION: "",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "DRAM throughput",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "compute throughput",
    "l1tex__throughput.avg.pct_of_peak_sustained_elapsed": "L1 and shared memory throughput",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "achieved occupancy",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor pipe",
    "lts__t_sector_hit_rate.pct": "L2 hit rate",
}


def options(symbols: list[str]) -> list[str]:
    """For `ncu`, to read the metrics of these kernels."""
    return [
        *("--clock-control", "none"),  # By default it would lock the card's clocks.
        *("--profile-from-start", "off", "--launch-count", "8", "--metrics", ",".join(METRICS)),
        *("--kernel-name-base", "mangled", "--kernel-name", f"regex:^({'|'.join(map(re.escape, symbols))})$"),
        *("--csv", "--page", "raw", "--print-kernel-base", "mangled", "--print-units", "base"),
    ]


def read_log(log: str) -> dict[str, dict[str, float]]:
    """For each kernel's symbol, the metrics of its longest launch."""
    rows = csv.DictReader(line for line in log.splitlines() if line.startswith('"'))
    launches = [(row["Kernel Name"], _numbers(row)) for row in rows if row.get("Kernel Name")]
    launches.sort(key=lambda launch: launch[1].get("", 0))
    return {symbol: {name: value for name, value in found.items() if name} for symbol, found in launches}


def first_error(log: str) -> str:
    error = re.search(r"^==ERROR== *(.+)", log, re.MULTILINE)
    return error[1] if error else "it reported no kernel"


def _numbers(row: dict[str, str]) -> dict[str, float]:
    found = {}
    for metric, name in METRICS.items():
        with suppress(ValueError):  # "n/a"
            if math.isfinite(value := float((row.get(metric) or "").replace(",", ""))):
                found[name] = value
    return found
