import io
import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time

import pytest

from purerl.system import progress
from purerl.system.progress import CLEAR_LINE, Display


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def rows(self):
        """What is left on the screen."""
        text = self.getvalue().replace("\n\r\x1b[1A", "\r")  # Down a row, and up again.
        shown = [row.split(CLEAR_LINE)[-1] for row in text.split("\n")]
        return [re.sub(r"\x1b\[[0-9;]*m", "", row) for row in shown]


@pytest.fixture
def open_terminal(monkeypatch):
    def open_terminal(columns=100):
        monkeypatch.setenv("TERM", "xterm-256color")
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr(sys, "stderr", Terminal())
        return sys.stderr

    return open_terminal


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

    monkeypatch.setattr(progress, "monotonic", lambda: Clock.now)
    return Clock


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_a_log_gets_a_plain_line_for_each_phase_and_the_end(capsys, clock, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with Display(1000) as display:
        display.phase("starting")
        display.advance("a", 0, None)
        display.phase("compiling")
        clock.now = 60
        display.phase("training")
        display.phase("training")
        clock.now = 62
        display.advance("a", 500, 21.5)
        display.advance("a", 1000, None)
        display.end("a", "finished")
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        "starting  0/1k steps",
        "compiling  0/1k steps",
        "training  0/1k steps",
        "finished  1k/1k steps  return 21.5  500/s  in 01:02",
    ]


def test_a_log_gets_lines_while_nothing_happens(monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with Display(1000):
        assert eventually(lambda: log.getvalue().count("starting") >= 3)


def test_quiet_prints_each_note_once_and_as_it_is(open_terminal):
    terminal = open_terminal(columns=20)
    message = "pip install '.[mujoco]' [bold]now[/bold] :smile: " * 3
    with Display(10, quiet=True) as display:
        display.phase("training")
        display.note(message)
        display.note(message)
        display.advance("a", 10, 1.0)
        display.end("a", "finished")
    assert terminal.getvalue() == message + "\n"


def test_the_bar_is_there_at_once_and_stays_below_notes(open_terminal):
    terminal = open_terminal()
    streams = sys.stdout, sys.stderr
    with Display(1000) as display:
        assert re.fullmatch(r"starting .* 0/1k steps", terminal.rows()[0])
        assert (sys.stdout, sys.stderr) == streams
        display.note("A note.")
        display.advance("a", 250, None)
        assert eventually(lambda: "250/1k" in terminal.rows()[-1])
        display.end("a", "interrupted")
    assert "\x1b[?25l" not in terminal.getvalue()  # It would hide the cursor.
    note, last, empty = terminal.rows()
    assert (note, empty) == ("A note.", "")
    assert last.startswith("interrupted  250/1k steps")


def test_resumed_steps_do_not_count_towards_speed(open_terminal, clock):
    terminal = open_terminal()
    with Display(10_000) as display:
        display.phase("training")
        display.advance("a", 8000, None)
        clock.now = 10
        display.advance("a", 9000, -3.25)
        expected = "9k/10k steps  return -3.25  100/s  00:10 left"
        assert eventually(lambda: terminal.rows()[-1].endswith(expected))


def test_speed_follows_the_recent_past(open_terminal, clock):
    terminal = open_terminal()
    with Display(1_000_000) as display:
        for clock.now, steps in [(0, 0), (10, 100_000), (110, 101_000)]:
            display.advance("a", steps, None)
            display.note(f"Redraw at {steps}.")
        assert " 10/s " in terminal.rows()[-1]


def test_a_sweep_counts_trials_and_expects_nothing_of_failed_ones(open_terminal, clock):
    terminal = open_terminal(columns=120)
    with Display(4000, trials=4) as display:
        display.end("skipped", "skipped")
        for trial in "abc":
            display.advance(trial, 0, None)
        clock.now = 16
        display.advance("a", 1000, 30.0)
        display.end("a", "finished")
        display.advance("b", 100, float("nan"))
        display.end("b", "failed")
        display.advance("c", 500, 10.0)
        expected = "2.6k/4k steps  2/4 done, 1 failed  return 20  100/s  00:05 left"
        assert eventually(lambda: terminal.rows()[-1].endswith(expected))


@pytest.mark.parametrize("columns", [5, 30, 60, 80, 200])
def test_the_bar_never_wraps(open_terminal, columns):
    terminal = open_terminal(columns)
    with Display(10**9, trials=64) as display:
        display.advance("a", 0, None)
        display.advance("a", 123_456, -1234.5)
        display.phase("training")
        (row,) = terminal.rows()
    assert 0 < len(row) < columns


def test_an_exception_passes_through_and_ends_the_output(capsys):
    with pytest.raises(KeyError), Display(100) as display:
        display.advance("run", 0, None)
        raise KeyError
    display.phase("training")
    assert capsys.readouterr().err.splitlines()[-1].startswith("stopped")


def test_an_error_before_any_trial_gets_no_closing_line(capsys):
    with pytest.raises(KeyError), Display(0, 0):
        raise KeyError
    assert capsys.readouterr().err == "starting\n"


def test_a_closed_stderr_does_not_stop_training(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with Display(10) as display:
        log.close()
        display.note("Nobody reads this.")
        display.phase("training")
        monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    assert log.getvalue().startswith("ended")


def test_a_terminal_that_has_gone_does_not_stop_training(open_terminal):
    terminal = open_terminal()
    with Display(10) as display:
        terminal.close()
        display.phase("training")
        display.note("Nobody reads this.")


def test_a_dumb_terminal_gets_plain_lines(open_terminal, monkeypatch):
    terminal = open_terminal()
    monkeypatch.setenv("TERM", "dumb")
    with Display(10):
        assert terminal.getvalue() == "starting  0/10 steps\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_a_redraw_prints_only_notes(open_terminal, monkeypatch):
    terminal = open_terminal()
    stream_lock, writing = threading.Lock(), threading.Event()

    def slow_write(text):
        with stream_lock:
            writing.set()
            time.sleep(0.05)
            return io.StringIO.write(terminal, text)

    def child():
        before = terminal.getvalue()
        display.phase("compiling")
        display.note("From the child.")
        display.__exit__(None, None, None)
        assert terminal.getvalue() == f"{before}{CLEAR_LINE}From the child.\n"

    monkeypatch.setattr(terminal, "write", slow_write)
    with Display(10) as display:
        writing.clear()
        assert writing.wait(10)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(10)
        process.kill()
    assert process.exitcode == 0


def test_the_display_does_not_wait_for_torch_to_load():
    code = "import sys, purerl.system.progress; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
