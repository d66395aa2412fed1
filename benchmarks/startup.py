"""How long `kernelagent --help` takes, beside a Python that does nothing and one that imports torch."""

import statistics
import subprocess
import sys
import time

COMMANDS = {
    "kernelagent --help": (["-m", "kernelagent", "--help"], 21),
    "python -c pass": (["-c", "pass"], 21),
    "import torch": (["-c", "import torch"], 3),
}


def seconds(arguments: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    medians = {
        name: statistics.median(seconds(arguments) for _ in range(runs)) for name, (arguments, runs) in COMMANDS.items()
    }
    for name, median in medians.items():
        print(f"{name:20} {median:6.3f} s  {median / medians['kernelagent --help']:6.2f} times --help")


if __name__ == "__main__":
    main()
