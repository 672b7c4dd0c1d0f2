"""The content and uniqueness of row labels."""

import os
import random

import pytest

from tests.conftest import invoke_cli
from tests.experiments.synthetic_results import (
    DEFAULTS,
    make_result,
    override_settings,
    parse_measured_rows,
)
from utl.experiments.tables.comparison import render_comparison
from utl.experiments.tables.formatters import FORMATTERS
from utl.experiments.tables.groups import group_runs

EXTERNAL_SETTINGS = {
    "VERSION": 1,
    "OPTIM.MAX_EPOCH": 5,
    "OPTIM.MOMENTUM": 0.9,
    "TRAINER.COOP.N_CTX": 4,
    "TRAINER.COCOOP.N_CTX": 16,
}


def get_labels(*runs):
    return [group.format_label() for group in group_runs(runs)]


@pytest.mark.parametrize("metrics", [[], ["oscr"]])
@pytest.mark.parametrize("output_format", FORMATTERS)
def test_label_shows_every_override(output_format, metrics):
    runs = [
        make_result(71, settings=override_settings(MAX_EPOCH=3)),
        make_result(72, method="coop", settings=override_settings(MAX_EPOCH=20, LR=2)),
    ]
    lines = render_comparison(runs, output_format, metrics=metrics).replace("\\_", "_").splitlines()
    assert "MAX_EPOCH=3" in next(line for line in lines if "71.0" in line)
    assert "LR=2, MAX_EPOCH=20" in next(line for line in lines if "72.0" in line)


def test_default_row_has_a_bare_label_and_is_not_merged():
    assert get_labels(make_result(), make_result(seed=2, settings=override_settings(LR=2))) == [
        "utl",
        "utl, LR=2",
    ]


@pytest.mark.parametrize(
    ("extra_settings", "expected"),
    [
        ({"MODEL.PRECISION": "int8"}, "utl, PRECISION=int8"),
        ({"TRAINED_ON": "cifar10"}, "utl, TRAINED_ON=cifar10"),
        ({"OPTIM.NAME": "adam"}, "utl, OPTIM.NAME=adam"),
        ({"WEIGHTS": "0123456789abcdef"}, "utl"),
    ],
)
def test_setting_without_default_is_shown_unless_it_is_a_hash(extra_settings, expected):
    assert get_labels(make_result(settings=DEFAULTS | extra_settings)) == [expected]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"code": "0123456789ab"}, ["utl, code=3f9a12", "utl, code=012345"]),
        ({"collection": "d"}, ["utl, copy=c", "utl, copy=d"]),
        ({"door": "plugin", "code": "other"}, ["utl, bench", "utl, plugin"]),
        ({"backbone": "ViT-L/14"}, ["utl, ViT-B/16", "utl, ViT-L/14"]),
    ],
)
def test_metadata_is_shown_only_if_rows_differ_in_it(change, expected):
    assert get_labels(make_result(), make_result(**change)) == expected


def test_code_hash_is_shown_even_if_settings_differ():
    edited = make_result(settings=override_settings(LR=2), code="edited")
    assert get_labels(make_result(), edited) == ["utl, code=3f9a12", "utl, LR=2, code=edited"]


def test_changed_default_is_shown_in_both_rows():
    edited = make_result(
        settings=override_settings(LR=2),
        defaults={"method": override_settings(LR=2), "benchmark": {}},
    )
    assert get_labels(make_result(), edited) == ["utl, LR=1", "utl, LR=2"]


def test_external_trainer_shows_main_trainer_and_varying_keys():
    def make_external_result(**extra_settings):
        return make_result(
            method="CoOp", door="stock", defaults={}, settings=EXTERNAL_SETTINGS | extra_settings
        )

    assert get_labels(make_external_result()) == ["CoOp, MAX_EPOCH=5, N_CTX=4"]
    assert get_labels(make_external_result(), make_external_result(**{"OPTIM.MOMENTUM": 0}))[0] == (
        "CoOp, MAX_EPOCH=5, MOMENTUM=0, N_CTX=4"
    )
    assert "record no defaults" in render_comparison([make_external_result()])


def test_checkpoint_of_unknown_settings_shows_no_training_settings():
    def make_external_result(**settings):
        return make_result(
            method="CoOp", door="stock", defaults={}, settings=EXTERNAL_SETTINGS | settings
        )

    foreign = make_external_result(CHECKPOINT="of unknown settings", **{"OPTIM.MOMENTUM": 0})
    assert set(get_labels(foreign, make_external_result())) == {
        "CoOp, unknown settings",
        "CoOp, MAX_EPOCH=5, N_CTX=4",
    }
    (row,) = parse_measured_rows(render_comparison([foreign], "csv"))
    assert (row["Settings"], row["Augmentation"]) == ("unknown settings", "unknown")


def test_external_runs_are_grouped_by_augmentation():
    runs = [make_result(door="stock", seed=n, augmentation=str(n), settings={}) for n in (1, 2)]
    assert get_labels(*runs) == ["utl, augmentation=1", "utl, augmentation=2"]


def test_imported_run_shows_all_settings():
    imported = make_result(method="Mine", door="imported", defaults={}, settings={"loss.weight": 2})
    assert get_labels(imported) == ["Mine, weight=2"]


def test_run_of_0_2_1_shows_epochs_and_version():
    old = make_result(
        defaults=None, code=None, utl_version="0.2.1", settings=override_settings(MAX_EPOCH=3)
    )
    assert get_labels(old, make_result())[0] == "utl, LR=1, MAX_EPOCH=3, SMOOTHING=0.1, code=0.2.1"


@pytest.mark.parametrize("seed", range(20))
def test_groups_are_homogeneous_and_labels_are_unique(seed):
    choose = random.Random(seed).choice

    def sample_config():
        return {
            "method": choose(["utl", "coop"]),
            "door": choose(["bench", "bench", "stock"]),
            "backbone": choose(["RN50", "RN50", "ViT-B/16"]),
            "code": choose("aab"),
            "collection": choose("ccd"),
            "settings": override_settings(LR=choose([1, 2])) | {"WEIGHTS": choose("wwv")},
            "defaults": {"method": override_settings(LR=choose([1, 1, 2])), "benchmark": {}},
        }

    runs = [make_result(seed=run_seed, **sample_config()) for run_seed in range(2 + seed)]
    groups = group_runs(runs)
    assert len({group.format_label() for group in groups}) == len(groups)
    assert sum(len(group.runs) for group in groups) == len(runs)
    for group in groups:
        for key in ("method", "door", "backbone", "code", "collection", "settings"):
            assert all(run[key] == group.first_run[key] for run in group.runs)


def test_labels_of_real_runs_do_not_depend_on_file_mtime(run_bench, tmp_path):
    run_bench("--method", "coop", "OPTIM.MAX_EPOCH", 1)
    run_bench("--method", "cpn", "OPTIM.MAX_EPOCH", 2)
    table = invoke_cli("compare", tmp_path / "output", "--format", "csv").stdout
    settings = {row["Method"]: row["Settings"] for row in parse_measured_rows(table)}
    assert settings == {"coop": "MAX_EPOCH=1", "cpn (adapted)": "MAX_EPOCH=2"}
    os.utime(max((tmp_path / "output").rglob("results.json")), (0, 0))
    assert invoke_cli("compare", tmp_path / "output", "--format", "csv").stdout == table
