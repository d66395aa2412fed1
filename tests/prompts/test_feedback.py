"""What a later request is told of the earlier attempts."""

import pytest
from sample_briefs import MATMUL, RELU, brief, missing, profile, text, timing, tried

from kernelagent.prompts.ledger import ledger_of
from kernelagent.schema.preparation import ListedSize
from kernelagent.schema.profile import Kernel, Trace
from kernelagent.schema.verdict import SizeTiming, Speedup


def refinement(*kernels, ms=1.0, verdict=None, size=None, known=None):
    trace = Trace(kernels=kernels, launches=len(kernels), busy_ms=sum(each.ms for each in kernels), size=size or {})
    parent = tried(1, ms, verdict, trace=trace)
    return text(brief(MATMUL, RELU, known=known, earlier=[parent], parent=parent, best="001")).partition("# Attempt")[2]


def own(**facts):
    usual = {"name": "fused", "calls": 1, "ms": 1, "own": True, "grid": [500, 2], "block": [256], "registers": 32}
    return Kernel(**usual | facts)


def test_a_refinement_is_told_where_its_time_goes():
    verdict = {"accuracy": {"error": 1e-5, "allowed": 5e-5, "truth": "float64"}, "extra_bytes": 4 * 10**8}
    assert not missing(
        refinement(own(ms=0.6), Kernel(name="nchwToNhwcKernel", calls=2, ms=0.2), verdict=verdict),
        "001, the best so far",
        "The floor is 50% of its time",
        "75%, 0.6 ms: `fused`, your own. 1000 blocks of 256 threads, with 32 registers",
        "idle for 0.19 ms, 19% of the call",
        "layout changes and pointwise passes take 0.2 ms",
        "1.0e-05, of 5.0e-05 allowed",
        "holds 400 MB",
    )


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"local_bytes": 48}, "48 bytes in slow local memory"),
        ({"grid": [32]}, "leaves 100 of 132 multiprocessors idle"),
        ({"registers": 121}, "Its registers leave room for 2 of its blocks on a multiprocessor, an occupancy of 25%"),
        ({"shared_bytes": 114 << 10}, "Its shared memory leaves room for 1 of its blocks"),
        ({"metrics": {"DRAM throughput": 91, "compute throughput": 20}}, "bound by memory"),
        ({"metrics": {"DRAM throughput": 30, "compute throughput": 88}}, "bound by its instructions"),
        ({"metrics": {"DRAM throughput": 30, "compute throughput": 20}}, "too few loads in flight"),
        (
            {"metrics": {"DRAM throughput": 30, "compute throughput": 50, "L1 and shared memory throughput": 95}},
            "bound by L1 and shared memory",
        ),
        ({"metrics": {"DRAM throughput": 21, "compute throughput": 92, "tensor pipe": 92}}, "by the tensor cores"),
        ({"metrics": {"tensor pipe": 12.4}}, "Nsight Compute: tensor pipe 12%."),
    ],
)
def test_a_limit_is_named_only_when_it_applies(facts, words):
    assert words in refinement(own(**facts))
    assert words not in refinement(own())


def test_kernels_come_in_order_and_each_is_held_against_its_own_work():
    code = "# Work: gemm, 300 MB, 15 GFLOP\n# Work: norm, 30 MB, 0 GFLOP\n# Work: gemm, 3 MB, 150 GFLOP\n"
    kernels = [own(name="gemm<2>", ms=0.5, place=2), own(name="gemm<1>", ms=0.3), own(name="copy", ms=0.2, place=1)]
    parent = tried(1, 1.0, code=code, trace=Trace(kernels=kernels, launches=3, busy_ms=1))
    first, second, third = text(brief(MATMUL, parent=parent)).partition("One call is busy")[2].split("\n")[1:4]
    assert "`gemm<1>`, your own. Its stated work needs 0.1 ms, so 0.2 ms is left" in first
    assert "`copy`" in second and "stated" not in second
    assert "`gemm<2>`, your own. Its stated work needs 0.49 ms, so 0.01 ms is left" in third


