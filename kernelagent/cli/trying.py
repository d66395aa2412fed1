"""The commands that try a machine out."""

import sys

from kernelagent.cli import groups as g
from kernelagent.cli import options as o
from kernelagent.cli.endings import conclude, working
from kernelagent.errors import MachineError


def doctor(json: o.Json = False) -> None:
    """Say what this machine has and lacks."""
    with working(json) as progress:
        from kernelagent.agent.doctor import diagnose
        from kernelagent.cli.terminal import screen, views

        diagnosis = diagnose(progress)
    views.diagnosis(progress.screen, diagnosis)
    if json:
        screen.print_json(diagnosis)
    sys.exit(0 if diagnosis.ready else MachineError.exit_code)


def demo(where: g.OneDevice, baseline: o.Baseline = "eager", run_dir: o.RunDir = None, json: o.Json = False) -> None:
    """Run the real loop on stored replies; no key needed."""
    with working(json) as progress:
        from kernelagent.agent.demo import TASK, demo
        from kernelagent.cli.terminal import views

        run = demo(g.Judging(baseline=baseline).settings(), where.target(), run_dir, progress)
    status = conclude(run, where.target(), g.Writing().author(), progress, json)
    views.after_demo(progress.screen, TASK)
    sys.exit(status)
