"""Which requests and commands the guard takes for harmless. Nothing here is sent or run."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.guard.commands import only_reads, simple_commands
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
