"""Finding Dassl, and `utl dassl`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.own_methods import OFFSETS, write_file
from tests.plugin.conftest import get_dassl_directory, run_python
from utl.common.errors import UTLError

IMPORT_DASSL = """
import sys, utl_dassl
sys.path.remove({installed!r}) if {installed!r} in sys.path else None
try:
    utl_dassl.import_dassl("dassl")
    print(sys.modules["dassl"].__file__)
except utl_dassl.UTLError as error:
    print(error)
"""


def import_dassl_from(variable_value, cwd):
    """Import Dassl in a process that has it only through $DASSL, and return the output."""
    program = IMPORT_DASSL.format(installed=str(get_dassl_directory()))
    environment = os.environ | {"DASSL": variable_value}
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def test_dassl_is_imported_from_a_relative_path_in_the_variable(tmp_path):
    relative_path = os.path.relpath(get_dassl_directory(), tmp_path)
    imported_file = Path(import_dassl_from(relative_path, tmp_path).strip())
    assert imported_file.samefile(get_dassl_directory() / "dassl/__init__.py")


def test_a_variable_that_is_not_a_clone_is_reported_with_its_value(tmp_path):
    message = import_dassl_from("../mistyped", tmp_path)
    assert "DASSL" in message
    assert "../mistyped" in message


@pytest.fixture
def launch_script(make_cfg, restore_added_methods, tmp_path, monkeypatch):
    """Launch a train.py with the given source, and undo the launcher's patches afterwards."""
    from utl_dassl import launcher

    monkeypatch.setattr(launcher, "prepare_checkout", lambda checkout_directory: None)
    parser_class = argparse.ArgumentParser
    monkeypatch.setattr(parser_class, "add_argument", parser_class.add_argument)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.chdir(tmp_path)
    return lambda source, *flags: launcher.launch_script(
        Path(write_file(tmp_path / "train.py", source)), flags
    )


def test_the_trainer_flag_accepts_a_method_module(launch_script, tmp_path):
    write_file(tmp_path / "flagged.py", OFFSETS.replace("ffsets", "ther"))
    launch_script("", "--trainer=flagged")
    assert sys.argv[1:] == ["--trainer", "OpenOther"]
    launch_script("", "--trainer", "maple")
    assert sys.argv[1:] == ["--trainer", "maple"]


def test_a_bare_percent_sign_in_a_help_string_is_accepted(launch_script, capsys):
    source = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--ci", default=3, help="95% or 99%% of %(default)s")
parser.print_help()
"""
    launch_script(source)
    assert "95% or 99% of 3" in capsys.readouterr().out


def test_a_config_file_in_the_working_directory_precedes_the_installed_one(
    make_cfg, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    relative_path = "configs/trainers/OpenCoOp/vit_b16_ep50.yaml"
    assert make_cfg(config_file=relative_path).TRAINER.NAME == "OpenCoOp"
    write_file(tmp_path / relative_path, "TRAINER: {NAME: Custom}")
    assert make_cfg(config_file=relative_path).TRAINER.NAME == "Custom"


def test_registering_preserves_the_host_logging_setup(tmp_path):
    program = """
import logging, utl_dassl
logging.disable(logging.INFO)
logging.getLogger("utl").addHandler(handler := logging.NullHandler())
utl_dassl.register()
assert logging.root.manager.disable == logging.INFO
assert logging.getLogger("utl").handlers == [handler] and logging.getLogger("utl").propagate
"""
    run_python("-c", program, cwd=tmp_path)


def test_a_yacs_error_becomes_a_utl_error(launch_script):
    source = "import dassl.config as c; c.get_cfg_default().merge_from_list(['OPTIM.LRR', 1])"
    with pytest.raises(UTLError, match=r"OPTIM\.LRR"):
        launch_script(source)
    with pytest.raises(KeyError):
        launch_script("{}['a bug in the script']")
