"""The scripts in benchmarks/ that rescore finished runs or evaluate other splits."""

import re
from statistics import fmean

import ablate
import pytest
import random_splits
import readings

from tests.conftest import assert_cli_error, invoke_cli, read_all_results

TOLERANCE = 0.006  # the scripts print two decimals


def parse_metric_table(result):
    """Return {row title: [AUROC, OSCR]} from the Markdown table in `result.stdout`."""
    assert result.exit_code == 0, result.output
    rows = re.findall(r"^\| (.+?) +\| ([\d.]+) / ([\d.]+) ", result.stdout, re.MULTILINE)
    return {title: [float(auroc), float(oscr)] for title, auroc, oscr in rows}


def get_expected_metrics(runs):
    means = [fmean(run[metric] for run in runs) for metric in ("auroc", "oscr")]
    return pytest.approx(means, abs=TOLERANCE)


def test_default_readings_match_run_metrics(run_bench, tmp_path):
    run_bench(splits=(0, 1))
    runs = read_all_results(tmp_path / "output")
    result = invoke_cli(tmp_path / "output", "--shots", 4, command=readings.main)
    msp, _, mls, closed_mls = parse_metric_table(result).values()
    assert msp == get_expected_metrics(runs)
    assert mls == get_expected_metrics([run["by_score"]["mls"] for run in runs])
    assert mls != closed_mls


def test_ablation_matches_run_with_equivalent_setting(run_bench, tmp_path):
    run_bench("--method", "utl+")
    table = parse_metric_table(invoke_cli(tmp_path / "output", command=ablate.main))
    assert table["`utl+`"] == get_expected_metrics(read_all_results(tmp_path / "output"))
    for title, key, value in [
        ("without z", "NAME_WEIGHT", 0),
        ("with fixed ensemble weights", "ADAPTIVE", False),
    ]:
        run_bench("--method", "utl+", f"TRAINER.OPENUTLPLUS.{key}", value, output=key)
        assert table[title] == get_expected_metrics(read_all_results(tmp_path / key))


def test_runs_with_different_settings_are_not_averaged(run_bench, tmp_path):
    run_bench()
    run_bench("TRAINER.UTL.SMOOTHING", 0)
    output_directory = tmp_path / "output"
    result = invoke_cli(output_directory, "--shots", 4, command=readings.main)
    assert_cli_error(result, str(output_directory))


def test_first_five_random_splits_match_benchmark_splits(
    run_bench, tmp_path, data_root, weights_file
):
    run_bench("--method", "clip", "--root", data_root, dataset="cifar100", shots=1, splits=())
    expected_oscr = fmean(run["oscr"] for run in read_all_results(tmp_path / "output"))
    arguments = "cifar100", "--groups", 2, "--root", data_root, "--backbone", weights_file
    stdout = invoke_cli(*arguments, command=random_splits.main).stdout
    actual_oscr = float(re.search(r"first five: ([\d.]+)", stdout)[1])
    assert actual_oscr == pytest.approx(expected_oscr, abs=TOLERANCE)
