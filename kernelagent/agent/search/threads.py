"""Runs a round's requests, or its candidates, side by side."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def side_by_side(
    work: Callable[[Item], Outcome], items: Iterable[Item], threads: int, then: Callable[[Item, Outcome], None]
) -> None:
    """Calls `then` in this thread as each item is done. One that fails is raised once the others are done."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="round")
    failures = []
    try:
        futures = {pool.submit(work, item): item for item in items}
        # One thread ends them in order, and so they are reported in order.
        for future in futures if threads == 1 else as_completed(futures):
            if failure := future.exception():
                failures.append(failure)
            else:
                then(futures[future], future.result())
    finally:
        # Not waited for: after Ctrl-C, it is closing the endpoint and the evaluator that ends the calls under way.
        pool.shutdown(wait=False, cancel_futures=True)
    if failures:
        raise failures[0]
