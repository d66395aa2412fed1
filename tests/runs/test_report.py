import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from sample_runs import bench, stored_run, verdict

from kernelagent.errors import UsageError
from kernelagent.runs.exchange import Request
from kernelagent.runs.record import Attempt, SweepPoint
from kernelagent.runs.report.page import render_report, write_report
from kernelagent.runs.wording import outcome
from kernelagent.schema.preparation import ListedSize, Span
from kernelagent.schema.profile import Floor, Kernel, Operator, Profile, Rates, Trace
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import SizeTiming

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
    floors: all("svg .floor").map(middle),
    winner: page.querySelector("circle.winner").parentNode.getAttribute("href"),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
};
</script>"""


def profile(floor_ms, name="addmm"):
    operators = [
        Operator(name=name, arguments=f"float32[64, 64], {name}", calls=2, ms=1.5, flops=3 * 10**9, bytes=10**6),
        Operator(name="relu", arguments="float32[64, 64]", calls=1, ms=0.5, flops=0, bytes=10**9),
    ]
    floor = Floor(bytes=1 << 20, flops=10**9, memory_ms=floor_ms, compute_ms=floor_ms / 2, call_ms=0)
    rates = Rates(bytes_per_second=4e12, flops={"float32": 5e13, name: 4e14}, call_ms=0, cache_bytes=50 << 20)
    return Profile(operators=operators, calls=3, busy_ms=2, floor=floor, rates=rates)


def full_run(name="gemm"):
    """With all that an old run lacks. The winner is a tuned attempt, slower at one of two sizes."""
    sizes = [
        ListedSize(size={name: n}, baselines_ms={"eager": n}, profile=profile(ms, name))
        for n, ms in ((1, 1.0), (64, 0.0625))
    ]
    on = bench("cuda", sizes=sizes, spans={name: Span(low=1, high=64)}, profile=sizes[1].profile)
    run = stored_run("run", 1.2, on=on, stop="waiting")
    kernel = Kernel(name=name, calls=1, ms=0.3, own=True, grid=[8, 2], block=[256], registers=40, metrics={name: 81})
    run.bench.trace = Trace(kernels=[Kernel(name=f"library {name}", calls=2, ms=1)], launches=2, busy_ms=1)
    run.attempts[0].trace = Trace(kernels=[kernel], launches=1, busy_ms=0.4, size={name: 64}, notes=[name])
    run.attempts[0].variants = [SweepPoint(constants={"BLOCK": name}, verdict=verdict("wrong"))]
    timed = [
        SizeTiming(size=each.size, **dict(verdict(speedup))) for each, speedup in zip(sizes, (0.5, 8), strict=True)
    ]
    best = verdict(2.0).model_copy(update={"sizes": timed, "extra_bytes": 3 << 20})
    run.attempts += [
        Attempt(number=2, round=1, goal="tune", parent="001", constants={"BLOCK": name}, code="2", verdict=best),
        Attempt(number=3, round=1, goal="given", code="3", verdict=verdict("wrong")),
        Attempt(number=4, round=2, goal="first", request=Request(id="004", number=2, messages=[])),
    ]
    return run


def text_of(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def test_the_profile_the_floor_the_sizes_and_the_state_of_the_search():
    text = text_of(render_report(full_run()))
    for expected in [
        "4 TB/s from memory; matmuls at 50 TFLOP/s in float32",
        "Floor 0.250 ms; the winner runs at 25% of",
        "floor, 8x",
        "gemm float32[64, 64], gemm 2 1.50 ms 75% 2 TFLOP/s",
        "library gemm 2 1.00 ms 100%",
        "gemm own 1 0.300 ms 75% 8x2 of 256 40 registers gemm 81%",
        "The winner is slower than PyTorch at gemm=1.",
        "(0.48 to 0.52): slower 25% gemm=64 0.250 ms 2.00 ms 2.00 ms 8.00x over eager PyTorch (7.98 to 8.02) 25%",
        "between calls: 3 MiB",
        "waiting for replies. Pending requests 004",
        "002 tune 001: BLOCK=gemm ok",
        "003 given wrong",
        "Tuning BLOCK=gemm: wrong",
    ]:
        assert expected in text


def test_a_far_floor_is_named_and_a_run_without_one_says_nothing_of_it():
    page = render_report(stored_run("far", 2.0, on=bench(profile=profile(0.02))))
    assert "floor, 100x" in page and 'class="floor"' not in page
    assert "floor" not in text_of(render_report(stored_run("old", 2.0)).partition("<body>")[2]).lower()


def test_names_in_profiles_and_traces_stay_text():
    page = render_report(full_run(HOSTILE + "\u202e"))
    assert not re.search("<script|<img|\u202e", page)
    assert f"library {HOSTILE}" in html.unescape(page)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome on the PATH")
def test_in_a_browser(tmp_path):
    task = Task(filename="<b>.py", source=f"# {HOSTILE}\n")
    on = bench(notes=[HOSTILE], profile=profile(0.4, HOSTILE))
    write_report(stored_run("run", "wrong", 0.5, 3.0, task=task, text=HOSTILE, on=on))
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
    assert (eager - found["floors"][0]) / (eager - faster) == pytest.approx((5.0 - 1) / (3.0 - 1), rel=0.05)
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


def test_a_profile_of_format_1_with_a_negative_rate_is_left_out():
    spoilt = profile(1.0)
    spoilt.floor.memory_ms, spoilt.rates = -9.0, spoilt.rates.model_copy(update={"bytes_per_second": -1e12})
    known = bench("cuda")
    known.preparation.profile = spoilt
    run = stored_run("run", 2.0, on=known, format=1)
    assert run.preparation.profile is None and "PyTorch was beaten" in render_report(run)


def test_the_headline_names_its_baseline_and_has_tf32_beside_it():
    run = stored_run("run", 2.0)
    best = run.best.result
    best.graph_ms, best.speedup.tf32, best.timing.baseline, best.timing.restrided = 0.5, 0.75, "compile+graph", True
    best.timing.baselines_ms |= {"compile": 1.5, "compile+graph": 1.0, "eager+tf32+graph": 0.375}
    headline, times, strides, *_ = outcome(run)
    assert "2.00x over torch.compile in a CUDA graph (1.98 to 2.02), 0.75x with TF32 allowed" in headline
    assert "1.00 ms (0.500 ms in a graph)" in times and "eager PyTorch with TF32 in a CUDA graph 0.375 ms" in times
    assert "copy" in strides
