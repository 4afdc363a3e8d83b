"""Searching the heap beside other threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from oomdoc.system.heap import instances_of


class Wanted:
    pass


def test_a_thread_that_fills_tuples_survives_the_search():
    done, kept = threading.Event(), Wanted()

    def fill_tuples():  # as a loader's thread does when it pins a batch
        while not done.is_set():
            tuple([number] for number in range(5000))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(fill_tuples)
        try:
            found = [instances_of(Wanted) for _ in range(10)]
        finally:
            done.set()
            sys.setswitchinterval(interval)
    assert filling.exception() is None and found == [[kept]] * 10
