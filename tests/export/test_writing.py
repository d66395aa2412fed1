import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
from exporting import ANY_SIZE, CANDIDATE, CPU, PACKS, SIZED, TASK, correct, run_of

from kernelagent.errors import UsageError
from kernelagent.export.writing import NothingToExport, export
from kernelagent.runs.exchange import Reply
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.verdict import Verdict

OUTPUT = Path("fast.py")
WRONG = Verdict(status="wrong", message="It differs.")
USE = """
import sys
sys.modules["kernelagent"] = None
import torch
from Fast_one import ModelNew
ModelNew.frozen = ModelNew.raise_on_fallback = True
model, x = ModelNew(16).eval().requires_grad_(False), torch.randn(4, 16)
torch.testing.assert_close(model(x, 2.0), torch.relu(model.linear(x) * 2))
"""


@pytest.fixture
def lend(evaluator):
    """The session's evaluator, which outlives the export that would close it."""

    return lambda: contextlib.nullcontext(evaluator)


def never():
    pytest.fail("no evaluator should be needed")


def test_the_export_of_the_best_passes_the_judge_whatever_the_run_claims_of_the_task(lend):
    run = run_of(("slower", correct(1.5)), (CANDIDATE, correct(3)), preparation=Preparation())
    exported = export(run, Path("new/fast.py"), open_evaluator=lend)
    assert (exported.attempt, exported.verdict.status, exported.verdict.build) == ("002", "ok", "stock")
    assert CANDIDATE in exported.path.read_text()
    assert list(Path("new").iterdir()) == [exported.path]


def test_an_edit_that_imports_our_header_is_exported_whole_and_stands_alone(lend):
    line = "from kernelagent.headers import HOPPER\n"
    run = run_of((CANDIDATE, correct(1.5)), (line + CANDIDATE, correct(3)))
    edit = f"<<<<<<< SEARCH\nimport torch\n=======\n{line}import torch\n>>>>>>> REPLACE"
    run.attempts[1].parent, run.attempts[1].reply = "001", Reply(text=edit)
    text = export(run, OUTPUT, open_evaluator=lend).path.read_text()
    assert "namespace hopper" in text and "from kernelagent" not in text


def test_another_attempt_plain_and_forced_warns_that_it_is_slower(lend):
    OUTPUT.write_text("old")
    run = run_of((CANDIDATE, correct(0.5)), ("faster", correct(3)))
    exported = export(run, OUTPUT, format="plain", attempt="1", force=True, open_evaluator=lend)
    assert OUTPUT.read_text() == CANDIDATE
    assert "no faster than PyTorch: 0.50x" in exported.warnings[0]


def test_an_export_that_fails_its_check_replaces_nothing(lend):
    OUTPUT.write_text("old")
    run = run_of((CANDIDATE.replace(" + bias", " - bias"), correct()))
    with pytest.raises(NothingToExport, match=r"failed its check \(wrong\)"):
        export(run, OUTPUT, force=True, open_evaluator=lend)
    assert OUTPUT.read_text() == "old"


def test_a_wheel_serves_with_no_compiler_and_frozen_weights_are_found_out_afresh(lend, tmp_path):
    exported = export(run_of((PACKS, correct())), Path("dist/Fast_one"), format="wheel", open_evaluator=lend)
    assert list(Path("dist").iterdir()) == [exported.path] and any("frozen=True" in x for x in exported.warnings)
    install = [
        "-m",
        "pip",
        "install",
        "-q",
        "--no-index",
        "--no-deps",
        "--no-compile",
        "--target",
        "site",
        exported.path,
    ]
    subprocess.run([sys.executable, *install], check=True)
    variables = {"PATH": "/nonexistent", "PYTHONPATH": "site", "TORCH_EXTENSIONS_DIR": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", USE], env=variables, check=True)
    with pytest.raises(UsageError, match="--force"):
        export(run_of((PACKS, correct())), Path("dist/Fast_one"), format="wheel", open_evaluator=never)


@pytest.mark.parametrize("name", ["fast.py", "my-kernel", "class", "json", "torch", "."])
def test_a_wheel_needs_a_name_that_can_be_imported(name):
    with pytest.raises(UsageError, match="DIR/NAME"):
        export(run_of((CANDIDATE, correct())), Path(name), format="wheel", open_evaluator=never)


def test_a_kernel_that_is_wrong_at_one_length_is_not_exported(evaluator, lend):
    task = TASK.model_copy(update={"source": SIZED["task"].source + 'SIZES = [{"rows": 2}, {"rows": 150}]\n'})
    code = ANY_SIZE.replace("+ bias", "+ bias + (len(x) == 107)")
    with pytest.raises(NothingToExport, match="rows=107"):
        export(run_of((code, correct()), task=task), OUTPUT, open_evaluator=lend)
    evaluator.release(task)
    assert not OUTPUT.exists()


def with_sizes(rows):
    source = TASK.source.replace("get_inputs()", "get_inputs(batch=2, seq=2)").replace("randn(4,", f"randn({rows},")
    return TASK.model_copy(update={"source": source + 'SIZES = [{"batch": 1, "seq": 2}, {"batch": 3, "seq": 20}]\n'})


@pytest.mark.parametrize(("rows", "has_gaps"), [("batch * seq", False), ("batch + seq // 2", True)])
def test_the_check_covers_the_range_and_warns_of_what_the_export_cannot_serve(evaluator, lend, rows, has_gaps):
    task = with_sizes(rows)
    run = run_of((ANY_SIZE, correct()), task=task)
    exported = export(run, OUTPUT, open_evaluator=lend)
    evaluator.release(task)
    assert len(exported.verdict.sizes) == 2 and "# Serves: batch 1 to 3, seq 2 to 20." in OUTPUT.read_text()
    assert any("runs the reference" in each and "inputs[0]" in each for each in exported.warnings) == has_gaps


@pytest.mark.parametrize(
    "code", [CANDIDATE.replace(" + bias", " - bias"), CANDIDATE[:-5], ""], ids=["edited", "truncated", "empty"]
)
def test_code_that_is_not_the_replys_is_refused(code):
    run = run_of((code, correct()))
    run.attempts[0].reply = Reply(text=f"```python\n{CANDIDATE}\n```")
    with pytest.raises(UsageError, match="not the code in its reply"):
        export(run, OUTPUT, open_evaluator=never)


def test_a_run_for_another_kind_of_device(lend):
    run = run_of((CANDIDATE, correct()), machine=CPU.model_copy(update={"kind": "cuda"}))
    with pytest.raises(UsageError, match="--device cuda"):
        export(run, OUTPUT, open_evaluator=lend)


@pytest.mark.parametrize(
    ("output", "words"), [("fast.py", "--force"), (".", "is a folder"), ("fast.py/inner.py", "not a writable folder")]
)
def test_a_bad_place_is_refused_before_any_work(output, words):
    OUTPUT.write_text(TASK.source)
    with pytest.raises(UsageError, match=words):
        export(run_of((CANDIDATE, correct())), Path(output), open_evaluator=never)
    assert OUTPUT.read_text() == TASK.source


def test_only_a_correct_candidate_is_exported():
    run = run_of((CANDIDATE, WRONG))
    with pytest.raises(NothingToExport, match="resume"):
        export(run, OUTPUT, open_evaluator=never)
    with pytest.raises(UsageError, match=r"001 \(wrong\)"):
        export(run, OUTPUT, attempt="001", open_evaluator=never)
