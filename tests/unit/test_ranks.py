"""The ranks of a machine print one report, in whatever order they finish."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from oomdoc.record.schema import Record, Run
from oomdoc.trials.run import ranks
from oomdoc.trials.run.ranks import Ranks


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(ranks, "_POLL_SECONDS", 0.001)

    def start_rank(rank, count):
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": count}.items():
            monkeypatch.setenv(name, str(value))
        return Ranks()

    return start_rank


def finish(rank, reports, exit_code=0):
    record = Record(command="run", rank=rank.rank, run=Run(0, "finished", exit_code=exit_code))
    rank.report_once(record, lambda each: reports.append([each.rank, *(other.rank for other in each.others)]))


def test_ranks_that_finish_together_report_once_and_leave_nothing(start, tmp_path):
    for _ in range(30):
        reports = []
        with ThreadPoolExecutor(4) as pool:
            finishing = [pool.submit(finish, each, reports) for each in [start(rank, 4) for rank in range(4)]]
        assert [each.exception() for each in finishing] == [None] * 4
        assert (reports, list(tmp_path.iterdir())) == ([[0, 1, 2, 3]], [])


def test_a_rank_that_comes_after_the_report_does_not_repeat_it(start, monkeypatch, tmp_path):
    monkeypatch.setattr(ranks, "_PATIENCE_SECONDS", 0.05)
    failed, late, reports = start(0, 2), start(1, 2), []
    finish(failed, reports, exit_code=1)
    assert late.has_one_failed()
    finish(late, reports)
    assert (reports, list(tmp_path.iterdir())) == ([[0]], [])


def test_a_finished_rank_waits_for_one_that_still_works(start, monkeypatch):
    monkeypatch.setattr(ranks, "_PATIENCE_SECONDS", 0.01)
    early, late, reports = start(0, 2), start(1, 2), []
    waiting = threading.Thread(target=finish, args=(early, reports), daemon=True)
    waiting.start()
    waiting.join(0.3)
    assert reports == []
    finish(late, reports)
    waiting.join(60)
    assert reports == [[0, 1]]


def test_a_rank_that_never_started_is_not_awaited_for_ever(start, monkeypatch):
    monkeypatch.setattr(ranks, "_PATIENCE_SECONDS", 0.05)
    reports = []
    waiting = threading.Thread(target=finish, args=(start(0, 2), reports), daemon=True)
    waiting.start()
    waiting.join(60)
    assert reports == [[0]]


def test_ranks_that_each_run_under_a_wrapper_find_one_another(tmp_path):
    rank_code = """if True:
        from oomdoc.record.schema import Record, Run
        from oomdoc.trials.run.ranks import Ranks
        ranks = Ranks()
        record = Record(command="run", rank=ranks.rank, run=Run(0, "finished"))
        ranks.report_once(record, lambda each: print(1 + len(each.others), "ranks"))
    """
    wrapper = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:], timeout=120)"]
    started = [
        subprocess.Popen(
            [*wrapper, sys.executable, "-c", rank_code],
            env={**os.environ, "RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2", "TMPDIR": str(tmp_path)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    assert "".join(each.communicate()[0] for each in started) == "2 ranks\n"
