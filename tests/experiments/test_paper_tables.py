"""Several directories and metrics, `--row`, and the LaTeX of a two-column paper."""

import csv

import pytest

from tests.conftest import assert_cli_error, invoke_cli
from tests.experiments.synthetic_results import (
    DEFAULTS,
    make_result,
    override_settings,
    render_measured_rows,
    write_results,
)
from utl.experiments.tables.comparison import render_comparison


def make_task_result(oscr, dataset="a", shots=16, **changes):
    """Return a result whose AUROC is `oscr` + 10, and whose FPR95 is 100 - `oscr`."""
    metrics = {"accuracy": 99, "oscr": oscr, "auroc": oscr + 10, "fpr95": 100 - oscr}
    task = {"dataset": dataset, "shots": shots, "fingerprint": f"{dataset}{shots}"}
    return make_result(**task, **metrics, by_score={"msp": metrics}, **changes)


RESULTS = [
    make_task_result(80),
    make_task_result(60, "b"),
    make_task_result(70, method="coop"),
    make_task_result(64, "b", method="coop"),
    make_task_result(75, settings=override_settings(LR=2)),
]


@pytest.fixture
def compare(tmp_path):
    """Return a function that runs `utl compare` on `results`, with one --row for each spec."""

    def run_command(results, row_specs, *options):
        rows = [argument for spec in row_specs for argument in ("--row", spec)]
        return invoke_cli(
            "compare", write_results(tmp_path, results), "--format", "csv", *rows, *options
        )

    return run_command


def parse_columns(outcome, *columns):
    rows = csv.DictReader(outcome.stdout.splitlines())
    return [tuple(row[column] for column in columns) for row in rows if not row.get("Baseline")]


def test_each_dataset_has_a_column_for_each_metric(compare):
    outcome = compare(RESULTS[:4], [], "--metric", "oscr", "--metric", "auroc", "--metric", "OSCR")
    header, *rows = (row[:13] for row in csv.reader(outcome.stdout.splitlines()))
    assert header[1::2] == [
        f"{name}: {metric}" for name in ("a", "b", "Mean") for metric in ("OSCR", "AUROC")
    ]
    assert [list(map(float, row[1::2])) for row in rows] == [
        [80, 90, 60, 70, 70, 80],
        [70, 80, 64, 74, 67, 77],
    ]


def test_latex_has_column_groups_and_ranks_each_metric_in_its_direction():
    table = render_comparison(RESULTS[:4], "latex", metrics=["oscr", "fpr95"])
    assert (
        r" & \multicolumn{2}{c}{a} & \multicolumn{2}{c}{b} & \multicolumn{2}{c}{Mean} \\" in table
    )
    assert r"\cmidrule(lr){2-3} \cmidrule(lr){4-5} \cmidrule(lr){6-7}" in table
    assert r"utl & \textbf{80.00} & \textbf{20.00} & 60.00 & 40.00 &" in table


def test_only_a_wide_table_spans_both_columns():
    assert r"\begin{table}" in render_comparison(RESULTS, "latex", metrics=["oscr"])
    assert r"\begin{table*}" in render_comparison(
        RESULTS, "latex", metrics=["oscr", "auroc", "fpr95"]
    )


def test_each_shot_count_has_its_own_mean():
    runs = [make_task_result(10 * shots, shots=shots) for shots in (1, 2)]
    (row,) = render_measured_rows(runs, metrics=["oscr"])
    assert not any(title.startswith("Mean") for title in row)
    runs += [make_task_result(30 * shots, "b", shots) for shots in (1, 2)]
    (row,) = render_measured_rows(runs, metrics=["oscr"])
    assert {title: value for title, value in row.items() if title.startswith("Mean") and value} == {
        "Mean, 1 shot": "20.0",
        "Mean, 2 shots": "40.0",
    }


def test_latex_has_the_data_hash_only_if_rows_of_a_task_differ_in_it():
    assert "& Data &" not in render_comparison(RESULTS, "latex")
    other_split = make_task_result(50, method="clip", split=1) | {"fingerprint": "other"}
    assert "& Data &" in render_comparison([*RESULTS, other_split], "latex")


def test_directories_are_merged_and_may_overlap(tmp_path):
    first = write_results(tmp_path / "first", RESULTS[:2])
    second = write_results(tmp_path / "second", RESULTS[2:])
    expected = invoke_cli("compare", tmp_path).stdout
    assert invoke_cli("compare", first, second).stdout == expected
    assert invoke_cli("compare", first, tmp_path, second).stdout == expected
    (tmp_path / "empty").mkdir()
    assert_cli_error(invoke_cli("compare", first, tmp_path / "empty"), str(tmp_path / "empty"))


