import pytest

import utl
from tests.classifier.synthetic_images import CLASSES, write_classes
from tests.conftest import get_small_overrides, invoke_cli


@pytest.fixture
def train_directory(tmp_path):
    return write_classes(tmp_path / "images", CLASSES)


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def fit(train_directory, model, weights_file):
    """`utl fit` with the tiny CLIP. Later arguments override earlier ones."""

    def run_fit(*arguments, directory=train_directory):
        method = arguments[arguments.index("--method") + 1] if "--method" in arguments else "utl+"
        quick = [*get_small_overrides(method), "OPTIM.MAX_EPOCH", 2]
        return invoke_cli(
            "fit", directory, "-o", model, "--backbone", weights_file, *quick, *arguments
        )

    return run_fit


@pytest.fixture
def classifier(weights_file):
    def create_classifier(method="utl+", **options):
        quick = [*get_small_overrides(method), "OPTIM.MAX_EPOCH", 2]
        settings = dict(zip(quick[::2], quick[1::2], strict=True))
        defaults = {"backbone": weights_file, "device": "cpu", "settings": settings}
        return utl.OpenSetClassifier(method, **(defaults | options))

    return create_classifier
