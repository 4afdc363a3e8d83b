"""Which requests, commands and daemons the guard takes for harmless. Nothing here is sent or run."""

import os
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.guard import stopped
from oomdoc.guard.commands import only_reads, simple_commands
from oomdoc.guard.family import Family
from oomdoc.guard.questions import GO_AHEAD, Address, Caller
from oomdoc.guard.rules import Rules
from oomdoc.guard.uploads import upload_in


@pytest.mark.parametrize(
    ("line", "reads"),
    [
        ("git rev-parse --short HEAD", True),
        ("nvidia-smi --query-gpu=name --format=csv | head -1", True),
        ("git diff > changes.patch", False),
        ("git diff --output=changes.patch", False),
        ("ls\nrm best.pt", False),
        ('echo "$(rm best.pt)"', False),
        ("nvidia-smi -f gpu.log", False),
    ],
)
def test_commands_that_only_read(line, reads):
    assert all(map(only_reads, simple_commands(line, is_shell=True))) == reads


@given(st.text("aws cp:/'\"\\;&|(>-=\n", max_size=30))
def test_any_command_line_splits_into_words(line):
    for words in simple_commands(line, is_shell=True):
        assert words and all(words)


def test_an_upload_s_name_holds_no_secret():
    assert (
        upload_in("put", "https://me:secret@store.example:443/secret/best.pt?key=secret")
        == "PUT best.pt to store.example"
    )
    assert upload_in("POST", "https://login.example/tenant/oauth2/v2.0/token") is None


@pytest.mark.skipif(os.name != "posix", reason="needs local sockets")
@pytest.mark.parametrize(
    ("path", "allows_network", "stopped_as"),
    [
        ("/run/systemd/private", True, stopped.CONTROL),  # which `shutdown` asks
        ("/var/run/dbus/system_bus_socket", True, stopped.CONTROL),
        ("/run/munge/munge.socket.2", False, stopped.CONNECTION),  # which `sbatch` and `scancel` ask
        ("/run/munge/munge.socket.2", True, None),
        ("/var/run/nvidia-persistenced/socket", False, None),
        ("/run/nscd/socket", False, None),
    ],
)
def test_which_daemons_are_open(monkeypatch, path, allows_network, stopped_as):
    kinds = []
    rules = Rules(Family("no run"), [], allows_network, lambda kind, _: kinds.append(kind))
    with monkeypatch.context() as machine:
        machine.setattr(os.path, "exists", lambda _: True)  # as if it had that daemon
        answer = rules.connect(Caller(os.getpid()), Address(socket.AF_UNIX, path), is_datagram=False)
    assert (answer == GO_AHEAD, kinds) == (not stopped_as, [stopped_as] if stopped_as else [])
