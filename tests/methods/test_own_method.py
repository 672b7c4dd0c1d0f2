import re
import sys

import pytest

import utl.methods
from tests.conftest import (
    are_state_dicts_equal,
    find_single_file,
    load_run_state_dict,
    read_all_results,
)
from tests.own_methods import CONFIG_EXAMPLE, ENTROPY_UTL, OFFSETS, write_file
from tests.user_modules import unload_user_modules
from utl.common.errors import UTLError
from utl.methods import get_installed_methods, get_method, load_method, load_methods
from utl.training.overrides import build_run_configs

DATACLASS = "@dataclass(frozen=True)"
VARIANT = """
from utl.methods.coop import CoOp
{imports}
class {title}(CoOp):
    name = "{name}"
    {member}
"""


def make_variant_source(name="mine", member="", imports=""):
    return VARIANT.format(title=name.title(), name=name, member=member, imports=imports)


def make_source_with_settings(decorator, field):
    imports = "from dataclasses import dataclass\nfrom utl.methods.coop import CoOpSettings\n"
    imports += f"{decorator}\nclass Mine(CoOpSettings):\n    {field}"
    return make_variant_source(member="Settings = Mine", imports=imports)


@pytest.fixture(autouse=True)
def clear_method_registry(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    get_installed_methods.cache_clear()
    for name in ("mylab", "mylab.offsets", "utl.methods.offsets"):
        sys.modules.pop(name, None)


@pytest.fixture
def install(tmp_path):
    """Installs the package mylab with this entry point, as pip would."""

    def install_package(target, code=OFFSETS):
        write_file(tmp_path / "site/mylab/__init__.py", "")
        write_file(tmp_path / "site/mylab/offsets.py", code)
        dist_info = tmp_path / "site/mylab-1.0.dist-info"
        write_file(dist_info / "METADATA", "Metadata-Version: 2.1\nName: mylab\nVersion: 1.0\n")
        write_file(dist_info / "entry_points.txt", f"[utl.methods]\noffsets = {target}\n")
        sys.path.append(str(tmp_path / "site"))
        get_installed_methods.cache_clear()

    return install_package


def test_the_manuals_example_runs_beside_utl(run_bench, tmp_path):
    file = write_file(tmp_path / "offsets.py", OFFSETS)
    result = run_bench("--method", file, "--method", "utl", "TRAINER.OPENOFFSETS.SCALE", 0.2)
    directory = tmp_path / "output/digits/offsets"
    assert read_all_results(directory)[0]["settings"]["TRAINER.OPENOFFSETS.SCALE"] == 0.2
    assert load_run_state_dict(directory)["offsets"].shape == (6, 32)
    losses = re.findall(r"loss (\S+)", find_single_file(directory, "log.txt").read_text())
    assert float(losses[-1]) < float(losses[0])
    assert "\noffsets" in result.stdout.partition("Baseline: utl")[2]
    assert not (tmp_path / "__pycache__").exists()


def test_the_manuals_variant_differs_from_utl_in_its_loss_alone(run_bench, tmp_path):
    assert len(ENTROPY_UTL.splitlines()) <= 10
    keys = ["TRAINER.OPENENTROPYUTL.BASIS_WORDS", 120]
    run_bench(output="utl")
    for output, code in (("with", ENTROPY_UTL), ("without", ENTROPY_UTL.replace("0.1 *", "0.0 *"))):
        unload_user_modules(tmp_path)
        run_bench("--method", write_file(tmp_path / "entropy_utl.py", code), *keys, output=output)
    assert are_state_dicts_equal(
        load_run_state_dict(tmp_path / "without"), load_run_state_dict(tmp_path / "utl")
    )
    assert not are_state_dicts_equal(
        load_run_state_dict(tmp_path / "with"), load_run_state_dict(tmp_path / "utl")
    )


def test_a_subclass_inherits_the_benchmark_defaults(tmp_path):
    methods = load_methods([write_file(tmp_path / "entropy_utl.py", ENTROPY_UTL), "utl"])
    mine, parent = build_run_configs(list(methods), benchmark="imagenet200")
    assert mine.settings == parent.settings != parent.method.Settings()


def test_a_config_file_beside_the_method_is_read_over_its_parents(tmp_path):
    write_file(tmp_path / "mine.yaml", CONFIG_EXAMPLE + "TRAINER: {OPENMINE: {N_CTX: 3}}")
    method = load_method(
        write_file(tmp_path / "mine.py", make_variant_source(member="config = 'mine.yaml'"))
    )
    (config,) = build_run_configs([method], ["OPTIM.MAX_EPOCH", "2"])
    optimiser = config.optimizer
    assert (optimiser.name, optimiser.lr, optimiser.max_epoch) == ("adam", 0.01, 2)
    assert (optimiser.lr_scheduler, config.settings.n_ctx) == ("cosine", 3)
    (tmp_path / "mine.yaml").unlink()
    with pytest.raises(UTLError, match=r"mine\.yaml"):
        build_run_configs([method])


def test_a_method_states_its_defaults_in_python_or_names_a_shipped_file(tmp_path):
    imports = "from utl.methods.base import OptimiserSettings"
    code = make_variant_source(
        member="default_optimiser = OptimiserSettings('adam', 0.01)", imports=imports
    )
    (config,) = build_run_configs([load_method(write_file(tmp_path / "mine.py", code))])
    assert (config.optimizer.name, config.optimizer.lr, config.batch_size) == ("adam", 0.01, 32)
    unload_user_modules(tmp_path)
    code = make_variant_source(member="config = 'OpenCoCoOp/vit_b16_ep10.yaml'")
    (config,) = build_run_configs([load_method(write_file(tmp_path / "mine.py", code))])
    assert (config.optimizer.max_epoch, config.batch_size) == (10, 1)


def test_a_setting_has_the_type_and_the_name_that_it_is_declared_with(tmp_path):
    method = load_method(
        write_file(tmp_path / "mine.py", make_source_with_settings(DATACLASS, "T: float = 1"))
    )
    assert build_run_configs([method], ["TRAINER.OPENMINE.T", "0.5"])[0].settings.T == 0.5


def test_a_new_module_in_the_methods_package_is_found(tmp_path, monkeypatch):
    write_file(tmp_path / "offsets.py", OFFSETS)
    monkeypatch.setattr(utl.methods, "__path__", [*utl.methods.__path__, str(tmp_path)])
    get_installed_methods.cache_clear()
    assert get_method("offsets").trainer == "OpenOffsets"


@pytest.mark.parametrize("target", ["mylab.offsets:Offsets", "mylab.offsets"])
def test_an_entry_point_gives_a_method_by_name(install, tmp_path, target):
    install(target)
    same = load_methods(["offsets", "mylab.offsets", str(tmp_path / "site/mylab/offsets.py")])
    assert list(same) == [get_method("offsets")]


def test_a_broken_entry_point_stops_no_other_method(install):
    install("mylab.offsets", "import missing_dependency")
    assert "offsets" not in get_installed_methods()
    assert "utl" in get_installed_methods()
    with pytest.raises(UTLError, match=r"offsets\.py.*missing_dependency"):
        load_method("mylab.offsets")


def test_an_entry_point_cannot_reuse_a_name(install):
    install("mylab.offsets", make_variant_source("utl", "trainer = 'Other'"))
    with pytest.raises(UTLError, match=r"name 'utl' .*mylab\.offsets\.Utl"):
        get_method("utl")


def test_a_method_in_a_package_is_found_as_a_module_or_a_file(tmp_path, monkeypatch):
    write_file(tmp_path / "lab/__init__.py", "")
    write_file(tmp_path / "lab/shared.py", "WEIGHT = 3")
    code = make_variant_source(member="weight = WEIGHT", imports="from .shared import WEIGHT")
    file = write_file(tmp_path / "lab/mine.py", code)
    assert load_method(file).weight == 3
    monkeypatch.chdir(tmp_path)
    unload_user_modules(tmp_path)
    write_file(tmp_path / "lab/shared.py", "WEIGHT = 4")
    method = load_method("lab.mine")
    assert method.weight == 4
    assert load_method(file) is method


def test_a_file_provides_all_its_methods_or_the_selected_one(tmp_path):
    file = write_file(
        tmp_path / "clip.py", make_variant_source("first") + make_variant_source("second")
    )
    assert [method.name for method in load_methods([file])] == ["first", "second"]
    assert load_method(f"{file}:second").trainer == "OpenSecond"
    with pytest.raises(UTLError, match=r"clip\.py:first"):
        load_method(file)


def test_two_user_modules_with_the_same_name_are_rejected(tmp_path):
    files = []
    for name in ("first", "second"):
        write_file(tmp_path / name / "helper.py", f"OWNER = {name!r}")
        code = make_variant_source(name, "owner = helper.OWNER", "import helper")
        files.append(write_file(tmp_path / name / "method.py", code))
    for file, owner in zip(files, ["first", "second"], strict=True):
        assert load_method(file).owner == owner
        unload_user_modules(tmp_path)
    with pytest.raises(UTLError, match="'helper'"):
        load_methods(files)


@pytest.mark.parametrize(
    ("code", "pattern"),
    [
        (make_variant_source("utl"), "name 'utl'"),
        (make_variant_source(member="trainer = 'opencoop'"), "trainer 'opencoop'"),
        (make_variant_source().replace('"mine"', '"../Mine"'), r"`name`.*\.\./Mine"),
        (make_variant_source(member="Settings = dict"), "`Settings`"),
        (make_source_with_settings("", "n_ctx: int = 4"), "`Settings`"),
        (make_source_with_settings(DATACLASS, "n_ctx = 4"), "`n_ctx`"),
        (make_source_with_settings(DATACLASS, "more: object = print"), "`more`"),
        (make_variant_source().replace('name = "mine"', "pass"), r"mine\.py.*`name`"),
        (OFFSETS.partition("    def classifier")[0], r"classifier\(\)"),
        (make_variant_source(member="weight = undefined"), "NameError.*6"),
        ("class Mine(", "SyntaxError"),
    ],
)
def test_an_invalid_method_is_rejected_with_the_cause(tmp_path, code, pattern):
    with pytest.raises(UTLError, match=pattern):
        load_method(write_file(tmp_path / "mine.py", code))


def test_a_stored_name_is_never_run_as_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = write_file(tmp_path / "stored.py", f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    for name in (file, "stored"):
        with pytest.raises(UTLError, match="stored"):
            get_method(name)
    assert not (tmp_path / "ran").exists()
