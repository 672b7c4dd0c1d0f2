"""The summary, per-data-set and per-class tables, in all four formats."""

import csv
import inspect
import itertools
import subprocess
import sys

import pytest

from tests.conftest import assert_cli_error, invoke_cli
from tests.experiments.synthetic_results import (
    DEFAULTS,
    make_result,
    make_split_results,
    override_settings,
    render_measured_rows,
)
from utl.common.errors import UTLError
from utl.experiments.tables.comparison import render_comparison, select_score_rule
from utl.experiments.tables.formatters import FORMATTERS
from utl.experiments.tables.groups import group_runs, list_missing_runs
from utl.experiments.tables.metric_columns import get_metric_notes
from utl.experiments.tables.plot import collect_panels
from utl.experiments.tables.row_labels import get_overrides


def render_all_rows(results, **options):
    return list(csv.DictReader(render_comparison(results, "csv", **options).splitlines()))


def parse_block_methods(table):
    """Return the method names in each block of a text table."""
    blocks = []
    for line in table.partition("Paired")[0].splitlines():
        if line.startswith("---"):
            blocks.append([])
        elif blocks:
            blocks[-1] += [word for word in line.split() if word in ("utl", "CoOp")]
    return blocks


def test_summary_has_mean_std_score_augmentation_and_published_row():
    table = render_comparison(make_split_results([80, 90]))
    (measured_line,) = (line for line in table.splitlines() if "85.00 ± 7.07" in line)
    assert "MSP" in measured_line
    assert "centre crop" in measured_line
    assert any("published" in line and "85.19 ± 2.29" in line for line in table.splitlines())


def test_splits_have_equal_weight_regardless_of_seed_count():
    (row,) = render_measured_rows(
        [
            *make_split_results([80, 90]),
            *make_split_results([70], seed=2),
            *make_split_results([60], seed=3),
        ]
    )
    assert (row["OSCR"], row["OSCR spread"], row["Runs"]) == ("80.0", "14.1421", "4")  # 70 and 90


def test_std_is_over_seeds_for_a_single_split():
    (row,) = render_measured_rows([*make_split_results([80]), *make_split_results([90], seed=2)])
    assert (row["OSCR"], row["OSCR spread"]) == ("85.0", "7.0711")


@pytest.mark.parametrize(
    "change", [{"shots": 4}, {"backbone": "ViT-B/32"}, {"method": "CoOp"}, {"unknown_images": 0}]
)
def test_published_rows_require_a_matching_setting(change):
    assert "utl, published" not in render_comparison([make_result(**change)])


def test_exact_repeat_is_deduplicated_and_different_repeat_is_a_variant():
    assert [len(group.runs) for group in group_runs([make_result(), make_result()])] == [1]
    for other in (make_result(fingerprint="other"), make_result(70)):
        assert [g.format_label() for g in group_runs([make_result(), other])] == [
            "utl",
            "utl, variant=2",
        ]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("f0", "f0", [["utl", "CoOp"]]),
        ("f0", "f1", [["utl"], ["CoOp"]]),
        (None, None, [["utl"], ["CoOp"]]),
    ],
)
def test_rows_share_a_block_only_with_equal_fingerprints(first, second, expected):
    runs = [make_result(fingerprint=first), make_result(method="CoOp", fingerprint=second)]
    assert parse_block_methods(render_comparison(runs)) == expected


def test_compare_prints_the_table_of_a_directory(run_bench, tmp_path):
    printed = run_bench("--method", "clip", "--method", "coop", splits=(0, 1)).stdout
    (tmp_path / "output" / "results.json").write_text("[1, 2]")
    outcome = invoke_cli("compare", tmp_path / "output")
    assert outcome.stdout.startswith(printed)
    assert "coop, MAX_EPOCH=3 on digits, 4 shots: split 2, 3, 4." in outcome.stdout
    assert str(tmp_path / "output" / "results.json") in outcome.stderr
    (tmp_path / "empty").mkdir()
    assert_cli_error(invoke_cli("compare", tmp_path / "empty"), str(tmp_path / "empty"))


