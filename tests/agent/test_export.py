import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest
from exporting import CANDIDATE, CPU, PREPARATION, TASK, correct, run_of

from kernelagent.errors import UsageError
from kernelagent.export.writing import NothingToExport, export
from kernelagent.runs.exchange import Reply
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.verdict import Verdict

OUTPUT = Path("fast.py")
WRONG = Verdict(status="wrong", message="It differs.")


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


@pytest.mark.parametrize("is_right", [True, False])
def test_a_fallback_on_the_users_tensors_gets_its_true_cause(is_right):
    def evaluate(task, source, seed, stock):
        if source.endswith("raise_on_fallback = True\n"):
            return Verdict(status="runtime_error", message="With the user's own weights it raises or crashes.")
        return WRONG if source == CANDIDATE and not is_right else correct()

    preparation = PREPARATION.model_copy(update={"user_weights": True})
    judge = SimpleNamespace(machine=CPU, machine_for=lambda _: CPU, autotune=lambda _: preparation, evaluate=evaluate)
    run, lend = run_of((CANDIDATE, correct())), lambda: contextlib.nullcontext(judge)
    if is_right:
        assert "own tensors the export runs the reference" in export(run, OUTPUT, open_evaluator=lend).warnings[0]
    else:
        with pytest.raises(NothingToExport, match=r"\(wrong\), so nothing was written. Try another --attempt"):
            export(run, OUTPUT, open_evaluator=lend)


def with_sizes(rows):
    source = TASK.source.replace("get_inputs()", "get_inputs(batch=2, seq=2)").replace("randn(4,", f"randn({rows},")
    return TASK.model_copy(update={"source": source + 'SIZES = [{"batch": 1, "seq": 2}, {"batch": 3, "seq": 20}]\n'})


@pytest.mark.parametrize(("rows", "has_gaps"), [("batch * seq", False), ("batch + seq // 2", True)])
def test_the_check_covers_the_range_and_warns_of_what_the_export_cannot_serve(evaluator, lend, rows, has_gaps):
    task = with_sizes(rows)
    run = run_of((CANDIDATE.replace("self.scratch.copy_(weight @ x.t())", "weight @ x.t()"), correct()), task=task)
    exported = export(run, OUTPUT, open_evaluator=lend)
    evaluator.release(task)
    assert len(exported.verdict.sizes) == 2 and "# Serves: batch 1 to 3, seq 2 to 20." in OUTPUT.read_text()
    assert any("runs the reference: inputs[0] has shape" in each for each in exported.warnings) == has_gaps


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
