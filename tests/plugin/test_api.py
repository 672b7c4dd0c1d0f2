import ast
import re

import pytest

from tests.conftest import PROJECT_ROOT, read_all_results
from tests.own_methods import OFFSETS, write_file
from utl.common.errors import UTLError
from utl.data.benchmarks import BENCHMARKS
from utl.methods import get_installed_methods

COPIED_FILES = sorted(
    [*PROJECT_ROOT.glob("trainers/[!_]*.py"), *PROJECT_ROOT.glob("datasets/[!_]*.py")]
)


@pytest.mark.parametrize("path", COPIED_FILES, ids=lambda path: path.name)
def test_a_copied_file_uses_only_the_api(path):
    from utl_dassl import api

    absolute_imports = [
        ast.unparse(node)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
    ]
    assert absolute_imports == ["from utl_dassl import api"]
    assert set(re.findall(r"\bapi\.(\w+)", path.read_text())) <= set(api.__all__)


def test_every_method_and_benchmark_has_an_explicit_registered_class(make_cfg):
    from dassl.data.datasets import DATASET_REGISTRY
    from dassl.engine import TRAINER_REGISTRY

    source = "".join(path.read_text() for path in COPIED_FILES)
    for method in get_installed_methods().values():
        assert f"\nclass {method.trainer}(" in source
        assert TRAINER_REGISTRY.get(method.trainer).method is method
    for benchmark in BENCHMARKS.values():
        assert f"\nclass {benchmark.dassl_name}(" in source
        assert DATASET_REGISTRY.get(benchmark.dassl_name).benchmark is benchmark


def test_the_docs_describe_every_api_name():
    from utl_dassl import api

    api_section = (PROJECT_ROOT / "docs/dassl.md").read_text().partition("## The API")[2]
    assert [name for name in api.__all__ if f"`{name}" not in api_section] == []


@pytest.mark.usefixtures("restore_added_methods")
def test_an_added_method_gets_a_trainer_and_keys(make_trainer, tmp_path):
    from utl_dassl import api

    api.add_methods(write_file(tmp_path / "offsets.py", OFFSETS))
    make_trainer("TRAINER.NAME", "OpenOffsets", "TRAINER.OPENOFFSETS.SCALE", 0.3).train()
    assert read_all_results(tmp_path / "output")[0]["settings"]["TRAINER.OPENOFFSETS.SCALE"] == 0.3
    conflicting = OFFSETS.replace("OpenOffsets", "Vanilla").replace('"offsets"', '"other"')
    with pytest.raises(UTLError, match=r"'Vanilla' .* dassl"):
        api.add_methods(write_file(tmp_path / "other.py", conflicting))


@pytest.mark.usefixtures("restore_added_methods")
def test_a_user_class_replaces_a_generated_trainer(make_cfg, tmp_path):
    from dassl.engine import TRAINER_REGISTRY

    from utl_dassl import api

    (method,) = api.add_methods(
        write_file(tmp_path / "shifts.py", OFFSETS.replace("ffsets", "dds"))
    )
    classes = [type(method.trainer, (api.MethodTrainer,), {"method": method}) for _ in range(2)]
    for trainer_class in classes:
        api.register_trainer(trainer_class)
    assert TRAINER_REGISTRY.get(method.trainer) is classes[0]


def test_only_a_subclass_with_an_override_changes_the_code_hash(make_cfg, backbone):
    from utl_dassl.trainers.open_methods import OpenCLIP

    class Renamed(OpenCLIP):
        pass

    class CustomBackbone(OpenCLIP):
        def load_backbone(self):
            return backbone

    cfg = make_cfg("TRAINER.NAME", "OpenCLIP")
    base_run, renamed_run, custom_run = (
        trainer_class(cfg).provenance.run for trainer_class in (OpenCLIP, Renamed, CustomBackbone)
    )
    assert base_run.code == renamed_run.code != custom_run.code
    assert custom_run.backbone == "tiny"
