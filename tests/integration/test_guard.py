"""The write guard, on plain child processes that preload only its part of the library."""

import ast
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from oomdoc.guard import outside as guard_module
from oomdoc.guard.outside import Guard

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the guard is an LD_PRELOAD library"),
    pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler"),
]

PRELUDE = """
import ctypes, glob, os, shutil, subprocess, sys, tempfile
from pathlib import Path
libc = ctypes.CDLL(None, use_errno=True)
def show_tree():
    for folder, folders, files in sorted(os.walk(".")):
        for path in sorted(Path(folder, name) for name in folders + files):
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            print(path, oct(path.lstat().st_mode), content)
"""


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("guard") / "guard.so"
    sources = sorted(Path(guard_module.__file__).with_name("csrc").glob("guard*.c"))
    flags = ["-O1", "-Wall", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, *sources, "-o", built, "-ldl", "-lpthread"], check=True)
    return built


@pytest.fixture
def guard():
    guard = Guard()
    yield guard
    guard.close(keep=False)


def make_project(root):
    (root / "runs/old").mkdir(parents=True)
    (root / "empty").mkdir()
    for name in ("best.pt", "log.txt", "runs/last.pt", "runs/old/first.pt"):
        (root / name).write_text(f"real {name}\n")
    (root / "latest").symlink_to("runs/last.pt")
    (root / "output").symlink_to("runs")
    return root.resolve()


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path / "project")


def snapshot(root):
    """Everything about a tree that a write could change. The inode's change time shows even an undone one."""
    return {
        path: (status.st_mode, status.st_mtime_ns, status.st_ctime_ns, path.is_file() and path.read_bytes())
        for path in (root, *root.rglob("*"))
        for status in [path.lstat()]
    }


def run_python(code, folder, variables):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.replace(str(folder), "<project>")


@pytest.fixture
def guarded(library, guard, project):
    """Run code in the project under the guard, check that the project is untouched, and return what it printed."""

    def run(code, also_writable=()):
        before = snapshot(project)
        output = run_python(code, project, {**guard.environment(also_writable), "LD_PRELOAD": str(library)})
        assert snapshot(project) == before
        return output

    return run


@pytest.fixture
def same_as_unguarded(guarded, tmp_path):
    def check(code):
        code = textwrap.dedent(code) + "\nshow_tree()"
        assert guarded(code).splitlines() == run_python(code, make_project(tmp_path / "twin"), {}).splitlines()

    return check


