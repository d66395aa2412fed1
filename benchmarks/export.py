"""Does a run's export match the reference, and keep the run's speed-up, for a user without kernelagent?

    python benchmarks/export.py RUN

It runs the task and the candidate outside the sandbox, as a user does, so give it only a run of your own.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from kernelagent.agent.evaluators import evaluator_for
from kernelagent.agent.options import Target
from kernelagent.export.rendering import render_module
from kernelagent.export.writing import export
from kernelagent.runs.catalog import find_run
from kernelagent.runs.store import read_run
from kernelagent.sandbox.devices import gpus as devices
from kernelagent.sandbox.devices.lease import lease

ALLOWED_LOSS = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    run = read_run(find_run(parser.parse_args().run))
    with tempfile.TemporaryDirectory() as folder:
        # A draft has the same extension, so the user's build can go on beside that of the export's check.
        Path(folder, "draft.py").write_text(render_module(run, run.best, run.bench))
        task = run.folder.absolute() / "task" / run.task.filename
        user = Path(__file__).absolute().with_name("export_user.py")
        command = [sys.executable, "-I", "-B", str(user), str(task), run.settings.model_dump_json()]
        with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
            exported = export(run, Path(folder, "fast.py"), open_evaluator=lambda: evaluator_for(run, Target()))
            assert "ready\n" in child.stdout, "the user's program failed"
            gpu = devices.choose(run.machine.kind)
            with lease(gpu.uuid if gpu else "cpu", threading.Event()):
                print("go", file=child.stdin)
                child.stdin.close()
                measured = json.loads(child.stdout.readlines()[-1])
    recorded = run.attempt(exported.attempt).result
    kept = measured["speedup"] / recorded.speedup.eager
    # Export and reference may each be that far from the truth.
    allowed = 2 * recorded.accuracy.allowed if recorded.accuracy else 0
    print(f"{run.task.filename}, attempt {exported.attempt}, on {run.machine.name}")
    for case, error in measured["errors"].items():
        print(f"relative L2 distance from the reference, {case}: {error:.1e} (allowed {allowed:.1e})")
    print(f"speed-up over eager in the run:            {recorded.speedup.eager:.3f}x, {recorded.time_ms:.4f} ms")
    print(f"                    in the export's check: {exported.verdict.speedup.eager:.3f}x")
    print(f"                    for the user:          {measured['speedup']:.3f}x, {measured['ms']:.4f} ms")
    print(f"kept: {kept:.1%} of the run's (target {1 - ALLOWED_LOSS:.0%})")
    print(f"beside the bare candidate: {measured['over_bare']:.3f}x its time, {measured['extra_us']:+.1f} us a call")
    return int(kept < 1 - ALLOWED_LOSS or not all(error <= allowed for error in measured["errors"].values()))


if __name__ == "__main__":
    sys.exit(main())
