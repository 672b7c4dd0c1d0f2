import io
import sys
import time

import pytest

from utl.common import progress as progress_module
from utl.common.errors import UTLError
from utl.common.optional_dependencies import require_extra
from utl.common.progress import track_progress


def test_a_log_gets_plain_lines_from_nested_bars(monkeypatch, capsys):
    monkeypatch.setattr(progress_module, "LOG_INTERVAL_SECONDS", 0.001)
    for _ in track_progress(range(2), "Runs", unit="run"):
        with track_progress(description="Epochs", total=3) as bar:
            for _ in range(3):
                time.sleep(0.01)
                bar.update()
    log = capsys.readouterr().err
    assert "\r" not in log and "\x1b" not in log
    lines = log.splitlines()
    assert all(line.startswith(("Runs: ", "Epochs: ")) for line in lines)
    assert " 2/2 " in lines[-1]


def test_progress_prints_nothing_before_its_delay(capsys):
    assert list(track_progress("abc", "Letters")) == ["a", "b", "c"]
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress_module, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", Terminal())
    list(track_progress(range(3), "Encoding"))
    assert sys.stderr.getvalue().startswith("\rEncoding")


def test_missing_extra_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UTLError, match=r'utl onnx .*onnxscript.*pip install "\.\[onnx\]"'):
        require_extra("onnx", "utl onnx")


def test_missing_onnxruntime_names_the_python_version_that_has_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UTLError, match=r"onnxruntime.*3\.15.*3\.14"):
        require_extra("onnx", "utl onnx")
