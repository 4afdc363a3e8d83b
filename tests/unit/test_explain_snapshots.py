import base64
import contextlib
import gzip
import io
import json
import os
import pickle
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.explain import source
from oomdoc.explain.snapshot_findings import explain_snapshot
from oomdoc.explain.snapshots import device_histories, unpickle
from oomdoc.reports.terminal import as_text
from oomdoc.system.errors import UsageError
from oomdoc.system.units import MIB

TORCH = "C:\\env\\Lib\\site-packages\\torch\\"


def stack(line, function="forward"):
    frames = [("Module.cpp", 0, "at::empty"), (TORCH + "functional.py", 1, "relu"), ("net.py", line, function)]
    return [dict(zip(("filename", "line", "name"), frame, strict=True)) for frame in frames]


class Job:
    """Writes a snapshot as the allocator would. Addresses and sizes are in MiB."""

    def __init__(self, *segment_sizes):
        self.sizes, self.live, self.events = segment_sizes, {}, []

    def alloc(self, address, size, frames=()):
        self.live[address] = (size, list(frames))
        self.events.append({"action": "alloc", "addr": address * MIB, "size": size * MIB, "frames": list(frames)})
        return self

    def free(self, address):
        size, _ = self.live.pop(address)
        for action in ("free_requested", "free_completed"):
            self.events.append({"action": action, "addr": address * MIB, "size": size * MIB, "frames": stack(99)})
        return self

    def fail(self, size, free, frames=()):
        self.events.append({"action": "oom", "size": size * MIB, "device_free": free * MIB, "frames": list(frames)})
        return self

    def snapshot(self, device=0):
        segments, address = [], 0
        for total in self.sizes:
            segments.append({"device": device, "address": address * MIB, "total_size": total * MIB, "blocks": []})
            end = address + total
            while address < end:
                gap = min([end, *(start for start in self.live if start > address)]) - address
                size, frames = self.live.get(address, (gap, []))
                state = "active_allocated" if address in self.live else "inactive"
                segments[-1]["blocks"].append({"size": size * MIB, "state": state, "frames": frames})
                address += size
        return {"segments": segments, "device_traces": [[]] * device + [self.events]}


def explain(snapshot):
    return explain_snapshot(device_histories(snapshot, "x"))


def simple():
    return Job(100).alloc(0, 10, stack(1, "main")).alloc(10, 50, stack(2)).alloc(60, 20).free(10).snapshot()


