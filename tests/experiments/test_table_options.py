"""Tracks, added scores, costs, groups of outlier sets, and the LaTeX layout."""

import re
import shutil
import subprocess

import pytest

from tests.experiments.synthetic_results import (
    DEFAULTS,
    make_result,
    make_split_results,
    override_settings,
    parse_measured_rows,
    render_measured_rows,
)
from utl.common.errors import UTLError
from utl.experiments.tables.comparison import (
    add_outlier_groups,
    render_comparison,
    select_score_rule,
)
from utl.experiments.tables.formatters import FORMATTERS
from utl.experiments.tables.groups import group_runs
from utl.experiments.tables.plot import collect_panels


def make_unlabelled_config(source, pool_hash=None, **settings):
    hashes = {"DATASET.UNLABELLED_SHA256": pool_hash} if pool_hash else {}
    return {"settings": override_settings(**settings) | {"DATASET.UNLABELLED": source} | hashes}


TRACKS = {
    "utl": {},
    "utl (unlabelled test)": make_unlabelled_config("test"),
    "utl (unlabelled train)": make_unlabelled_config("train"),
    "utl (unlabelled pool)": make_unlabelled_config("pool", "0" * 12),
    "adaneg (stream)": {"method": "adaneg", "notes": {"kind": "stream"}},
}
TRACK_RESULTS = [
    make_result(80 + index, **changes) for index, changes in enumerate(TRACKS.values())
]


@pytest.mark.parametrize("output_format", FORMATTERS)
@pytest.mark.parametrize("options", [{}, {"metrics": ["oscr"]}])
def test_every_format_names_the_track_of_each_row(output_format, options):
    table = render_comparison(TRACK_RESULTS, output_format, **options)
    assert all(name in table for name in TRACKS)
    assert "UNLABELLED" not in table


def test_plot_labels_name_the_track():
    (panel,) = collect_panels(group_runs(TRACK_RESULTS), "shots", ["oscr"]).values()
    assert set(panel) == set(TRACKS)


@pytest.mark.parametrize("options", [{}, {"metrics": ["oscr"]}])
def test_rows_are_ranked_only_within_their_track(options):
    runs = [*TRACK_RESULTS, make_result(70, method="coop")]
    runs += [make_result(60, method="oslo", notes={"kind": "transductive"})]
    runs += [
        make_result(99, method="other", **make_unlabelled_config("pool", "1" * 12))
    ]  # another pool
    marked = set(re.findall(r"([\d.]+) [*+]", render_comparison(runs, **options)))
    assert marked - {"60.00", "70.00"} == {"80.00", "81.00"}


def test_published_rows_appear_only_on_the_default_track():
    assert (
        render_comparison(TRACK_RESULTS).count("utl, pub")
        == render_comparison(TRACK_RESULTS[:1]).count("utl, pub")
        > 0
    )
    assert "published" not in render_comparison(TRACK_RESULTS[1:]) + render_comparison(
        TRACK_RESULTS[1:], metrics=["oscr"]
    )


def test_track_is_paired_with_the_default_track_of_the_same_method():
    plus = {"method": "utl+"}
    runs = make_split_results([70, 71]) + make_split_results([80, 81], **plus)
    runs += make_split_results([75, 76], settings=override_settings(LR=2), **plus)
    runs += make_split_results([83, 84], **plus, **make_unlabelled_config("test"))
    runs += make_split_results([77, 78], **plus, **make_unlabelled_config("test", LR=2))

    def render_differences(**options):
        rows = [row for row in render_measured_rows(runs, **options) if row["Baseline"]]
        return {row["Method"]: (row["Baseline"], float(row["OSCR"])) for row in rows}

    assert render_differences() == {
        "utl+": ("utl", 10),
        "utl+, LR=2": ("utl", 5),
        "utl+ (unlabelled test)": ("utl+", 3),
        "utl+ (unlabelled test), LR=2": ("utl+, LR=2", 2),
    }
    assert render_differences(baseline="utl")["utl+ (unlabelled test)"] == ("utl", 13)
    for name in ("utl+ (unlabelled test)", "utl+, UNLABELLED=test"):
        assert render_differences(baseline=name)["utl+"] == ("utl+ (unlabelled test)", -3)


def test_added_scores_are_shown_only_on_request():
    by_score = {
        rule: make_result(v)["by_score"]["msp"] for rule, v in [("msp", 80), ("energy", 70)]
    }
    runs = [make_result(by_score=by_score, added_scores=["energy"])]

    def render_scores(runs):
        return [(row["Score"], row["OSCR"]) for row in render_measured_rows(runs)]

    assert render_scores(runs) == [("MSP", "80.0")]
    assert render_scores(select_score_rule(runs, "energy")) == [("ENERGY", "70.0")]
    assert render_scores(select_score_rule(runs, "all")) == [("MSP", "80.0"), ("ENERGY", "70.0")]
    assert render_scores([make_result(by_score=by_score)]) == render_scores(
        select_score_rule(runs, "all")
    )  # method-defined rules


