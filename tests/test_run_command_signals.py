"""`spendstop run` is transparent to signals and to the terminal."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
import termios

import pytest

from harness import WAIT_TIMEOUT_SECONDS, wait_until
from run_support import STOPPED_EXIT_STATUS, create_launcher

# Prints each signal that it receives, and exits after one line of input. It uses `sigwait`, because a handler would
# miss a signal that arrives just before a read.
SIGNAL_PRINTER_SCRIPT = """
import os, signal, sys, threading
signals = [getattr(signal, "SIG" + name) for name in "INT TERM HUP QUIT USR1 USR2".split()]
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
def print_signals():
    while True:
        os.write(1, f"got {signal.sigwait(signals).name[3:]}\\n".encode())
threading.Thread(target=print_signals, daemon=True).start()
print("ready", *map(os.isatty, range(3)), flush=True)
sys.exit(int(input()))
"""
# Makes standard input the controlling terminal of a new session, and then executes its arguments.
LOGIN_TTY_SCRIPT = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"


@pytest.fixture
def launcher(gateway, tmp_path):
    with create_launcher(gateway, tmp_path) as launcher:
        yield launcher


class Terminal:
    def __init__(self, master_fd, process):
        self.master_fd = master_fd
        self.process = process
        self.output = ""

    def send_keys(self, keys):
        os.write(self.master_fd, keys.encode())

    def wait_for(self, text):
        def is_text_printed():
            if select.select([self.master_fd], [], [], 0)[0]:
                self.output += os.read(self.master_fd, 65536).decode()
            return text in self.output

        wait_until(is_text_printed)


@contextlib.contextmanager
def run_in_terminal(launcher, flags, *program):
    master_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-c", LOGIN_TTY_SCRIPT, *launcher.build_command(flags, program)]
    process = subprocess.Popen(command, stdin=terminal_fd, cwd=launcher.directory, env=launcher.env | {"TERM": "xterm"})
    try:
        yield Terminal(master_fd, process)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(WAIT_TIMEOUT_SECONDS)
        os.close(master_fd)
        os.close(terminal_fd)


def test_signals_and_stdin_reach_program(launcher):
    with launcher.start("", sys.executable, "-c", SIGNAL_PRINTER_SCRIPT) as process:
        process.stdout.readline()
        for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2"):
            process.send_signal(getattr(signal, f"SIG{name}"))
            assert process.stdout.readline() == f"got {name}\n"
        _, stderr = process.communicate("3\n", WAIT_TIMEOUT_SECONDS)
    assert (process.returncode, "\x1b" in stderr) == (3, False)


def test_ignored_signal_stays_ignored(launcher):
    command = ["nohup", *launcher.build_command("--quiet", ["sh", "-c", "kill -HUP $$; echo alive"])]
    result = subprocess.run(command, env=launcher.env, capture_output=True, text=True, timeout=WAIT_TIMEOUT_SECONDS)
    assert (result.returncode, result.stdout) == (0, "alive\n")


def test_program_owns_terminal_and_gets_one_sigint_per_ctrl_c(launcher):
    with run_in_terminal(launcher, "--budget 3", sys.executable, "-c", SIGNAL_PRINTER_SCRIPT) as terminal:
        terminal.wait_for("ready True True True")
        terminal.wait_for("\x1b]2;spendstop: $0.00 of $3.00 spent")
        terminal.send_keys("\x03")
        terminal.wait_for("got INT")
        # Signals are forwarded in order, so a duplicate SIGINT would arrive before this signal.
        terminal.process.send_signal(signal.SIGUSR2)
        terminal.wait_for("got USR2")
        terminal.send_keys("5\n")
        terminal.wait_for("made no call")
        assert terminal.process.wait(WAIT_TIMEOUT_SECONDS) == 5
    assert terminal.output.count("got INT") == 1
    assert "\x1b[23;2t" in terminal.output


def test_ctrl_c_terminates_program_and_leaves_no_files(launcher):
    with run_in_terminal(launcher, "", "sh", "-c", "echo ready; exec cat") as terminal:
        terminal.wait_for("ready")
        terminal.send_keys("\x03")
        # The process must die by the signal: a shell loop continues after a command that only exits with 130.
        assert terminal.process.wait(WAIT_TIMEOUT_SECONDS) == -signal.SIGINT
    assert not list(launcher.home.iterdir())


def test_terminal_modes_are_restored_after_raw_mode_program_is_terminated(launcher):
    with run_in_terminal(launcher, "", "sh", "-c", "stty raw; echo ready; exec sleep 60") as terminal:
        terminal.wait_for("ready")
        terminal.process.terminate()
        terminal.wait_for("made no call")
        _, _, _, local_modes, *_ = termios.tcgetattr(terminal.master_fd)
    assert local_modes & termios.ICANON


def test_time_limit_sends_sigterm_then_sigkill(launcher):
    with launcher.start("--time 3s", "sh", "-c", "trap 'echo asked' TERM; while :; do sleep 0.1; done") as process:
        output, stderr = process.communicate(timeout=WAIT_TIMEOUT_SECONDS)
    assert (process.returncode, output, "the time limit was reached" in stderr) == (
        STOPPED_EXIT_STATUS,
        "asked\n",
        True,
    )


def test_time_limit_terminates_child_processes(launcher):
    # `communicate` returns only when every process that holds the output pipes has exited.
    with launcher.start("--time 1s", "sh", "-c", "sleep 60; true") as process:
        process.communicate(timeout=WAIT_TIMEOUT_SECONDS / 2)
    assert process.returncode == STOPPED_EXIT_STATUS