def make_three_method_results():
    values = {"utl": (80, 82, 84), "utl+": (83, 86, 89), "=a_b|c": (10, 20, 30)}
    return [run for method in values for run in make_split_results(values[method], method=method)]


@pytest.mark.parametrize(
    ("output_format", "phrases"),
    [
        ("text", ["86.00 ± 3.00 *", "82.00 ± 2.00 +", "20.00 ± 10.00 *", "LMC, published (S6;"]),
        ("markdown", ["**86.00 ± 3.00**", "<u>82.00 ± 2.00</u>", r"| =a\_b\|c |"]),
        ("latex", [r"\textbf{86.00 $\pm$ 3.00}", r"=a\_b$|$c &"]),
    ],
)
def test_best_two_cells_are_marked_and_names_are_escaped(output_format, phrases):
    table = render_comparison(make_three_method_results(), output_format)
    assert all(phrase in table for phrase in phrases)


def test_csv_is_one_table_of_plain_numbers():
    rows = render_all_rows(make_three_method_results())
    plus, difference = (row for row in rows if row["Method"] == "utl+")
    assert (float(plus["OSCR"]), plus["Data set"], plus["Baseline"]) == (86, "tinyimagenet", "")
    assert (float(difference["OSCR"]), difference["Baseline"]) == (4, "utl")
    assert "'=a_b|c" in {row["Method"] for row in rows}


def test_per_dataset_csv_has_differences_only_with_a_baseline():
    assert len(render_measured_rows(make_three_method_results(), metrics=["oscr"])) == 3
    rows = render_measured_rows(make_three_method_results(), metrics=["oscr"], baseline="utl+")
    assert [row["OSCR"] for row in rows if row["Baseline"]] == ["-4.0", "-66.0"]


def test_latex_is_one_labelled_table_without_a_baseline():
    options = {"dataset": "my_data"}
    runs = make_split_results([80, 81], **options) + make_split_results(
        [76, 77], settings=override_settings(LR=2), **options
    )
    table = render_comparison(runs, "latex")
    assert table.count(r"\begin{table") == 1
    assert all(text in table for text in (r"\label{tab:my-data}", "AUROC:"))
    assert r"utl & LR=2 & 76.50 $\pm$ 0.71" in table
    assert r"& $-$4.00 $\pm$ 0.00" in render_comparison(runs, "latex", baseline="utl")


def test_mean_column_requires_every_dataset():
    runs = [
        make_result(80),
        make_result(90, dataset="cifar10", fingerprint="c"),
        make_result(70, method="coop"),
    ]
    rows = {row["Method"]: row for row in render_all_rows(runs, metrics=["oscr"])}
    assert (rows["utl"]["Mean"], rows["coop"]["Mean"]) == ("85.0", "")
    assert float(rows["utl, published (ViT-B/16)"]["Mean"]) == pytest.approx((93.44 + 85.19) / 2)


def test_only_benchmark_defaults_may_differ_within_a_row():
    def make_dataset_result(dataset, smoothing, **extra_settings):
        benchmark_defaults = {"TRAINER.UTL.SMOOTHING": 0.001} if dataset == "imagenet200" else {}
        defaults = {"method": DEFAULTS, "benchmark": benchmark_defaults}
        settings = override_settings(SMOOTHING=smoothing) | extra_settings
        return make_result(
            dataset=dataset, fingerprint=dataset, settings=settings, defaults=defaults
        )

    def render_means(*runs):
        return [row["Mean"] for row in render_measured_rows(runs, metrics=["oscr"])]

    digits = make_dataset_result("digits", 0.1)
    assert render_means(digits, make_dataset_result("imagenet200", 0.001)) == ["80.0"]
    assert render_means(digits, make_dataset_result("imagenet200", 0.1)) == ["", ""]
    assert render_means(digits, make_dataset_result("clothing", 0.001)) == ["", ""]
    assert render_means(
        digits, make_dataset_result("clothing", 0.1, **{"MODEL.PRECISION": "int8"})
    ) == ["", ""]
    assert render_means(digits, make_dataset_result("clothing", 0.1) | {"code": "edited"}) == [
        "",
        "",
    ]