SCRIPTS = {
    "write": """
        Path("best.pt").write_text("garbage")
        print("more", file=open("log.txt", "a"), flush=True)
        os.truncate("runs/old/first.pt", 4)
        Path("latest").write_text("through a link")
        Path("output/new.pt").write_text("through a linked folder")
        print(sorted(glob.glob("**/*.pt", recursive=True)), os.access("runs/new.pt", os.W_OK))
    """,
    "shutil": """
        shutil.copytree("runs", "backup", symlinks=True)
        shutil.rmtree("runs")
        os.makedirs("runs/old")
        shutil.move("best.pt", "runs/old")
        shutil.unpack_archive(shutil.make_archive(tempfile.mkdtemp() + "/all", "tar", "backup"), "unpacked")
    """,
    "working folder": """
        os.makedirs("new/deep")
        os.chdir("new/deep")
        print(os.getcwd(), Path("../../log.txt").read_text(), os.path.realpath("../../latest"))
        Path("../../log.txt").write_text("from below")
        libc.realpath.restype = ctypes.c_char_p
        print(libc.realpath(b"..", None), subprocess.check_output("pwd"))
        os.chdir("../..")
    """,
    "attributes": """
        os.chmod("best.pt", 0o600)
        os.utime("log.txt", (1, 2))
        reader = os.open("runs/last.pt", os.O_RDONLY)
        os.fchmod(reader, 0o640)
        os.utime(reader, (3, 4))
        print(os.path.getmtime("log.txt"), os.path.getmtime("latest"))
    """,
    "temporary files": """
        with tempfile.NamedTemporaryFile(dir="runs", delete=False) as draft:
            draft.write(b"new")
        os.replace(draft.name, "best.pt")
        with tempfile.TemporaryDirectory(dir=".") as folder, tempfile.TemporaryFile(dir=folder) as unnamed:
            unnamed.write(b"gone")
        scratch = Path(tempfile.mkdtemp())
        os.symlink(os.path.abspath("log.txt"), scratch / "soft")
        (scratch / "soft").write_text("through TMPDIR")
        shutil.move("runs", scratch / "away")
        shutil.move(scratch / "away", "back")
        shutil.rmtree(scratch)
    """,
    "libc": """
        libc.fopen.restype = libc.freopen.restype = ctypes.c_void_p
        stream = ctypes.c_void_p(libc.fopen(b"best.pt", b"r"))
        for path, mode in ((None, b"a"), (b"log.txt", b"r+"), (b"new.txt", b"wx")):
            assert libc.freopen(path, mode, stream)
            libc.fputs(b"C", stream)
        libc.fclose(stream)
        for make, new_name in ((libc.mkstemp, "file"), (libc.mkdtemp, "folder")):
            pattern = ctypes.create_string_buffer(b"runs/XXXXXX")
            make(pattern)
            os.rename(pattern.value, new_name)
        os.write(libc.__open_2(b"runs/last.pt", os.O_WRONLY), b"fortified")
        libc.tmpfile.restype = ctypes.c_void_p
        print(libc.fputs(b"C", ctypes.c_void_p(libc.tmpfile())))
        print(libc.remove(b"empty"), libc.remove(b"latest"))
        found = (ctypes.c_size_t * 16)()
        print(libc.glob(b"*.txt", 0, None, found), found[0], libc.scandir(b".", found, None, None))
        unlinkat = {"x86_64": 263, "aarch64": 35}[os.uname().machine]
        print(libc.syscall(unlinkat, -100, b"runs/old/first.pt", 0))
    """,
    "shell": """
        subprocess.run(check=True, shell=True, args='''set -e
            echo more >> log.txt; cp -a runs copy; mv best.pt copy/; rm -rf runs; mkdir -p a/b; ln -s ../log.txt a/l
            sed -i s/real/fake/ copy/last.pt; touch empty/x; echo 'echo ran' > a/run; chmod +x a/run; a/run
            find . | sort; ls copy; echo printed > /dev/stdout''')
    """,
    "children with their own environment": """
        subprocess.run(["/bin/sh", "-c", "echo one > best.pt"], env={}, check=True)
        subprocess.run(["env", "-i", "/bin/rm", "log.txt"], check=True)
        redirect = (os.POSIX_SPAWN_OPEN, 1, "latest", os.O_WRONLY | os.O_APPEND, 0)
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", "echo two; echo 2 > two"], {}, file_actions=[redirect]), 0)
        os.environ.clear()
        os.system("echo three > runs/old/first.pt")
    """,
    "threads and forks append to one copy": """
        import multiprocessing, threading
        def append():
            start.wait()
            for name in ("log.txt", "best.pt", "runs/old/first.pt", "runs/new.txt") * 20:
                with open(name, "a") as log:
                    log.write("x")
                assert "old" in os.listdir("runs")
        forks = multiprocessing.get_context("fork")
        start = forks.Barrier(8)
        workers = [kind(target=append) for kind in [forks.Process] * 4 + [threading.Thread] * 4]
        [worker.start() for worker in workers], [worker.join() for worker in workers]
    """,
    "sqlite, logging and numpy": """
        import logging.handlers, sqlite3, numpy
        with sqlite3.connect("runs/study.db") as database:
            database.executescript("pragma journal_mode=wal; create table t(x); insert into t values (7)")
        database.close()
        print(sqlite3.connect("runs/study.db").execute("select x from t").fetchall())
        [os.remove(path) for path in glob.glob("runs/study.db*")]
        handler = logging.handlers.RotatingFileHandler("log.txt", maxBytes=20, backupCount=2)
        [handler.emit(logging.makeLogRecord({"msg": f"step {step}"})) for step in range(4)]
        numpy.save("scores.npy", numpy.arange(3))
        numpy.memmap("best.pt", mode="r+")[:2] = 65
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_script_sees_what_it_would_without_the_guard(name, same_as_unguarded):
    same_as_unguarded(SCRIPTS[name])


RANDOM_OPERATIONS = """
    import random
    chance = random.Random(SEED)
    names = ["runs", "runs", "old", "empty", "best.pt", "last.pt", "first.pt", "latest", "output", "new"]
    def pick():
        present = sorted(os.path.join(top, name) for top, a, b in os.walk(".") for name in a + b) or ["."]
        path, name = chance.choice(present), chance.choice(names)
        beside = f"{os.path.dirname(path) or '.'}/{name}"
        return chance.choice([path, path, path, f"{root}/{path}", f"{path}/{name}", beside, f"runs/../{name}", name])
    def write(path, mode):
        with open(path, mode) as file:
            file.write(str(chance.random()))
    def inside(path, act):
        os.chdir(path)
        try:
            return os.getcwd(), act()
        finally:
            os.chdir(root)
    operations = [
        lambda a, b: write(a, chance.choice(["w", "a", "x", "r+"])),
        lambda a, b: Path(a).read_text(),
        lambda a, b: sorted((entry.name, entry.is_dir(), entry.is_symlink()) for entry in os.scandir(a)),
        lambda a, b: (oct(os.stat(a).st_mode), os.path.realpath(a)),
        lambda a, b: os.truncate(a, chance.choice([0, 3])),
        lambda a, b: os.path.isfile(a) and os.chmod(a, chance.choice([0o600, 0o755])),
        lambda a, b: os.mkdir(a),
        lambda a, b: os.makedirs(a + "/old/"),
        lambda a, b: os.rmdir(a),
        lambda a, b: os.unlink(a),
        lambda a, b: chance.random() < 0.2 and shutil.rmtree(a),
        lambda a, b: os.symlink(chance.choice(names), a),
        lambda a, b: inside(a, lambda: (write(chance.choice(names), "a"), sorted(os.listdir()))),
        lambda a, b: os.link(a, b, follow_symlinks=False),
        os.rename, os.rename, os.rename,
    ]
    for root in sorted(glob.glob(os.path.abspath("starts/*"))):
        os.chdir(root)
        for step in range(60):
            operation, first, second = chance.randrange(len(operations)), pick(), pick()
            try:
                print(operation, first, second, operations[operation](first, second))
            except OSError as error:
                print(operation, first, second, error.errno)
        show_tree()
"""


@pytest.mark.parametrize("seed", range(3))
def test_random_operations_give_the_same_results(seed, guarded, project, tmp_path):
    for root in (project, tmp_path / "twin"):
        for start in range(12):
            make_project(root / "starts" / str(start))
    code = RANDOM_OPERATIONS.replace("SEED", str(seed))
    assert guarded(code).splitlines() == run_python(code, (tmp_path / "twin").resolve(), {}).splitlines()


def test_torch_and_safetensors_save_and_load(guarded, guard, project):
    pytest.importorskip("safetensors")
    guarded("""
        import safetensors.torch, torch
        torch.save({"w": torch.ones(3)}, "best.pt")
        assert torch.load("best.pt", mmap=True)["w"].sum() == 3
        for path in ("runs/last.pt", "model.safetensors"):
            safetensors.torch.save_file({"w": torch.ones(4)}, path)
            assert safetensors.torch.load_file(path)["w"].sum() == 4
        def cache(batch):
            torch.save(batch, f"empty/{batch[0]}.pt")
            return torch.tensor(batch)
        list(torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=cache, multiprocessing_context="fork"))
        assert torch.load("empty/1.pt") == [1]
    """)
    names = ("best.pt", "empty/0.pt", "empty/1.pt", "model.safetensors", "runs/last.pt")
    assert guard.diverted() == tuple(str(project / name) for name in names)


def test_trainer_and_lightning_rotate_their_checkpoints(guarded):
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate", "lightning"))):
        pytest.skip("needs the models extra")
    output = guarded("""
        import lightning, torch, transformers
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def forward(self, x):
                return {"loss": self.layer(x).sum()}
            def training_step(self, batch):
                self.log("loss", loss := self(**batch)["loss"])
                return loss
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        data = [{"x": torch.ones(2)}] * 2
        options = transformers.TrainingArguments("runs", max_steps=3, save_steps=1, save_total_limit=1, use_cpu=True)
        transformers.Trainer(Model(), options, train_dataset=data).train()
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", logger=lightning.pytorch.loggers.CSVLogger("."))
        trainer.fit(Model(), torch.utils.data.DataLoader(data))
        print("\\n", glob.glob("runs/checkpoint-*/*.safetensors") + glob.glob("**/*.ckpt", recursive=True))
    """)
    assert ast.literal_eval(output.splitlines()[-1].strip()) == [
        "runs/checkpoint-3/model.safetensors",
        "lightning_logs/version_0/checkpoints/epoch=1-step=4.ckpt",
    ]


def test_replacing_or_renaming_a_file_does_not_copy_it(guarded, project):
    (project / "best.pt").write_bytes(bytes(1 << 20))
    (project / "runs/last.pt").write_bytes(bytes(1 << 20))
    output = guarded("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        Path("best.pt").write_text("small")
        os.rename("runs", "before")
        os.rename("before/last.pt", "kept.pt")
        print(os.path.getsize("kept.pt"))
    """)
    assert int(output) == 1 << 20


