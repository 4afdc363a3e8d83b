"""The guard that takes over where the native one cannot load, against the same code with no guard."""

# ruff: noqa: F811  (the imported fixtures)

import ctypes
import os
import sys
import textwrap

import pytest
from test_guard import RANDOM_OPERATIONS, SCRIPTS, guard, make_project, project, run_python, snapshot  # noqa: F401

from oomdoc.guard.stopped import COMMAND

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the project has symlinks")


@pytest.fixture
def guarded(guard, project):
    def run(code):
        before = snapshot(project)
        output = run_python(code, project, guard.environment())
        assert snapshot(project) == before
        return output

    return run


ORDINARY = {
    **{
        name: SCRIPTS[name]
        for name in ("write", "shutil", "attributes", "temporary files", "sqlite, logging and numpy")
    },
    "another python": """
        os.makedirs("new/deep")
        os.chdir("new/deep")
        subprocess.run([sys.executable, "-c", "open('../../best.pt', 'a').write('a worker')"], check=True)
        print(os.getcwd(), subprocess.check_output(["uname"]))
        os.chdir("../..")
    """,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_script_sees_what_it_would_without_the_guard(name, guarded, tmp_path):
    code = textwrap.dedent(ORDINARY[name]) + "\nshow_tree()"
    assert guarded(code).splitlines() == run_python(code, make_project(tmp_path / "twin"), {}).splitlines()


def test_random_operations_give_the_same_results(guarded, project, tmp_path):
    for root in (project, tmp_path / "twin"):
        for start in range(4):
            make_project(root / "starts" / str(start))
    code = RANDOM_OPERATIONS.replace("SEED", "0").replace("error.errno", "'refused'")
    assert guarded(code).splitlines() == run_python(code, (tmp_path / "twin").resolve(), {}).splitlines()


def test_safetensors_saves_and_loads(guarded):
    pytest.importorskip("safetensors")
    guarded("""
        import numpy, safetensors.numpy
        safetensors.numpy.save_file({"w": numpy.ones(4)}, "best.pt")
        assert safetensors.numpy.load_file("best.pt")["w"].sum() == 4
    """)


def test_a_command_that_might_write_is_not_run(guarded, guard):
    guarded("""
        assert os.system("rm -rf runs") == os.system("echo lost > best.pt") == 0
        subprocess.run(["cp", "log.txt", "best.pt"], check=True)
        subprocess.run([sys.executable, "-I", "-c", "open('best.pt', 'w')"], check=True)
    """)
    assert guard.prevented().of_kind(COMMAND) == ("rm", "echo", "cp", os.path.basename(sys.executable))


@pytest.mark.parametrize(
    "statement",
    [
        "io.FileIO('best.pt', 'w')",
        "posix.unlink('best.pt')",
        "os.unlink('last.pt', dir_fd=os.open('runs', os.O_RDONLY))",
        "os.open('last.pt', os.O_WRONLY | os.O_TRUNC, dir_fd=os.open('runs', os.O_RDONLY))",
        "posix.fchmod(os.open('best.pt', os.O_RDONLY), 0o600)",
        "os.setxattr(os.open('best.pt', os.O_RDONLY), 'user.seen', b'1')",
        "sqlite3.connect('file:best.pt', uri=True)",
        "os.execv('/bin/rm', ['rm', 'best.pt'])",
    ],
)
def test_what_cannot_be_diverted_is_refused(guarded, statement):
    code = f"import io, posix, sqlite3\ntry: {statement}\nexcept PermissionError as error: print(error)"
    assert "guard cannot divert" in guarded(code)


def test_linux_refuses_a_write_by_native_code(guarded):
    if sys.platform != "linux" or ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) < 3:
        pytest.skip("needs Landlock")
    assert guarded("print(libc.creat(b'best.pt', 0o644), libc.unlink(b'log.txt'))") == "-1 -1\n"