def test_row_without_the_metric_is_kept_and_table_without_values_raises():
    run_with_aupr = make_result(method="coop")
    run_with_aupr["by_score"] = {"msp": run_with_aupr["by_score"]["msp"] | {"aupr": 60}}
    rows = render_measured_rows([make_result(), run_with_aupr], metrics=["aupr"])
    assert [(row["Method"], row["tinyimagenet"]) for row in rows] == [("utl", ""), ("coop", "60.0")]
    with pytest.raises(UTLError, match="--metric aupr"):
        render_comparison([make_result()], metrics=["aupr"])


def test_missing_splits_seeds_and_methods_are_listed():
    complete_runs = make_split_results([80] * 5)
    assert list_missing_runs(group_runs(complete_runs)) == []
    lines = list_missing_runs(
        group_runs([*complete_runs, make_result(method="coop", shots=4, seed=2)])
    )
    assert lines == [
        "Missing: coop on tinyimagenet, 4 shots: split 1, 2, 3, 4.",
        "Missing: utl on tinyimagenet, 4 shots: every run.",
        "Missing: coop on tinyimagenet, 16 shots: every run.",
    ]


def test_splits_need_not_share_their_seeds():
    def make_runs(method, splits):
        return [make_result(method=method, split=split, seed=1 + 100 * split) for split in splits]

    assert list_missing_runs(group_runs(make_runs("utl", range(5)))) == []
    runs = make_runs("utl", range(4)) + make_runs("coop", range(3))
    assert list_missing_runs(group_runs(runs)) == [
        "Missing: utl on tinyimagenet, 16 shots: split 4.",
        "Missing: coop on tinyimagenet, 16 shots: split 3 of seed 301.",
        "Missing: coop on tinyimagenet, 16 shots: split 4.",
    ]


@pytest.mark.parametrize("metrics", [[], ["oscr"]])
@pytest.mark.parametrize("output_format", FORMATTERS)
def test_partial_column_reports_missing_splits_and_test_images(output_format, metrics):
    table = render_comparison(
        make_split_results([80, 82], test_images=2000), output_format, metrics=metrics
    )
    (row,) = (line for line in table.splitlines() if "81.0" in line)
    assert "2 of 5 splits" in row
    assert "2000 of 10000 test images" in row
    assert "Partial" not in render_comparison(
        make_split_results([80] * 5, test_images=10_000), output_format, metrics=metrics
    )


def test_outlier_images_do_not_count_as_test_images():
    run = make_result(test_images=12_000, by_class={"a": {"images": 50}, "b": {"images": 70}})
    assert "120 of 10000 test images" in render_comparison([run])


def make_msp_mls_result():
    run = make_result(80)
    run["by_score"]["mls"] = make_result(60)["by_score"]["msp"]
    return run


@pytest.mark.parametrize("output_format", ["text", "markdown", "latex"])
def test_selected_score_is_in_the_caption_and_fallback_in_the_label(output_format):
    runs = select_score_rule([make_msp_mls_result(), make_result(70, method="coop")], "mls")
    table = render_comparison(runs, output_format, metrics=["auroc"])
    assert "Score: MLS" in table.partition("Method")[0]
    assert "coop, SCORE=msp" in table


