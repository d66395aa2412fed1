"""Runs requests, candidates or tasks side by side."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Its calls are not waited for: after an error, it is closing the endpoint and the evaluator that ends them."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def side_by_side(
    work: Callable[[Item], Outcome], items: Iterable[Item], threads: int, then: Callable[[Item, Outcome], None]
) -> None:
    """Calls `then` in this thread as each item is done. One that fails is raised once the others are done."""
    failures = []
    with thread_pool(threads) as pool:
        futures = {pool.submit(work, item): item for item in items}
        # One thread ends them in order, and so they are reported in order.
        for future in futures if threads == 1 else as_completed(futures):
            if failure := future.exception():
                failures.append(failure)
            else:
                then(futures[future], future.result())
    if failures:
        raise failures[0]