def test_indirect_changes_leave_the_real_files_alone(guarded):
    guarded("""
        os.chmod("runs", 0o700)
        os.utime("empty", (1, 2))
        os.link("best.pt", link := tempfile.mkdtemp() + "/link")
        Path(link).write_text("garbage")
        Path("/proc/self/cwd/log.txt").write_text("garbage")
        Path(f"/dev/fd/{os.open('runs/last.pt', os.O_RDONLY)}").write_text("garbage")
    """)


def test_diverted_lists_lasting_changes_only(guarded, guard, project):
    (project / "helper.py").write_text("")
    guarded("""
        sys.dont_write_bytecode = False
        import helper
        Path("draft").write_text("garbage")
        os.replace("draft", "best.pt")
        shutil.rmtree("runs")
        os.rename("log.txt", "log.1")
        os.mkdir("plots")
        Path(tempfile.gettempdir(), "scratch").touch()
    """)
    assert guard.diverted() == tuple(str(project / name) for name in ("best.pt", "log.1", "log.txt", "plots", "runs"))


@pytest.mark.parametrize(("writes", "keep"), [(True, True), (True, False), (False, True)])
def test_close_keeps_only_wanted_output(writes, keep, guarded, guard, project):
    guarded("Path('best.pt').write_text('garbage')" if writes else "Path('best.pt').read_text()")
    guard.close(keep)
    assert not Path(guard.environment()["TMPDIR"]).exists()
    assert len(guard.diverted()) == writes
    if writes and keep:
        assert Path(f"{guard.folder}{project}/best.pt").read_text() == "garbage"
    else:
        assert not guard.folder.parent.exists()


