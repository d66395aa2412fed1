import pytest
from sample_runs import TASK, bench, stored_run

from kernelagent.agent.strategy import next_round, requests_for
from kernelagent.runs.store import read_run
from kernelagent.sandbox.settings import JudgeSettings
from kernelagent.tasks.task import Task


def prompts(run):
    (plan,) = next_round(run)
    return ["\n".join(message.content for message in request.messages) for request in requests_for(run, plan)]


def test_the_first_prompt_settles_what_a_model_would_have_to_guess():
    prompt = prompts(stored_run("run", on=bench("cuda", compile_ms=1.25)))[0]
    facts = [TASK.source.strip(), "eval mode", "Precision is strict", "state_dict", "cuBLAS", "compute capability 9.0"]
    facts += ["float32, shape [64, 64]", "takes 2 ms, and torch.compile 1.25 ms", "cuda_sources=", 'functions=["']
    assert [fact for fact in facts if fact not in prompt] == []


def test_the_terms_and_the_device_change_the_prompt():
    prompt = prompts(stored_run("run", settings=JudgeSettings(precision="reduced", mode="train")))[0]
    assert "train mode" in prompt and "Precision is reduced" in prompt and "C++" in prompt
    assert "cuda" not in prompt.lower()


def test_a_repair_shows_the_code_the_feedback_and_what_was_tried():
    run = stored_run("run", 1.5, "wrong", text="off by 0.25 ```")
    prompt = prompts(run)[0]
    assert f"````python\n{run.attempts[1].code}````" in prompt
    assert "- 001: number 1 -> 1.333 ms, 1.50x over eager" in prompt
    assert "````text\noff by 0.25 ```\n````" in prompt and "repaired" in prompt


def test_requests_follow_from_the_record_alone():
    run = stored_run("run", "wrong", 1.5)
    assert prompts(run) == prompts(read_run(run.folder.rename("moved")))


def test_our_own_failure_is_never_shown():
    run = stored_run("run", "wrong", 2.0)
    run.attempts[0].verdict = run.attempts[0].verdict.model_copy(update={"status": "harness_error", "message": "ours"})
    assert not any("harness_error" in prompt or ": ours" in prompt for prompt in prompts(run))


def test_the_size_does_not_grow_with_the_run():
    short, long = (prompts(stored_run(f"run{n}", *["wrong"] * n, text="long " * 4000))[0] for n in (12, 60))
    assert len(long) < len(short) + 20


def test_each_fallback_is_shorter_and_still_holds_the_task():
    task = Task(filename="t.py", source=TASK.source, helpers={"parts.py": "def helper(): ...\n"})
    versions = prompts(stored_run("run", "wrong", task=task, text="long " * 2000))
    assert len(versions[0]) > len(versions[1]) > len(versions[2])
    assert all(TASK.source.strip() in version for version in versions)
    assert "def helper" in versions[0]
    assert versions[2].endswith("Write `ModelNew`.")


@pytest.mark.parametrize(
    ("outcomes", "goal", "parent"),
    [
        ([], "first", None),
        (["no_code"], "first", None),
        (["build_error"], "repair", "001"),
        (["wrong", "no_code"], "repair", "001"),
        ([2.0, 1.0], "improve", "001"),
        ([2.0, "wrong"], "repair", "002"),
    ],
)
def test_what_is_asked_next(outcomes, goal, parent):
    (plan,) = next_round(stored_run("run", *outcomes))
    assert (plan.number, plan.goal, plan.parent) == (len(outcomes) + 1, goal, parent)


def test_an_idea_is_given_up_after_three_repairs():
    run = stored_run("run", 2.0, *["wrong"] * 4)
    for attempt in run.attempts[2:]:
        attempt.goal = "repair"
    assert (next_round(run)[0].goal, next_round(run)[0].parent) == ("improve", "001")
