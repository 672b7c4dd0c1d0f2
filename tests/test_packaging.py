import shutil
import subprocess
import sys
import tomllib
import zipfile

from tests.conftest import PROJECT_ROOT


def test_wheel_has_all_data_files_and_no_top_level_name_of_coop(tmp_path):
    ignore = shutil.ignore_patterns(".*", "build", "output", "*.egg-info", "__pycache__")
    source = shutil.copytree(PROJECT_ROOT, tmp_path / "source", ignore=ignore)
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source]
    subprocess.run(command, check=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {
        "utl",
        "utl_dassl",
    }
    for directory in ("utl", "trainers", "datasets", "configs"):
        prefix = "" if directory == "utl" else "utl_dassl/"
        files = [path for path in (source / directory).rglob("*") if path.is_file()]
        assert {prefix + path.relative_to(source).as_posix() for path in files} <= names


def test_plugin_imports_without_dassl_and_register_names_its_repository(tmp_path, monkeypatch):
    monkeypatch.delenv("DASSL", raising=False)
    program = (
        "import sys; sys.modules['dassl'] = None\n"
        "import utl, utl.cli.main, utl_dassl; assert 'torch' not in sys.modules\n"
        "try: utl_dassl.register()\n"
        "except utl.UTLError as error: print(error)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert "git clone https://github.com/KaiyangZhou/Dassl.pytorch" in output


def test_python_version_file_matches_requires_python():
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    assert (
        project["requires-python"] == f">={(PROJECT_ROOT / '.python-version').read_text().strip()}"
    )
