"""The examples of docs/own-method.md, executed as written."""

import json
import re
import shlex

import numpy as np
import pytest

from tests.conftest import (
    are_state_dicts_equal,
    find_single_file,
    invoke_cli,
    load_run_state_dict,
    read_all_results,
)
from tests.own_methods import CONTEXT, ENTROPY_UTL, LOSS_CURVE, MANUAL, MARGIN, OFFSETS, write_file
from tests.synthetic_datasets import make_noise, save_image


def test_documented_commands_produce_the_table_and_the_plot(weights_file, tmp_path, monkeypatch):
    (block,) = re.findall(r"```bash\n([^`]*?) > table.tex", MANUAL.replace("\\\n", ""), re.DOTALL)
    bench, compare = (shlex.split(line)[1:] for line in block.splitlines())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "offsets.py").write_text(OFFSETS)
    for number, name in enumerate(["food/soup", "food/pie", "food/rice", "grocery"]):
        for index in range(20):
            save_image(tmp_path / name / f"{index}.png", make_noise(number, index, size=16))

    invoke_cli(*bench, "--backbone", weights_file, "--split", 0)
    assert len(read_all_results(tmp_path / "output")) == 4
    table = invoke_cli(*compare, "--metric", "auroc").stdout
    assert all(text in table for text in ("food: grocery", "offsets, SCALE=0.3", "prototypes"))
    assert "1 of 5 splits" in table
    assert (tmp_path / "scale.pdf").read_bytes().startswith(b"%PDF")
    questions = re.findall(r"\? \| `utl (compare [^`]*)`", MANUAL)
    assert "compare output --cost" in questions
    assert all(invoke_cli(*question.split()).exit_code == 0 for question in questions)


def test_context_example_matches_coop_and_margin_example_scores_the_margin(run_bench, tmp_path):
    run_bench("--method", write_file(tmp_path / "context.py", CONTEXT), output="context")
    keys = ["TRAINER.OPENMARGIN.N_CTX", 4, "TEST.SCORE", "margin"]
    run_bench("--method", write_file(tmp_path / "margin.py", MARGIN), *keys)
    assert are_state_dicts_equal(
        load_run_state_dict(tmp_path / "context"), load_run_state_dict(tmp_path / "output")
    )
    context, margin = (
        json.loads(find_single_file(tmp_path / name, "scores.json").read_text())["scores"]
        for name in ("context", "output")
    )
    # With six classes, (1 - p_top1) / 5 <= p_top2 <= 1 - p_top1.
    log_odds = -np.log(np.expm1(-np.array(context["msp"])))
    assert np.all((log_odds < margin["margin"]) & (margin["margin"] < log_odds + np.log(5)))


def test_loss_curve_example_plots_the_logged_term(run_bench, tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.chdir(tmp_path)
    run_bench("--method", write_file(tmp_path / "entropy_utl.py", ENTROPY_UTL))
    namespace = {}
    exec(LOSS_CURVE, namespace)
    log = find_single_file(tmp_path / "output", "log.txt").read_text()
    expected = [float(value) for value in re.findall(r" entropy (\S+) lr", log)]
    (line,) = namespace["axes"].lines
    assert list(line.get_xdata()) == [1, 2, 3]
    assert list(line.get_ydata()) == pytest.approx(expected, abs=1e-4)
    assert (tmp_path / "entropy.pdf").read_bytes().startswith(b"%PDF")
