"""A forward that writes to a cache: one among its inputs, or the module's own."""

import pytest
from trials import assert_verdict, candidate, judge, task

GIVEN = {"arguments": "x, cache, length"}
WRITE = "at = torch.arange(3, device=x.device) + length\nlength.add_(3)\ncache.index_copy_(0, at, x * 3)\n"
READ = "return x + cache[at - 1]"
STATIC = task(
    WRITE + READ,
    "torch.randn(3, 16).bfloat16(), torch.randn(2000, 16).bfloat16(), torch.randint(1998, ())",
    top="SKIP_VARIANTS = ['signed', 'large', 'ties']",
    **GIVEN,
)
OWN = {"init": "for name, value in (('cache', torch.zeros(64, 16)), ('length', torch.tensor(0))):\n"
       "    self.register_buffer(name, value, persistent=False)"}  # fmt: skip
APPEND = "self.cache[self.length[None]] = x\nself.length += 1\nreturn x + 1, self.cache"
GROWING = task(APPEND, "torch.randn(1, 16)", top="SKIP_VARIANTS = ['signed', 'large', 'ties']", **OWN)


@pytest.mark.parametrize(
    ("fault", "status", "mentions"),
    [
        ("", "ok", ""),
        ("cache[at[2]] *= 1.04", "wrong", "input tensor 1 after the call has a relative error"),
        ("cache[at[0] - 9, 5] *= 1.01", "wrong", "places that the reference leaves alone"),
        ("cache[-1] = torch.where(length == 2000, 0, cache[-1])", "wrong", "within [1997:2000, 0:16]"),
        ("length -= (length == 3).long()", "wrong", "input tensor 2 after the call differs"),
    ],
)
def test_a_few_rows_among_thousands_are_judged_from_first_to_last(either, fault, status, mentions):
    assert_verdict(judge(either, STATIC, f"ext.touch()\n{WRITE}{fault}\n{READ}", **GIVEN), status, mentions)


def test_only_the_written_rows_count_for_the_floor_and_no_trace_runs_past_the_end(either):
    full = task(WRITE + READ, "torch.randn(3, 16), torch.randn(2000, 16), torch.tensor(1997)", **GIVEN)
    preparation = either.prepare(full)
    assert preparation.written_inputs == ["inputs[1]", "inputs[2]"]
    assert preparation.profile.floor.bytes < 2000
    source = candidate(f"ext.touch()\n{WRITE}{READ}", kind=either.machine.kind, **GIVEN)
    assert either.trace(full, source).kernels
    either.release(full)


@pytest.mark.parametrize(
    ("forward", "status", "mentions"),
    [
        (APPEND, "ok", ""),
        (APPEND.replace("+= 1", "+= self.length < 63"), "wrong", "self.length after the call"),
        ("self.cache.zero_()\n" + APPEND, "wrong", "self.cache after the call has changed"),
    ],
)
def test_a_modules_own_cache_is_judged_and_restored(either, forward, status, mentions):
    assert either.prepare(GROWING).written == ["cache", "length"]
    assert_verdict(judge(either, GROWING, "ext.touch()\n" + forward, **OWN), status, mentions)