@pytest.mark.parametrize("launches", [1, 2])
def test_a_rival_design_is_shown_if_it_has_parts_to_take(launches):
    partner = tried(2, 1.2, trace=Trace(kernels=[own(name="theirs", calls=launches)], launches=launches, busy_ms=1))
    prompt = text(brief(MATMUL, parent=tried(1, 1.0), partner=partner))
    assert len(missing(prompt, partner.code, "`theirs`", "take it into 001")) == (0 if launches > 1 else 3)


def test_a_refinement_is_told_what_tuning_found():
    earlier = [tried(1, 2.0), tried(2, "wrong", parent="001", tuned="A=3"), tried(3, 1.5, parent="001", tuned="A=2")]
    told = "Tuning has tried:\n- as written: 2 ms\n- A=3: wrong\n- A=2: 1.5 ms\n"
    assert told in text(brief(MATMUL, earlier=earlier, parent=earlier[2]))
    assert "Tuning" not in refinement(own())


def test_a_sound_kernel_gets_no_complaints():
    assert not [word for word in ("idle", "occupancy", "fused away", "local memory") if word in refinement(own())]


def test_a_rewrite_is_measured_against_the_floor_of_memory():
    assert "The floor of memory traffic is 50% of its time" in refinement(ms=0.22)


def test_a_slowdown_at_one_size_is_shown_and_gaps_are_those_of_the_traced_size():
    listed = [ListedSize(size={"n": n}, baselines_ms={"eager": 4}, profile=profile(MATMUL)) for n in (1, 64)]
    timed = [
        SizeTiming(size={"n": n}, time_ms=ms, speedup=Speedup(), timing=timing(4 / ms)) for n, ms in ((1, 5), (64, 2))
    ]
    told = refinement(own(), verdict={"sizes": timed}, size={"n": 64}, known={"sizes": listed})
    assert not missing(told, "n=1: 5 ms, 0.80x over eager, floor 0.5 ms. That is a slowdown.", "idle for 0.99 ms, 50%")
    assert told.count("slowdown") == 1


def test_a_repair_shows_the_code_and_the_feedback_whatever_they_hold():
    parent = tried(1, "wrong", {"message": "off by 0.25 ```"}, code="s = '``` {{ 7 * 7 }}'\n")
    prompt = text(brief(RELU, earlier=[parent], parent=parent))
    assert not missing(prompt, f"````python\n{parent.code}````", "````text\noff by 0.25 ```\n````", "repaired")


def test_only_the_request_that_got_no_code_hears_of_it():
    good = tried(1, 2.0)
    earlier = [good, tried(2, "no_code", parent="001")]
    assert "gave no candidate. Fault 2." in text(brief(RELU, earlier=earlier, parent=good))
    assert "gave no candidate" not in text(brief(RELU, earlier=earlier))


def test_the_ledger_gives_lineage_and_folds_sweeps():
    earlier = [
        tried(1, "wrong", given=True),
        tried(2, 2.0, parent="001"),
        tried(3, 1.6, parent="002", tuned="TILE=2"),
        tried(4, "build_error", parent="002", tuned="TILE=8"),
        tried(5, 1.0, parent="003", tuned="ROWS=8"),
        tried(6, 4.0, parent="005"),
    ]
    assert ledger_of(brief(earlier=earlier, best="005"), 10) == [
        "001 (the user's): number 1 -> wrong: Fault 1.",
        "002 (repairs 001): number 2 -> 2 ms, 2.00x over eager; tuned as 005 (ROWS=8): 1 ms, 4.00x over eager. "
        "The best so far",
        "006 (from 005): number 6 -> 4 ms, 1.00x over eager",
    ]


def test_the_best_and_the_parent_never_drop_out_of_the_ledger():
    earlier = [tried(number, float(number)) for number in range(1, 30)]
    lines = ledger_of(brief(earlier=earlier, best="001", parent=earlier[4]), 4)
    assert [line[:3] for line in lines] == ["001", "005", "028", "029"]