def test_selected_score_replaces_the_primary_in_measured_and_published_rows():
    runs = select_score_rule([make_msp_mls_result(), make_result(70, method="coop")], "mls")
    assert [
        (r["Method"], r["Score"], r["tinyimagenet"])
        for r in render_all_rows(runs, metrics=["auroc"])
    ] == [
        ("utl", "MLS", "60.0"),
        ("coop, SCORE=msp", "MSP", "70.0"),
        ("utl, published (ViT-B/16)", "MLS", "88.26"),
    ]


def test_per_dataset_table_names_the_score_of_each_row():
    runs = [make_result(), make_result(method="mcm", score="mcm", by_score={"mcm": make_result()})]
    scores = {row["Method"]: row["Score"] for row in render_all_rows(runs, metrics=["oscr"])}
    assert (scores["utl"], scores["mcm"]) == ("MSP", "MCM")
    assert scores["LMC, published (own model)"] == "not stated"


def test_per_class_table_shows_score_settings_and_unrecorded_rows():
    by_class = {"a": {"name": "ant", "label": 0, "images": 5, "accuracy": 80, "accepted": 100}}
    runs = [
        make_result(settings=override_settings(LR=2), by_class=by_class),
        make_result(method="coop"),
    ]
    rows = render_measured_rows(runs, by_class=True)
    assert [(row["Method"], row["Score"], row["Class"], row["Accuracy"]) for row in rows] == [
        ("utl, LR=2", "MSP", "ant", "80.0"),
        ("coop", "MSP", "(not recorded)", ""),
    ]


def test_call_count_is_linear_in_the_number_of_settings():
    def count_calls(setting_count):
        runs = [
            run
            for learning_rate in range(setting_count)
            for run in make_split_results([1, 2], settings=override_settings(LR=learning_rate))
        ]
        call_counter = itertools.count()
        sys.setprofile(lambda *_: next(call_counter))
        try:
            render_comparison(runs, "csv")
            render_comparison(runs, "markdown", metrics=["oscr"])
            groups = group_runs(runs)
            list_missing_runs(groups)
            collect_panels(groups, "shots")
        finally:
            sys.setprofile(None)
        return next(call_counter)

    count_calls(2)  # warm up imports and caches
    assert count_calls(100) < 11 * count_calls(10)


def test_per_class_table_has_one_row_per_class_and_role_with_the_hardest_first():
    def make_known_entry(name, accuracy):
        return {"name": name, "label": 0, "images": 5, "accuracy": accuracy, "accepted": 100}

    def make_unknown_entry(name, accepted, predicted_label, image_count):
        entry = {"name": name, "label": -1, "images": 5, "accepted": accepted}
        return entry | {"taken_for": predicted_label, "taken": image_count}

    split_entries = [
        [make_known_entry("ant", 80), make_known_entry("bee", 60)],
        [make_known_entry("ant", 90), make_unknown_entry("bee", 20, 0, 1)],
    ]
    split_entries[0].append(make_unknown_entry("fly", 40, 0, 2))
    split_entries[1].append(make_unknown_entry("fly", 60, 1, 3))
    runs = [
        make_result(split=split, classes=["ant", "wasp"], by_class={e["name"]: e for e in entries})
        for split, entries in enumerate(split_entries)
    ]
    columns = ("Class", "Role", "Runs", "Accuracy", "Accepted", "Taken for")
    rows = render_measured_rows(runs, by_class=True)
    assert [tuple(row[column] for column in columns) for row in rows] == [
        ("bee", "known", "1", "60.0", "100.0", ""),
        ("ant", "known", "2", "85.0", "100.0", ""),
        ("fly", "unknown", "2", "", "50.0", "wasp"),
        ("bee", "unknown", "1", "", "20.0", "ant"),
    ]


def test_importing_the_formatters_does_not_import_pandas():
    modules = [
        inspect.getmodule(function)
        for function in (FORMATTERS["text"], get_metric_notes, get_overrides)
    ]
    imports = ", ".join(module.__name__ for module in modules)
    script = f"import sys, {imports}; assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
