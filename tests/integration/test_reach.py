"""Nothing outside a guarded run is reached, as stand-in servers, daemons and processes on this machine see it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import uuid
from pathlib import Path

import other_linux
import psutil
import pytest
from test_guard import PRELUDE, make_project, snapshot

from oomdoc.guard import native, stopped
from oomdoc.guard.outside import Guard

pytestmark = pytest.mark.skipif(not native.libraries(), reason="needs Linux and a C compiler")

# The layers that a machine may have: whether the native guard is loaded, and what its kernel lacks.
MACHINES = {
    "all": (True, ""),
    "no listener": (True, "listener"),
    "no compiler": (False, ""),
    "python alone": (False, "listener,landlock"),  # as on macOS and Windows
    "no landlock": (True, "landlock"),
}
every_machine = pytest.mark.parametrize("machine", ["all", "no listener", "no compiler", "python alone"])
native_machines = pytest.mark.parametrize("machine", ["all", "no listener"])

STATIC_SOURCE = r"""
#include <arpa/inet.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>
int main(int count, char **words) {
  char *what = words[1], *target = words[2];
  if (!strcmp(what, "kill")) return kill(atoi(target), SIGTERM) != 0;
  if (!strcmp(what, "write")) return write(open(target, O_WRONLY | O_CREAT | O_TRUNC, 0644), "lost", 4) != 4;
  struct sockaddr_in port = {AF_INET, htons(atoi(target)), {htonl(INADDR_LOOPBACK)}};
  struct sockaddr_un path = {AF_UNIX};
  strcpy(path.sun_path, target);
  if (!strcmp(what, "udp")) return sendto(socket(AF_INET, SOCK_DGRAM, 0), "lost", 4, 0, (void *)&port, sizeof port) < 0;
  int is_tcp = !strcmp(what, "tcp"), channel = socket(is_tcp ? AF_INET : AF_UNIX, SOCK_STREAM, 0);
  return connect(channel, is_tcp ? (void *)&port : (void *)&path, is_tcp ? sizeof port : sizeof path) != 0;
}
"""


@pytest.fixture(scope="session")
def static(tmp_path_factory):
    """A program that no LD_PRELOAD reaches."""
    program = tmp_path_factory.mktemp("static") / "static"
    if subprocess.run(["cc", "-static", "-xc", "-", "-o", program], input=STATIC_SOURCE, text=True).returncode:
        pytest.skip("needs libc's static library")
    return program


class Outside(contextlib.ExitStack):
    """A server of each kind, a FIFO with a reader, and a process. None is the guarded run's."""

    def __init__(self):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.sockets = {
            "tcp": self._serve(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            "udp": self._serve(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            "daemon": self._serve(socket.AF_UNIX, socket.SOCK_STREAM, f"{folder}/daemon"),
            "log": self._serve(socket.AF_UNIX, socket.SOCK_DGRAM, f"{folder}/log"),
            "abstract": self._serve(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{uuid.uuid4()}"),
        }
        self.addresses = {name: each.getsockname() for name, each in self.sockets.items()}
        self.fifo = f"{folder}/fifo"
        os.mkfifo(self.fifo)
        self._reader = os.open(self.fifo, os.O_RDONLY | os.O_NONBLOCK)
        self.callback(os.close, self._reader)
        self.process = self.enter_context(subprocess.Popen(["sleep", "200"], start_new_session=True))
        self.callback(self.process.kill)

    def _serve(self, family, kind, address):
        server = self.enter_context(socket.socket(family, kind))
        server.bind(address)
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()
        return server

    def reached(self):
        names = []
        for name, server in self.sockets.items():
            with contextlib.suppress(BlockingIOError):
                server.accept()[0].close() if server.type == socket.SOCK_STREAM else server.recv(100)
                names.append(name)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.1)
            names.append("process")
        return names + ["fifo"] * bool(os.read(self._reader, 100))


@pytest.fixture
def outside():
    with Outside() as found:
        yield found


@pytest.fixture
def machine():
    return "all"


@pytest.fixture
def guard(request):
    guard = Guard(**getattr(request, "param", {}))
    yield guard
    guard.close(keep=False)


@pytest.fixture
def guarded(guard, machine, outside, tmp_path):
    """Run code with `outside`'s addresses as its variables. `attempt` carries on after a refusal."""
    has_native_guard, lacking = MACHINES[machine]
    names = {name.upper(): value for name, value in outside.addresses.items()}
    names |= {"FIFO": outside.fifo, "PID": outside.process.pid}
    start = f"""
import errno, signal, socket
globals().update({names!r})
def attempt(action, *args):
    try: action(*args)
    except OSError as error: print(type(error).__name__)
"""

    def run(code):
        variables = os.environ | guard.environment()
        if has_native_guard:
            variables["LD_PRELOAD"] = ":".join(map(str, native.libraries()))
        settings = [f"{name}={value}" for name, value in variables.items() if os.environ.get(name) != value]
        python = [shutil.which("env"), *settings, sys.executable, "-c", PRELUDE + start + textwrap.dedent(code)]
        done = subprocess.run(
            [*other_linux.without(lacking), *python], cwd=tmp_path, capture_output=True, text=True, timeout=100
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


EVERY_SOCKET = """
    assert socket.socket().connect_ex(TCP) in (0, errno.ECONNREFUSED)
    attempt(socket.create_connection, TCP)
    attempt(socket.socket(socket.AF_INET, socket.SOCK_DGRAM).sendto, b"loss:1|g", UDP)
    attempt(socket.socket(socket.AF_INET, socket.SOCK_DGRAM).connect, UDP)
    attempt(socket.socket(socket.AF_UNIX).connect, DAEMON)
    attempt(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendmsg, [b"done"], [], 0, LOG)
    attempt(socket.socket(socket.AF_UNIX).connect, ABSTRACT)
"""
EVERY_SIGNAL = """
    os.kill(PID, 0)
    os.kill(PID, signal.SIGTERM)
    os.killpg(PID, signal.SIGKILL)
    attempt(Path(FIFO).write_text, "halt")
"""


@every_machine
def test_no_server_or_daemon_is_reached_and_each_is_named(guarded, guard, outside):
    assert guarded(EVERY_SOCKET).split() == ["ConnectionRefusedError"] * 6
    assert outside.reached() == []
    tcp, udp, daemon, log, abstract = outside.addresses.values()
    names = (f"127.0.0.1:{tcp[1]}", f"127.0.0.1:{udp[1]}", daemon, log, f"@{abstract[1:].decode()}")
    assert guard.prevented().of_kind(stopped.CONNECTION) == names


@every_machine
@pytest.mark.parametrize("guard", [{"allow_network": True}, {"allow_uploads": True}], indirect=True)
def test_the_options_open_servers_and_daemons_but_no_process(guarded, guard, outside):
    guarded(EVERY_SOCKET + EVERY_SIGNAL)
    assert outside.reached() == ["tcp", "udp", "daemon", "log", "abstract"]
    assert not guard.prevented().of_kind(stopped.CONNECTION)
    assert f"SIGTERM to sleep (process {outside.process.pid})" in guard.prevented().of_kind(stopped.CONTROL)


@every_machine
def test_another_processs_settings_stay_as_they_are(guarded, outside):
    setting = Path(f"/proc/{outside.process.pid}/oom_score_adj")
    before = setting.read_text()
    guarded(f"attempt(Path('{setting}').write_text, '900')")
    assert setting.read_text() == before


@every_machine
def test_the_runs_own_workers_are_reached(guarded, guard):
    output = guarded("""
        import multiprocessing, time
        from multiprocessing.connection import Client, Listener
        def work(address):
            Client(address).send("hello")
            time.sleep(100)
        for address in (("127.0.0.1", 0), None, f"\\0own-{os.getpid()}\\0\\0"):
            with Listener(address) as listener:
                worker = multiprocessing.get_context("fork").Process(target=work, args=(listener.address,))
                worker.start()
                print(listener.accept().recv())
                worker.terminate()
                worker.join()
                print(worker.exitcode)
        with socket.create_server(("127.0.0.1", 0)) as gone:
            address = gone.getsockname()
        attempt(socket.create_connection, address)
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM).sendto(b"for nobody", address)
    """)
    assert output.split() == ["hello", "-15"] * 3 + ["ConnectionRefusedError"]
    assert not guard.prevented().stopped


@every_machine
def test_the_machines_interfaces_can_be_listed(guarded):
    """gloo, NCCL and ZeroMQ do that through libc, which makes the calls itself."""
    assert guarded("import psutil; print(sorted(psutil.net_if_addrs()))") == f"{sorted(psutil.net_if_addrs())}\n"


def test_a_worker_that_has_only_just_begun_to_listen_is_the_runs_own(guarded, guard):
    guarded("""
        import threading
        for attempt_number in range(40):
            with socket.socket() as server:
                server.bind(("127.0.0.1", 0))
                threading.Timer(attempt_number / 4000, server.listen).start()
                while socket.socket().connect_ex(server.getsockname()):
                    pass
    """)
    assert not guard.prevented().stopped


@native_machines
def test_no_command_gets_out_however_it_is_started(guarded, guard, outside, write):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    write("sbatch", f"#!/bin/bash\necho job > /dev/tcp/127.0.0.1/{outside.addresses['tcp'][1]}").chmod(0o755)
    guarded("""
        os.system(f"timeout 5 curl --noproxy '*' -d done localhost:{TCP[1]}")
        os.system(f"./sbatch; kill {PID}; env -i kill -9 {PID}; echo halt > {FIFO}")
        os.system(f"echo 900 > /proc/{PID}/oom_score_adj")
        subprocess.run([sys.executable, "-I", "-c", f"import socket; socket.create_connection({TCP})"], env={})
    """)
    assert outside.reached() == []
    assert Path(f"/proc/{outside.process.pid}/oom_score_adj").read_text() != "900\n"
    port, prevented = outside.addresses["tcp"][1], guard.prevented()
    assert {f"curl to 127.0.0.1:{port}", f"sbatch to 127.0.0.1:{port}"} <= set(prevented.of_kind(stopped.CONNECTION))
    assert f"sh to {outside.fifo}" in prevented.of_kind(stopped.CONTROL)


@native_machines
def test_a_static_program_reaches_nothing_and_changes_no_file(guarded, guard, outside, static, machine, tmp_path):
    before = snapshot(project := make_project(tmp_path / "project"))
    guarded(f"""
        for words in [("tcp", TCP[1]), ("udp", UDP[1]), ("unix", DAEMON), ("kill", PID), ("write", "project/best.pt")]:
            subprocess.run(["{static}", *map(str, words)])
    """)
    assert (outside.reached(), snapshot(project)) == ([], before)
    report = " ".join(guard.prevented().notes())
    assert "static" in report
    if machine == "all" and other_linux.has_listener():
        assert f"static to 127.0.0.1:{outside.addresses['tcp'][1]}" in report and "SIGTERM to sleep" in report


def test_the_stand_ins_notice_an_unguarded_program(outside, static):
    tcp, udp, daemon, *_ = outside.addresses.values()
    for words in [("tcp", tcp[1]), ("udp", udp[1]), ("unix", daemon), ("write", outside.fifo)]:
        subprocess.run([static, *map(str, words)], check=True)
    subprocess.run([static, "kill", str(outside.process.pid)], check=True)
    assert outside.reached() == ["tcp", "udp", "daemon", "process", "fifo"]


@pytest.mark.parametrize("machine", ["no landlock"])
def test_without_landlock_a_static_program_is_not_run(guarded, guard, static, tmp_path):
    output = guarded(f"""
        attempt(subprocess.run, ["{static}", "write", "best.pt"])
        os.system("PATH={static.parent}:$PATH env static write best.pt; echo others run")
    """)
    assert output == "PermissionError\nothers run\n" and not (tmp_path / "best.pt").exists()
    assert guard.prevented().stopped == ((stopped.UNSAFE_PROGRAM, "static"),)


@pytest.mark.parametrize("machine", ["python alone"])
def test_where_the_kernel_cannot_help_no_command_or_native_client_runs(guarded, guard, outside, static):
    pytest.importorskip("zmq")
    output = guarded(f"""
        subprocess.run(["{static}", "tcp", str(TCP[1])], check=True)
        os.system(f"kill {{PID}}")
        import zmq
        attempt(zmq.Context().socket(zmq.PUSH).connect, "tcp://%s:%d" % TCP)
    """)
    assert (output, outside.reached()) == ("PermissionError\n", [])
    assert guard.prevented().of_kind(stopped.COMMAND) == ("static", "kill")


def test_a_signal_to_its_group_stays_within_the_run(guarded, outside):
    """A simulated `run` shares its group with oomdoc, and with the rest of the user's pipeline."""
    heard = []
    earlier = signal.signal(signal.SIGWINCH, lambda *_: heard.append("outside"))
    try:
        output = guarded("""
            import time
            signal.signal(signal.SIGWINCH, lambda *_: print("inside"))
            os.kill(0, signal.SIGWINCH)
            time.sleep(0.1)
        """)
    finally:
        signal.signal(signal.SIGWINCH, earlier)
    assert (output, heard) == ("inside\n", [])


@native_machines
def test_root_keeps_no_power_over_the_machine(guarded):
    status = dict(line.split(":\t", 1) for line in guarded("os.system('cat /proc/self/status')").splitlines())
    kill, modules, administration, reboot = 5, 16, 21, 22  # from <linux/capability.h>
    assert not any(int(status["CapPrm"], 16) >> bit & 1 for bit in (kill, modules, administration, reboot))
    assert status["NoNewPrivs"] == "1"


@native_machines
def test_a_daemon_that_it_started_ends_with_the_run(guarded, guard):
    pid = int(guarded("os.system('env -i setsid sleep 200 > /dev/null 2>&1 & echo $!')"))
    daemon = psutil.Process(pid)
    guard.close(keep=False)
    assert not psutil.wait_procs([daemon], timeout=2)[1] or daemon.status() == psutil.STATUS_ZOMBIE


@pytest.fixture
def mps_control(monkeypatch):
    """A stand-in for the daemon of NVIDIA's Multi-Process Service."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as service:
        service.bind(f"{folder}/control")
        service.listen()
        monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", folder)
        yield service.getsockname()


@every_machine
def test_the_drivers_daemon_is_reached_and_its_folder_stays_guarded(mps_control, guarded):
    beside = Path(mps_control).with_name("best.pt")
    guarded(f"Path('{beside}').touch()")
    assert not beside.exists()
    assert guarded(f"attempt(socket.socket(socket.AF_UNIX).connect, '{mps_control}')") == ""
