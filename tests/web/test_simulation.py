"""The simulated review of benchmarks/review.py."""

from types import SimpleNamespace

from review import main, order_annotations

from tests.classifier.synthetic_images import write_classes
from tests.conftest import invoke_cli
from utl.web.queues import Queues


def test_cluster_takes_one_decision_per_label_and_no_image_repeats():
    queues = Queues([["a", "b", "c"]], ["d"], ["d", "e"], ["f"])
    predictions = SimpleNamespace(
        queues=queues, to_page_data=lambda: {"queues": {"all": list("gfedcba")}}
    )
    steps = order_annotations(predictions, {"a": "(refuse)", "b": "hat", "c": "(refuse)"})
    assert steps == [["a", "c"], ["b"], ["d"], ["e"], ["f"], ["g"]]


def test_validation_reads_no_test_image(tmp_path, weights_file):
    write_classes(tmp_path / "train", ["red", "green", "blue", "yellow", "cyan"], count=16)
    cli_args = [tmp_path, "--backbone", weights_file, "--method", "prototypes", "--validate"]
    rows = [line.split() for line in invoke_cli(*cli_args, command=main).stdout.splitlines()]
    assert [row[3] for row in rows if row[1:3] == ["at", "random"]] == ["20.0", "30.0"] * 2
