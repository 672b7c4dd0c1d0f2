"""How scripts/environment.sh selects an interpreter and maintains .venv, with fake interpreters."""

import shutil
import subprocess
import sys

import pytest

from tests.conftest import PROJECT_ROOT

# Runs the version probe as Python {version}, creates a .venv with a copy of itself at
# $VENV_INTERPRETER, and logs all other calls to $CALL_LOG.
FAKE_PYTHON = """#!/bin/bash
{guard}
if [[ $2 == *version_info* ]]; then
    setup="import sys; sys.version_info = {version}; sys.executable = '$0'"
    exec "{real_python}" -IS -c "$setup; $2"
elif [[ $2 == venv ]]; then
    [[ $3 != --clear ]] || rm -rf "$4"
    mkdir -p "$4/${{VENV_INTERPRETER%/*}}" && cp "$0" "$4/$VENV_INTERPRETER"
fi
echo "{version[0]}.{version[1]} $2" >>"$CALL_LOG"
"""
# A pyenv shim fails inside the project if the version in .python-version is not installed.
PYENV_GUARD = "[[ ! -f .python-version ]] || exit 1"


def write_fake_python(path, version, guard=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(FAKE_PYTHON.format(version=version, guard=guard, real_python=sys.executable))
    path.chmod(0o755)


@pytest.fixture
def clone(tmp_path):
    """A checkout of the scripts under `core.autocrlf`, with a space in its path."""
    source = tmp_path / "source"
    clone = tmp_path / "my clone"
    shutil.copytree(PROJECT_ROOT / "scripts", source / "scripts")
    for name in (".gitattributes", ".python-version", "pyproject.toml", "setup.py"):
        shutil.copy(PROJECT_ROOT / name, source)
    git = ["git", "-C", source, "-c", "core.autocrlf=true"]
    for arguments in (["init"], ["add", "."], ["checkout-index", "-a", f"--prefix={clone}/"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    (tmp_path / "bin").mkdir()
    for tool in ("bash", "cat", "cksum", "cp", "dirname", "mkdir", "rm", "tr"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    return clone


def run_main_script(clone, venv_interpreter="bin/python"):
    environment = {
        "PATH": str(clone.with_name("bin")),
        "VENV_INTERPRETER": venv_interpreter,
        "CALL_LOG": str(clone.with_name("calls")),
    }
    command = ["bash", clone / "scripts/utl/main.sh"]
    return subprocess.run(
        command, cwd=clone.parent, env=environment, capture_output=True, text=True
    )


def get_versions(clone, pattern):
    """Return the interpreter version of each logged call whose argument matches `pattern`."""
    calls = [line.split(" ", 1) for line in clone.with_name("calls").read_text().splitlines()]
    return [version for version, argument in calls if argument.startswith(pattern)]


@pytest.mark.parametrize("venv_interpreter", ["bin/python", "Scripts/python.exe"])
def test_venv_is_created_and_installed_once(clone, tmp_path, venv_interpreter):
    write_fake_python(tmp_path / "bin/python3", (3, 14), guard="exit 9")  # Windows' Store alias
    write_fake_python(tmp_path / "bin/python", (3, 14))
    for _ in range(2):
        assert run_main_script(clone, venv_interpreter).returncode == 0
    call_counts = [len(get_versions(clone, pattern)) for pattern in ("venv", "pip", "import sys")]
    assert call_counts == [1, 1, 2]


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({"python3": (3, 15), "python3.14": (3, 14)}, "3.14"),
        ({"python3": (3, 15), "python": (3, 14)}, "3.14"),
        ({"python3": (3, 15)}, "3.15"),
        ({"python3": (3, 11), "python3.15": (3, 15)}, "3.15"),
    ],
)
def test_3_14_is_preferred_and_a_later_version_is_accepted(clone, tmp_path, versions, expected):
    for name, version in versions.items():
        write_fake_python(tmp_path / "bin" / name, version)
    assert run_main_script(clone).returncode == 0
    assert get_versions(clone, "pip") == [expected]


def test_pyenv_shim_that_fails_inside_the_project_is_probed_outside(clone, tmp_path):
    write_fake_python(tmp_path / "bin/python3", (3, 15), f"[[ $0 == *.venv* ]] || {PYENV_GUARD}")
    assert run_main_script(clone).returncode == 0
    assert get_versions(clone, "pip") == ["3.15"]


@pytest.mark.parametrize(("version", "is_recreated"), [((3, 10), True), ((3, 15), False)])
def test_venv_is_recreated_only_if_its_python_is_too_old(clone, tmp_path, version, is_recreated):
    write_fake_python(tmp_path / "bin/python3", (3, 14))
    write_fake_python(clone / ".venv/bin/python", version)
    (clone / ".venv/package").touch()
    assert run_main_script(clone).returncode == 0
    assert get_versions(clone, "pip") == ["3.14" if is_recreated else "3.15"]
    assert (clone / ".venv/package").exists() != is_recreated


def test_error_names_the_required_version_and_keeps_the_venv(clone, tmp_path):
    write_fake_python(tmp_path / "bin/python3", (3, 13))
    write_fake_python(clone / ".venv/bin/python", (3, 13))
    process = run_main_script(clone)
    assert process.returncode == 1
    assert "uv python install 3.14" in process.stderr
    assert (clone / ".venv/bin/python").exists()
