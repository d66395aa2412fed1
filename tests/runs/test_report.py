import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from sample_runs import bench, stored_run

from kernelagent.errors import UsageError
from kernelagent.runs.report.page import render_report, write_report
from kernelagent.runs.wording import outcome
from kernelagent.tasks.task import Task

HOSTILE = "</pre></title><script>document.title='taken'</script><img src=x onerror=alert(1)>\"'{{ 7 * 7 }}"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)

# The report allows no script of its own, so a page around it does the looking.
INSPECTOR = """<iframe src="run/report.html" width="1000" height="800"></iframe><pre id="found"></pre><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const middle = mark => mark.getBoundingClientRect().y + mark.getBoundingClientRect().height / 2;
  const fold = page.querySelector("#attempt-002 details:not([open])");
  fold.querySelector("summary").click();
  found.textContent = JSON.stringify({
    title: page.title, text: page.body.innerText, opened: fold.innerText,
    foreign: all("script, img, link, [src]").length, fetched: frames[0].performance.getEntriesByType("resource").length,
    points: all("svg circle").map(middle), baselines: all("svg .baseline").map(middle), crosses: all(".failed").length,
    winner: page.querySelector("circle.winner").parentNode.getAttribute("href"),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
};
</script>"""


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome on the PATH")
def test_in_a_browser(tmp_path):
    task = Task(filename="<b>.py", source=f"# {HOSTILE}\n")
    write_report(stored_run("run", "wrong", 0.5, 3.0, task=task, text=HOSTILE, on=bench(notes=[HOSTILE])))
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom" + " --no-sandbox" * (
        not os.geteuid()
    )
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path}/profile", (tmp_path / "inspector.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    found = json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.DOTALL)[1]))

    assert found["title"] == "<b>: kernelagent report"
    assert (found["foreign"], found["fetched"], found["overflows"]) == (0, 0, False)
    for expected in [HOSTILE, "PyTorch was beaten: 3.00x over eager PyTorch (2.98 to 3.02)", "300 tokens in", "$0.75"]:
        assert expected in found["text"]
    assert "-# Idea: number 1\n+# Idea: number 2" in found["opened"]
    (slower, faster), (eager,) = found["points"], found["baselines"]
    assert (eager - faster) / (slower - eager) == pytest.approx((3.0 - 1) / (1 - 0.5), rel=0.05)
    assert (found["winner"], found["crosses"]) == ("#attempt-003", 1)


def test_hostile_text_is_escaped():
    page = render_report(stored_run("run", "wrong", 2.0, text=HOSTILE, task=Task(filename="t.py", source=HOSTILE)))
    assert not re.search("<script|<img", page)
    assert HOSTILE in html.unescape(page)


@pytest.mark.parametrize(("outcomes", "says"), [([], "Nothing was judged"), (["no_code"], "No candidate was correct")])
def test_a_run_with_no_winner(outcomes, says):
    assert says in render_report(stored_run("run", *outcomes))


def test_only_a_report_is_overwritten():
    run = stored_run("run", 2.0)
    assert write_report(run, Path("page.html")) == write_report(run, Path("page.html"))
    Path("notes.html").write_text("mine")
    with pytest.raises(UsageError, match="not a report"):
        write_report(run, Path("notes.html"))
    assert Path("notes.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("speedup", "claim"),
    [(1.03, "PyTorch was beaten"), (1.01, "not beaten.*within noise"), (0.9, "not beaten.*slower")],
)
def test_pytorch_is_beaten_only_beyond_the_interval(speedup, claim):
    assert re.search(claim, outcome(stored_run("run", speedup))[0])


def test_tf32_alone_is_set_against_the_faster_baseline():
    lines = outcome(stored_run("run", 2.0, on=bench("cuda", compile_ms=1.0, tf32_ms=0.25)))
    assert re.search("TF32 alone.* 4.00x", " ".join(lines))
