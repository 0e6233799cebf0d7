"""`longshore exec` as someone at a terminal uses it."""

import asyncio
import os
import pty
import select
import signal
import subprocess
import termios

import pytest
from rig import BINARY, PATIENCE_SECS, sh


class Terminal:
    def __init__(self, pool, *arguments):
        self.outer, self.inner = pty.openpty()
        termios.tcsetwinsize(self.outer, (30, 100))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", BINARY, "exec", *arguments],
            env=os.environ | pool.env,
            **dict.fromkeys(["stdin", "stdout", "stderr"], self.inner),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.outer)
        os.close(self.inner)

    def expect(self, text, after_typing=""):
        os.write(self.outer, after_typing.encode())
        shown = b""
        while text.encode() not in shown:
            assert select.select([self.outer], [], [], PATIENCE_SECS)[0], f"no {text} in {shown}"
            shown += os.read(self.outer, 4096)


@pytest.mark.broker
async def test_a_shell_is_resized_interrupted_and_left_with_a_status(pool, box):
    def use():
        with Terminal(pool, "-it", box.job_id, "--", "sh") as terminal:
            terminal.expect("# ")
            terminal.expect("30 100", after_typing="stty size\r")
            watch = "sh -c 'while stty size; do sleep 0.05; done'\r"
            terminal.expect("30 100", after_typing=watch)
            termios.tcsetwinsize(terminal.outer, (40, 120))
            terminal.expect("40 120")
            terminal.expect("# ", after_typing="\x03")
            terminal.expect("status 130", after_typing="echo status $?; exit 7\r")
            assert terminal.process.wait(PATIENCE_SECS) == 7
            assert termios.tcgetattr(terminal.inner)[3] & termios.ECHO

    await asyncio.to_thread(use)


@pytest.mark.broker
async def test_the_first_ctrl_c_is_the_commands_and_another_or_sigterm_kills_it(pool, box):
    stubborn = sh("trap 'echo caught' INT; echo ready; while :; do sleep 901; done")

    def use():
        with Terminal(pool, box.job_id, "--", *stubborn) as terminal:
            terminal.expect("ready")
            terminal.expect("caught", after_typing="\x03")
            os.write(terminal.outer, b"\x03")
            assert terminal.process.wait(PATIENCE_SECS) == 130
        with Terminal(pool, box.job_id, "--", *stubborn) as terminal:
            terminal.expect("ready")
            terminal.process.send_signal(signal.SIGTERM)
            assert terminal.process.wait(PATIENCE_SECS) == 143

    await asyncio.to_thread(use)
    gone = sh("while ps | grep -q 'sleep 90[1]'; do sleep 0.05; done")
    assert (await box.exec(gone, timeout=PATIENCE_SECS)).exit_code == 0