def test_the_peak_by_line_and_stage():
    record = explain(simple())
    assert (record.peak.allocated_bytes, record.peak.device_bytes, record.findings) == (80 * MIB, 100 * MIB, ())
    assert [(use.file, use.line, use.bytes // MIB) for use in record.lines] == [("net.py", 2, 50), ("net.py", 1, 10)]
    sizes = {part.name: part.bytes // MIB for part in record.categories}
    assert sizes == {"forward": 50, "backward": 20, "cache": 20, "elsewhere": 10}
    stacked = [sum(values) // MIB for values in zip(*(each.bytes for each in record.timeline.series), strict=True)]
    assert stacked == [0, 10, 60, 80, 30, 30]


def test_a_trace_that_starts_late_blames_no_line_for_older_tensors():
    snapshot = simple()
    del snapshot["device_traces"][0][:2]
    record = explain(snapshot)
    assert (record.peak.allocated_bytes, [use.line for use in record.lines]) == (80 * MIB, [1])


def test_a_bare_list_of_segments_with_histories():
    block = {"size": MIB, "state": "active_allocated", "history": [{"addr": 0, "frames": stack(4)}]}
    record = explain([{"device": 1, "address": 0, "total_size": 2 * MIB, "blocks": [block]}])
    assert (record.device.index, record.lines[0].line, record.timeline) == (1, 4, None)


def test_the_fullest_device_leads():
    snapshot, larger = simple(), Job(500).alloc(0, 400).snapshot(device=1)
    snapshot["segments"] += larger["segments"]
    snapshot["device_traces"].append(larger["device_traces"][1])
    record = explain(snapshot)
    assert [each.device.index for each in (record, *record.others)] == [1, 0]
    assert "GPU 0  80 MiB" in as_text(record)


def test_a_failure_is_explained_at_its_event_and_not_at_the_dump():
    record = explain(Job(100).alloc(0, 96, stack(3)).fail(40, 4, stack(5)).free(0).snapshot())
    assert (record.findings[0].kind, record.findings[0].line, record.fits) == ("card_full", 5, False)
    assert (record.failure.allocated_bytes, record.lines[0].line) == (96 * MIB, 3)


def test_fragmentation_names_what_pins_the_segments():
    job = Job(100, 100).alloc(0, 10, stack(3)).alloc(100, 10, stack(3))
    [finding] = explain(job.fail(120, 4, stack(5)).snapshot()).findings
    assert (finding.kind, finding.line) == ("fragmentation", 5)
    assert "20 MiB of tensors from net.py:3 pin 180 MiB" in finding.evidence
    assert explain(job.fail(190, 4).snapshot()).findings[0].kind == "card_full"
    assert explain(job.fail(900, 4).snapshot()).findings[0].kind == "large_allocation"
    assert explain(job.fail(120, 900).snapshot()).findings[0].kind == "unknown"


def test_a_refused_cudnn_workspace_is_no_failure():
    frames = [{"filename": "Conv_v8.cpp", "line": 0, "name": "at::native::cudnn_convolution"}]
    assert explain(Job(100).fail(900, 4, frames).alloc(0, 10).snapshot()).findings == ()


@pytest.mark.parametrize(("kept_steps", "lines"), [(99, [7]), (0, []), (1, [])])
def test_growth_from_step_to_step(kept_steps, lines):
    job = Job(1000)
    for step in range(10):
        job.alloc(100 + 10 * step, 10, stack(7)).alloc(0, 50).free(0)
        if step >= kept_steps:
            job.free(100 + 10 * (step - kept_steps))
    assert [finding.line for finding in explain(job.snapshot()).findings] == lines


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("snapshot/data.pkl", content)
        archive.writestr("snapshot/version", "3")
    return buffer.getvalue()


PICKLED = pickle.dumps(simple())
PLOT = b'<html>const local_files = [{"name": "s", "base64": "%s"}]' % base64.b64encode(PICKLED + b"\0")
WRAPPED = [PICKLED, gzip.compress(PICKLED), zipped(PICKLED), PLOT, json.dumps(simple()).encode("utf-16")]


@pytest.mark.parametrize("content", WRAPPED, ids=["pickle", "gzip", "zip", "plot", "json"])
def test_a_snapshot_is_known_by_its_content(content, tmp_path):
    path = tmp_path / "mémoire 1.json"
    path.write_bytes(content)
    assert explain_snapshot(source.read_source(path)) == explain(simple())
    path.write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(UsageError, match="cut short"):
        source.read_source(path)


def test_a_pickle_can_run_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UsageError, match="not a memory snapshot"):
        unpickle(io.BytesIO(pickle.dumps(MakesFolder())), "x")
    assert not (tmp_path / "made").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the guard is Linux's address-space limit")
def test_a_damaged_index_cannot_fill_the_memory():
    with pytest.raises(UsageError, match="damaged"):
        unpickle(io.BytesIO(b"\x80\x04]r" + (2**26).to_bytes(4, "little") + b"."), "x")  # would take 1 GiB


def test_the_size_limit_holds_after_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_SNAPSHOT_BYTES", len(PICKLED) - 1)
    (tmp_path / "s.gz").write_bytes(gzip.compress(PICKLED))
    with pytest.raises(UsageError, match="over the limit"):
        source.read_source(tmp_path / "s.gz")


@given(st.integers(2, len(PICKLED) - 1), st.integers(0, 255))
def test_a_damaged_byte_is_refused_or_read(position, byte):
    with contextlib.suppress(UsageError):
        record = explain(unpickle(io.BytesIO(PICKLED[:position] + bytes([byte]) + PICKLED[position + 1 :]), "x"))
        assert sum(part.bytes for part in record.categories) == record.peak.device_bytes
        as_text(record, verbose=True)
