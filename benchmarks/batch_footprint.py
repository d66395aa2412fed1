"""The memory, open files and processes of a small batch and of a large one, in one run.

python benchmarks/batch_footprint.py [--device cpu] [--tasks 20 200]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from batch_workloads import command, require_all_ok, tiny_reply, write_replies, write_tiny_tasks

from kernelagent.sandbox.devices.gpus import choose
from kernelagent.sandbox.isolation.confinement.watchdog import children


def family(pid: int) -> list[int]:
    return [pid, *(member for child in children(pid) for member in family(child))]


def footprint(main: int) -> Counter:
    """Memory is the proportional set size, so pages that forked processes share count once."""
    now: Counter = Counter()
    for pid in family(main):
        with suppress(OSError, IndexError):  # It has just ended.
            mib = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
            files = len(list(Path(f"/proc/{pid}/fd").iterdir()))
            now.update({"MiB": mib, "open files": files, "processes": 1})
            if pid == main:
                now.update({"MiB of the main process": mib, "open files of the main process": files})
    return now


def samples(folder: Path, count: int, device: str) -> list[Counter]:
    tasks, output = write_tiny_tasks(folder / f"tasks{count}", count), folder / "result.json"
    options = ["--replies", folder / "replies", "--attempts", 1, "--device", device, "--baseline", "eager"]
    taken, start = [], time.monotonic()
    with output.open("w") as out, (folder / "log").open("w") as log:
        arguments = command("batch", tasks, *options, "--run-dir", folder / f"run{count}")
        with subprocess.Popen(arguments, stdout=out, stderr=log) as batch:
            while batch.poll() is None:
                taken.append(footprint(batch.pid))
                time.sleep(0.25)
    assert batch.returncode == 0, (folder / "log").read_text()
    require_all_ok(json.loads(output.read_text()), 1)
    print(f"a batch of {count}: {time.monotonic() - start:.0f} s", flush=True)
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tasks", type=int, nargs=2, default=[20, 200])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_replies(Path(name, "replies"), [tiny_reply("cuda" if choose(options.device) else "cpu")])
        samples(Path(name), 1, options.device)  # So that no compiler is counted against the small batch.
        small, large = (samples(Path(name), count, options.device) for count in options.tasks)
    # A peak over more samples is higher by chance alone. A leak shows in the medians, from quarter to quarter.
    quarters = [large[len(large) * part // 4 : len(large) * (part + 1) // 4] for part in range(4)]
    print("median (peak) in the small batch, then in each quarter of the large one")
    for figure in small[len(small) // 2]:
        values = [[sample[figure] for sample in stretch] for stretch in (small, *quarters)]
        print(f"{figure}: " + ", ".join(f"{statistics.median(each):.0f} ({max(each):.0f})" for each in values))


if __name__ == "__main__":
    main()
