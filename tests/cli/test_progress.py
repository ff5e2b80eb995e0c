import io
import sys

import pytest

from hcm_monitor.cli import terminal as progress
from hcm_monitor.cli.terminal import say, table


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def colourful(monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "40")


def test_a_log_gets_a_plain_line_for_each_tenth_with_the_times_once_it_is_long(
    colourful, monkeypatch, capsys
):
    display = progress.ProgressDisplay()
    for done in range(1, 101):
        monkeypatch.setattr(progress.time, "monotonic", lambda done=done: done / 4)
        display("Reading", done, 100)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 10
    assert lines[0] == "[10/100] Reading"
    assert lines[5] == "[60/100] Reading (0:00:15 elapsed, about 0:00:10 left)"


def test_a_terminal_gets_a_bar_in_which_a_name_stays_text(colourful, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", Terminal())
    display = progress.ProgressDisplay()
    display("Learning [/red]\x1b[2J", 1, 3)
    display.clear()
    shown = sys.stderr.getvalue()
    assert all(text in shown for text in (r"Learning [/red]\x1b[2J", "1/3", "elapsed", "left"))
    assert "\x1b[2J" not in shown


def test_a_table_in_a_log_is_aligned_plain_and_never_wrapped(colourful):
    log = io.StringIO()
    say([table(["lot", "why"], [["연마[b]:x:", "word " * 30 + "end"], ["a\nb", "-"]])], log)
    assert log.getvalue().splitlines() == [
        "  lot         why",
        "  연마[b]:x:  " + "word " * 30 + "end",
        r"  a\nb        -",
    ]


def test_a_table_on_a_narrow_terminal_loses_no_character(colourful):
    terminal = Terminal()
    say([table(["lot", "why"], [["Z" * 70, "Q" * 70]])], terminal)
    assert (terminal.getvalue().count("Z"), terminal.getvalue().count("Q")) == (70, 70)
