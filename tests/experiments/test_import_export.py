"""`utl export`, and importing scores from other code."""

import json

import pytest

from tests.conftest import assert_cli_error, find_single_file, invoke_cli, read_all_results
from tests.experiments.synthetic_results import parse_measured_rows
from utl.images.image_ref import ImageRef


def run_export(file, split=0):
    return invoke_cli("export", "digits", 4, "--split", split, "-o", file)


def compare_scores(content, directory):
    (directory / "mine.json").write_text(json.dumps(content))
    return invoke_cli("compare", directory, "--scores", directory / "mine.json", "--format", "csv")


@pytest.fixture
def perfect_scores(tmp_path):
    run_export(tmp_path / "lists.json")
    test = json.loads((tmp_path / "lists.json").read_text())["test"]
    images = [
        {"path": i["path"], "prediction": max(i["label"], 0), "score": float(i["label"] >= 0)}
        for i in test
    ]
    return {"format_version": 1, "method": "Mine", "lists": "lists.json", "images": images[::-1]}


def test_imported_scores_are_compared_with_native_runs(run_bench, tmp_path, perfect_scores):
    run_bench("--method", "clip")
    lists = json.loads((tmp_path / "lists.json").read_text())
    assert ImageRef(lists["train"][0]["path"]).open().size == (8, 8)
    scores = json.loads(find_single_file(tmp_path / "output", "scores.json").read_text())
    rows = zip(lists["test"], scores["predictions"], scores["scores"]["msp"], strict=True)
    images = [{"path": image["path"], "prediction": p, "score": s} for image, p, s in rows]
    native_row, *_, imported_row = parse_measured_rows(
        compare_scores(perfect_scores | {"images": images}, tmp_path).stdout
    )
    assert (imported_row["Method"], imported_row["Data"]) == ("Mine", native_row["Data"])
    assert float(imported_row["AUROC"]) == pytest.approx(
        read_all_results(tmp_path)[0]["auroc"], abs=1e-3
    )


def test_invalid_scores_files_are_rejected(perfect_scores, tmp_path):
    first, *rest = perfect_scores["images"]
    for images, expected_term in [
        (rest, first["path"]),
        ([first, first, *rest], f"{len(rest) + 2} rows"),
        ([first | {"prediction": -1}, *rest], "-1"),
        ([first | {"score": "high"}, *rest], "'high'"),
        ([first | {"score": float("nan")}, *rest], "NaN"),
        ([first | {"label": 99}, *rest], "99"),
    ]:
        assert_cli_error(
            compare_scores(perfect_scores | {"images": images}, tmp_path), expected_term
        )
    for field, value in (("split", 2), ("fingerprint", "other")):
        assert_cli_error(
            compare_scores(perfect_scores | {field: value}, tmp_path), f"`{field}`", str(value)
        )
    assert_cli_error(compare_scores(perfect_scores | {"method": None}, tmp_path), "'method'")
    assert_cli_error(
        compare_scores(perfect_scores | {"lists": "mine.json"}, tmp_path), "utl export"
    )


def test_scores_are_rejected_with_the_lists_of_another_split(perfect_scores, tmp_path):
    lists = tmp_path / "lists.json"
    assert run_export(lists).exit_code == 0
    assert_cli_error(run_export(lists, split=2), str(lists), "split 0")
    assert (
        parse_measured_rows(compare_scores(perfect_scores, tmp_path).stdout)[0]["OSCR"] == "100.0"
    )
    perfect_scores["fingerprint"] = json.loads(lists.read_text())["fingerprint"]
    lists.unlink()
    run_export(lists, split=2)
    assert_cli_error(compare_scores(perfect_scores, tmp_path), "`fingerprint`", "split 2")


def test_export_does_not_overwrite_another_format(weights_file, tmp_path):
    file = tmp_path / "existing"
    for content in (weights_file.read_bytes(), b'{"format_version": 1, "images": []}'):
        file.write_bytes(content)
        assert_cli_error(run_export(file), str(file))
        assert file.read_bytes() == content