def test_runs_of_different_directories_with_different_sources_are_not_averaged(tmp_path):
    directories = [
        write_results(
            tmp_path / str(seed),
            [make_task_result(80, seed=seed, sources={"words.txt": str(seed)})],
        )
        for seed in (1, 2)
    ]
    assert parse_columns(invoke_cli("compare", *directories, "--format", "csv"), "Runs") == [
        ("1",),
        ("1",),
    ]


@pytest.mark.parametrize(
    ("row_specs", "expected"),
    [
        (["coop:CoOp", "utl:Ours"], [("CoOp", "70.0"), ("Ours", "80.0")]),
        (["utl, lr=2 : Ours: fast", "coop"], [("Ours: fast", "75.0"), ("coop", "70.0")]),
        (["LR=2", "utl"], [("utl, LR=2", "75.0"), ("utl", "80.0")]),
    ],
)
def test_rows_are_selected_ordered_and_renamed(compare, row_specs, expected):
    assert parse_columns(compare(RESULTS, row_specs, "--metric", "oscr"), "Method", "a") == expected
    summary = parse_columns(compare(RESULTS, row_specs), "Data set", "OSCR")
    assert summary[:2] == [("a", value) for _, value in expected]


def test_row_order_holds_if_the_first_dataset_lacks_a_row(compare):
    outcome = compare(RESULTS[:2] + RESULTS[3:], ["coop", "utl"], "--metric", "oscr")
    assert parse_columns(outcome, "Method") == [("coop",), ("utl",)]


def test_title_keeps_the_track_and_the_terms_in_which_its_rows_differ(compare):
    stream = make_task_result(1, method="adaneg", notes={"kind": "stream"})
    runs = [stream, RESULTS[0], make_task_result(81, code="edited")]
    outcome = compare(runs, ["adaneg:Online", "utl:Ours"], "--metric", "oscr")
    assert parse_columns(outcome, "Method") == [
        ("Online (stream)",),
        ("Ours, code=3f9a12",),
        ("Ours, code=edited",),
    ]


def test_label_has_no_hash_that_only_unselected_rows_need(compare):
    runs = [RESULTS[0], make_task_result(81, code="edited")]
    outcome = compare(runs, ["code=edited"], "--metric", "oscr")
    assert parse_columns(outcome, "Method", "a") == [("utl", "81.0")]


def test_selector_may_have_a_colon_and_prefers_the_exact_letter_case(compare):
    runs = [
        make_task_result(1, method="coop", backbone="timm:a"),
        make_task_result(2, method="coop"),
        make_task_result(3, method="CoOp", door="stock", settings=DEFAULTS),
    ]
    outcome = compare(runs, ["CoOp:Stock", "coop, timm:a:Timm"], "--metric", "oscr")
    assert parse_columns(outcome, "Method", "a") == [("Stock", "3.0"), ("Timm", "1.0")]


def test_rows_of_different_datasets_may_share_a_title(compare):
    outcome = compare([RESULTS[1], RESULTS[4]], ["utl:Ours", "LR=2:Ours"], "--metric", "oscr")
    assert parse_columns(outcome, "Method", "Mean") == [("Ours", "67.5")]


@pytest.mark.parametrize("options", [[], ["--metric", "oscr"]])
def test_published_rows_appear_only_if_selected(compare, options):
    def list_methods(*row_specs):
        return parse_columns(compare([make_result()], row_specs, *options), "Method")

    assert list_methods("utl:Ours") == [("Ours",)]
    *published, last = list_methods("published", "utl:Ours")
    assert last == ("Ours",)
    assert "utl, published" in published[0][0]
    assert list_methods("utl:Ours", "published") == [last, *published]


def test_baseline_may_be_a_title(compare):
    outcome = compare(
        RESULTS, ["coop:Other", "utl:Ours"], "--metric", "oscr", "--baseline", "Other"
    )
    rows = [row for row in csv.DictReader(outcome.stdout.splitlines()) if row["Baseline"]]
    assert [(row["Method"], row["OSCR"]) for row in rows] == [("Ours", "10.0"), ("Ours", "-4.0")]


@pytest.mark.parametrize(
    ("row_specs", "fragments"),
    [
        (["clip:Ours"], ["clip:Ours", "'utl, LR=2'"]),
        ([":Ours"], [":Ours"]),
        (["utl:A", "utl:B"], ["utl:A", "utl:B"]),
        (["utl:A", "coop:A"], ["'A'"]),
        (["published"], ["published"]),
    ],
)
def test_invalid_row_raises(compare, row_specs, fragments):
    assert_cli_error(compare(RESULTS, row_specs), "--row", *fragments)
