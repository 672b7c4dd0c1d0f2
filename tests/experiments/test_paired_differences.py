"""Paired differences, and the choice of their baseline."""

import pytest
from scipy import stats

from tests.experiments.synthetic_results import (
    DEFAULTS,
    make_result,
    make_split_results,
    override_settings,
    render_measured_rows,
)
from utl.common.errors import UTLError
from utl.experiments.tables.comparison import render_comparison


def render_difference_rows(runs, **options):
    return [row for row in render_measured_rows(runs, **options) if row.get("Baseline")]


def make_smoothing_sweep(**changes):
    return [
        run
        for value in (0.5, 0.1, 0.001)
        for run in make_split_results(
            [80, 79], settings=override_settings(SMOOTHING=value), **changes
        )
    ]


def test_differences_have_a_student_t_interval():
    # Differences of 3, 4 and 5: a mean of 4, and 4.303 * 1 / sqrt(3) = 2.48.
    runs = make_split_results([80, 82, 84]) + make_split_results([83, 86, 89], method="utl+")
    assert "+4.00 ± 2.48" in render_comparison(runs)
    assert "-4.00 ± 2.48" in render_comparison(runs, baseline="utl+")


@pytest.mark.parametrize("seeds", [[1], [1, 2, 3]])
def test_repeated_seeds_of_deterministic_methods_do_not_narrow_the_interval(seeds):
    clip = [86.1, 84.0, 88.2, 85.5, 87.7]
    mcm = [87.9, 84.1, 88.3, 87.0, 88.4]
    runs = [run for seed in seeds for run in make_split_results(clip, method="clip", seed=seed)]
    runs += [run for seed in seeds for run in make_split_results(mcm, method="mcm", seed=seed)]
    (row,) = render_difference_rows(runs, baseline="clip")
    low, high = stats.ttest_rel(mcm, clip).confidence_interval()
    assert float(row["AUROC"]) == pytest.approx((low + high) / 2, abs=1e-4)
    assert float(row["AUROC spread"]) == pytest.approx((high - low) / 2, abs=1e-4)
    assert (row["Splits"], row["Runs"]) == ("5", str(5 * len(seeds)))


def test_runs_are_paired_by_seed_and_one_split_has_no_interval():
    runs = [make_result(50 + 10 * seed, seed=seed, shots="all") for seed in (1, 2, 3)]
    runs += [make_result(48 + 10 * seed, method="coop", seed=seed, shots="all") for seed in (1, 2)]
    (row,) = render_difference_rows(runs)
    assert (row["OSCR"], row["OSCR spread"], row["Runs"]) == ("-2.0", "", "2")


@pytest.mark.parametrize("fingerprints", [("f0", "other"), (None, None)])
def test_runs_with_different_or_missing_fingerprints_are_not_paired(fingerprints):
    runs = [make_result(method=m, fingerprint=f) for m, f in zip("ab", fingerprints, strict=True)]
    assert "Paired" not in render_comparison([*runs, make_result(fingerprint=None)])
    with pytest.raises(UTLError, match="--baseline 'a'"):
        render_comparison(runs, baseline="a")


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (None, "utl"),
        ("UTL", "utl"),
        ("utl, SMOOTHING=0.1", "utl"),
        ("utl, SMOOTHING=0.5", "utl, SMOOTHING=0.5"),
        ("utl smoothing=1e-3", "utl, SMOOTHING=0.001"),
        ("TRAINER.UTL.SMOOTHING=0.50", "utl, SMOOTHING=0.5"),
        ("ViT-B/16,SMOOTHING=0.5", "utl, SMOOTHING=0.5"),
    ],
)
def test_baseline_is_default_utl_or_the_selected_row(selector, expected):
    assert [
        row["Baseline"] for row in render_difference_rows(make_smoothing_sweep(), baseline=selector)
    ] == [expected] * 2


def test_baseline_selector_accepts_a_code_hash_or_a_tuple():
    other = make_result(code="0123456789ab", settings=DEFAULTS | {"INPUT.RRCROP_SCALE": [0.5, 1.0]})
    for selector in ("code=012345", "utl, RRCROP_SCALE=(0.5,1.0)"):
        (row,) = render_difference_rows([make_result(), other], baseline=selector)
        assert row["Baseline"] == "utl, RRCROP_SCALE=[0.5, 1.0], code=012345"


def test_without_utl_the_baseline_is_the_default_row_of_the_method():
    rows = render_difference_rows(
        [*make_smoothing_sweep(method="mine"), *make_split_results([1, 2], method="clip")]
    )
    assert [row["Baseline"] for row in rows] == ["mine"] * 2


def test_unknown_baseline_error_lists_the_row_labels():
    with pytest.raises(UTLError, match=r"'utl, SMOOTHING=0\.001'"):
        render_comparison(make_smoothing_sweep(), baseline="SMOOTHING=0.2")


def test_each_backbone_has_separate_rows_and_baseline():
    runs = [
        make_result(method=method, backbone=backbone)
        for backbone in ("ViT-B/16", "SigLIP2-B/16")
        for method in ("utl", "coop")
    ]
    assert len(render_measured_rows(runs, metrics=["oscr"])) == 4
    baselines = {row["Method"]: row["Baseline"] for row in render_difference_rows(runs)}
    assert baselines["coop, SigLIP2-B/16"] == "utl, SigLIP2-B/16"
    assert baselines["coop, ViT-B/16"] == "utl, ViT-B/16"