def test_named_folders_are_really_written(guarded, project, tmp_path):
    for name in ("out", "outer"):
        (tmp_path / name).mkdir()
    code = f"[Path('{tmp_path}', name).touch() for name in ('out/record', 'outer/record', 'project/best.pt')]"
    guarded(code, also_writable=[tmp_path / "out", Path(f"{project}:odd")])
    assert list(tmp_path.glob("*/record")) == [tmp_path / "out/record"]


def test_shared_memory_is_guarded_like_any_folder(guarded):
    with (
        tempfile.TemporaryDirectory(prefix="torch_", dir="/dev/shm") as folder,
        tempfile.NamedTemporaryFile(dir="/dev/shm") as segment,
    ):
        Path(folder, "best.pt").write_text("real")
        Path(segment.name).write_text("real")
        before = snapshot(Path(folder))
        output = guarded(f"""
            from multiprocessing.shared_memory import SharedMemory
            [Path("{folder}", name).write_text("garbage") for name in ("best.pt", "last.pt")]
            theirs = SharedMemory("{Path(segment.name).name}")
            print(bytes(theirs.buf))
            theirs.buf[:] = b"lost"
            theirs.unlink()
        """)
        assert (output, snapshot(Path(folder)), Path(segment.name).read_text()) == ("b'real'\n", before, "real")


def test_new_shared_memory_is_in_ram_and_ends_with_the_run(guarded, guard):
    path = Path(guarded("""
        import _posixshmem
        segment = _posixshmem.shm_open("/data-set", os.O_CREAT | os.O_EXCL | os.O_RDWR)
        print(os.readlink(f"/proc/self/fd/{segment}"), end="")
    """))  # fmt: skip
    assert path.is_relative_to("/dev/shm") and path.exists() and not guard.diverted()
    guard.close(keep=False)
    assert not path.exists()


def test_a_socket_in_the_project_is_diverted_however_long_its_path(guarded):
    output = guarded("""
        from multiprocessing.connection import Client, Listener
        os.mkdir(folder := "deep" * 20)
        with Listener(f"{folder}/jobs.sock") as listener:
            Client(f"{folder}/jobs.sock").send("by name")
            Client(listener.address).send("by address")
            print(listener.accept().recv(), listener.accept().recv(), os.listdir(folder))
    """)
    assert output == "by name by address ['jobs.sock']\n"


def test_a_daemons_socket_is_not_deleted(guarded, tmp_path):
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(str(tmp_path / "d"))
        guarded(f"os.remove('{tmp_path}/d')")
        assert (tmp_path / "d").exists()


def test_only_installed_packages_keep_their_bytecode(guarded, guard, write, tmp_path):
    folders = [str(write(name, "").parent) for name in ("site-packages/theirs.py", "code/mine.py")]
    guarded(f"sys.dont_write_bytecode = False; sys.path += {folders}; import theirs, mine")
    guard.close(keep=False)
    assert [each.name.partition(".")[0] for each in tmp_path.rglob("*.pyc")] == ["theirs"]


def test_output_is_kept_out_of_the_project_and_sockets_fit(project, monkeypatch):
    deep = project / ("long" * 30)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    monkeypatch.chdir(project)
    guard = Guard()
    try:
        assert not guard.folder.is_relative_to(project)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(guard.environment()["TMPDIR"] + "/" + "s" * 60)
    finally:
        guard.close(keep=False)


def test_a_fifo_of_its_own_works(guarded):
    assert guarded("os.system('mkfifo pipe; echo hello > pipe & cat pipe')") == "hello\n"


def test_library_is_inert_without_a_shadow(library, project, tmp_path):
    code = SCRIPTS["shell"] + SCRIPTS["libc"].replace("runs/", "copy/").replace("best.pt", "copy/best.pt")
    twin = make_project(tmp_path / "twin")
    assert run_python(code, project, {"LD_PRELOAD": str(library)}) == run_python(code, twin, {})
    assert run_python("show_tree()", project, {}) == run_python("show_tree()", twin, {})