def make_cost(seconds, **changes):
    costs = {"train_seconds": seconds, "parameters": 8192, "peak_megabytes": None}
    costs |= {"test_milliseconds": 0.02, "image_encoder": [], "runs_in_batch": 1}
    return {"cost": costs | {"device": "cpu"} | changes}


COST_RESULTS = [
    make_result(80, **make_cost(10)),
    make_result(82, split=1, **make_cost(20)),
    make_result(split=2),
]
COST_RESULTS += [make_result(split=3, **make_cost(1, device="A100", runs_in_batch=5))]
COST_RESULTS += [make_result(method="MaPLe", **make_cost(1234.5, image_encoder=["train", "test"]))]


def test_costs_are_averaged_only_within_equal_conditions():
    columns = "Runs", "OSCR", "Training (s)", "Image encoder", "Device", "Trained together"
    rows = render_measured_rows(COST_RESULTS, cost=True)
    assert [tuple(row[column] for column in columns) for row in rows] == [
        ("2", "81.0", "15.0", "not counted", "cpu", ""),
        ("1", "80.0", "", "not recorded", "not recorded", ""),
        ("1", "80.0", "1.0", "not counted", "A100", "5 runs"),
        ("1", "80.0", "1234.5", "in train and test", "cpu", ""),
    ]
    assert "Peak memory (MB)" not in rows[0]
    for output_format in ("text", "markdown", "latex"):
        table = render_comparison(COST_RESULTS, output_format, metrics=["auroc"], cost=True)
        assert all(text in table for text in ("1,234.5", "8,192", "AUROC", "stored features"))
    with pytest.raises(UTLError, match="--cost"):
        render_comparison([make_result()], cost=True)


def make_outlier_result(sets, **changes):
    set_metrics = {name: {"auroc": value, "fpr95": 100 - value} for name, value in sets.items()}
    mean = {"auroc": (value := sum(sets.values()) / len(sets)), "fpr95": 100 - value}
    outliers = {"by_outlier_set": {"msp": set_metrics}, "outlier_mean": {"msp": mean}}
    return make_result(unknown_images=5, **outliers, **changes)


OUTLIER_RESULTS = [
    make_outlier_result({"a": 60, "b": 70, "c": 98}),
    make_outlier_result({"a": 50, "d": 1}, dataset="mine"),
]


def test_outlier_group_has_a_mean_only_if_a_run_has_all_members():
    runs = add_outlier_groups(OUTLIER_RESULTS, ["near = a, b,", "far=c"])
    incomplete_row, complete_row = parse_measured_rows(render_comparison(runs, "csv"))
    columns = "near mean AUROC", "near mean FPR95", "far mean AUROC", "Mean outlier AUROC"
    assert [complete_row[column] for column in columns] == ["65.0", "35.0", "98.0", "76.0"]
    assert incomplete_row["near mean AUROC"] == ""
    assert render_measured_rows(runs, metrics=["fpr95"])[0]["tinyimagenet: near mean"] == "35.0"
    assert "near mean: the unweighted mean of a, b." in render_comparison(runs)


@pytest.mark.parametrize(
    ("specs", "expected_text"),
    [
        (["near"], "near=a,b"),
        (["near=a", "near=b"], "near=b"),
        (["near=a,e"], "a, b, c, d"),
        (["near=b,d"], "near=b,d"),
    ],
)
def test_invalid_outlier_group_raises(specs, expected_text):
    with pytest.raises(UTLError, match=expected_text):
        add_outlier_groups(OUTLIER_RESULTS, specs)


def test_latex_aligns_decimal_points():
    table = render_comparison(
        [make_result(100), make_result(7.5, method="coop")], "latex", baseline="utl"
    )
    assert r"& \textbf{100.00} &" in table
    assert r"& \phantom{10}7.50 &" in table
    assert r"& \phantom{1,2}15.00 &" in render_comparison(COST_RESULTS, "latex", cost=True)


def test_long_latex_table_is_split_into_floats():
    table = render_comparison(
        [make_result(dataset="mine", settings=override_settings(LR=n)) for n in range(2, 42)],
        "latex",
    )
    assert re.findall(r"tab:([\w-]+)", table) == ["mine", "mine-2"]
    assert re.findall(r"LR=(\d+)", table) == [str(n) for n in range(2, 42)]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    special_characters = make_result(
        method="[a]_b & 5% λ", settings=DEFAULTS | {"TRAINER.A.B": r"\x{~^<}#$"}
    )
    tables = [
        render_comparison(
            [*TRACK_RESULTS, special_characters], "latex", baseline="utl", metrics=metrics
        )
        for metrics in ([], ["oscr"], ["oscr", "fpr95"])
    ]
    tables += [render_comparison(COST_RESULTS, "latex", cost=True)]
    tables += [render_comparison(add_outlier_groups(OUTLIER_RESULTS, ["[n]ear=a"]), "latex")]
    tables += [
        render_comparison(
            [
                make_result(settings=override_settings(LR=learning_rate))
                for learning_rate in range(70)
            ],
            "latex",
        )
    ]
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "t.tex").write_text("\n".join([preamble, *tables, r"\end{document}"]))
    command = ["pdflatex", "-interaction=nonstopmode", "t.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout
    assert not re.search("Overfull|too large", process.stdout)
