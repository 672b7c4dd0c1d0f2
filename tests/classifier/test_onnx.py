import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from tests.classifier.synthetic_images import make_class_array, run_predict, write_classes
from tests.conftest import PROJECT_ROOT, assert_cli_error, invoke_cli
from tests.encoders.conftest import dino, hub, siglip  # noqa: F401
from tests.synthetic_datasets import make_noise
from utl import OpenSetClassifier
from utl.images.image_ref import ImageRef
from utl.images.transforms import CENTER_CROP, Preprocessing

onnxruntime = pytest.importorskip("onnxruntime")

import onnx  # noqa: E402

from utl.classifier.export import onnx_export, quantization  # noqa: E402
from utl.classifier.export.preprocessing_graph import build_preprocessing_graph  # noqa: E402

MANUAL = (PROJECT_ROOT / "docs" / "deploy.md").read_text().split("```python\n")[1:]
CLIENT, FIXED_SIZE = (block.split("```")[0] for block in MANUAL)


def assert_portable(path):
    """What onnxruntime 1.17 reads, with no float64, and no tensor of the wrong declared type."""
    onnx.checker.check_model(path, full_check=True)
    exported = onnx.shape_inference.infer_shapes(onnx.load(path))
    assert exported.ir_version <= 9
    assert {(opset.domain, opset.version) for opset in exported.opset_import} == {("", 18)}
    types = {value.type.tensor_type.elem_type for value in exported.graph.value_info}
    types |= {tensor.data_type for tensor in exported.graph.initializer}
    assert onnx.TensorProto.DOUBLE not in types
    return Counter(node.op_type for node in exported.graph.node)


@pytest.mark.parametrize("size", [(64, 48), (333, 517), (20, 27), (1, 1), (900, 40)])
def test_the_graph_resizes_as_pillow_does(size):
    configs = [
        Preprocessing(32),
        Preprocessing(24, mean=(0.5,) * 3, std=(0.5,) * 3, squash=True),
        Preprocessing(32, interpolation="bilinear", crop_fraction=0.9),
    ]
    opsets = [onnx.helper.make_opsetid("", onnx_export.OPSET)]
    model = onnx.helper.make_model(
        build_preprocessing_graph(configs), opset_imports=opsets, ir_version=10
    )
    grain = (
        64 + make_noise(1, size=90) // 2
    )  # Pillow's versions differ in which pass they clip first
    image = np.asarray(Image.fromarray(grain).resize(size, Image.Resampling.NEAREST))
    got = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"image": image})
    for pixels, expected, view in zip(
        got, CENTER_CROP.load_pixels(ImageRef("", image), configs), configs, strict=True
    ):
        levels = np.abs(255 * (pixels[0].transpose(1, 2, 0) * view.std + view.mean) - expected)
        assert levels.max() < 2.1 and levels.mean() < 0.4


def test_documented_client_matches_predict_and_a_mismatched_export_is_not_written(
    fit, model, weights_file, other_weights_file, tmp_path, monkeypatch, capsys
):
    new = write_classes(tmp_path / "new", "abcd", 20, 1)
    rejects = write_classes(tmp_path / "rejects", [None] * 4 + ["mixed"], count=3)
    pool = write_classes(tmp_path / "pool", "abcd", 30)
    pair = ["--backbone", f"{weights_file}+{other_weights_file}"]
    fit("--method", "prototypes", *pair, "--reject", rejects, "--unlabelled", pool)
    monkeypatch.chdir(tmp_path)
    assert invoke_cli("onnx", model, "-o", "model.onnx").exit_code == 0
    content = (tmp_path / "model.onnx").read_bytes()
    assert_portable("model.onnx")
    assert str(PROJECT_ROOT).encode() not in content
    grey = np.asarray(Image.open(new / "a" / "20.png").convert("L"), np.uint16)
    Image.fromarray(np.where(grey > grey.mean(), 15 * grey + 2000, grey)).save(new / "12 bits.png")
    Image.fromarray(np.dstack([make_class_array(1, 5), 255 - make_noise(3)[..., 0] // 4])).save(
        new / "alpha.png"
    )
    rows = run_predict(model, new, "--top", 1)
    for row in rows:
        monkeypatch.setattr("sys.argv", ["client.py", row["path"]])
        exec(CLIENT, names := {})
        assert capsys.readouterr().out.startswith(f"{row['label'] or 'unknown'} ")
        assert (names["known"], names["labels"][names["nearest"]]) == (
            row["label"] is not None,
            row["nearest"],
        )
        assert names["score"] == pytest.approx(row["score"], abs=0.02, rel=0.01)
        assert max(names["probabilities"]) == pytest.approx(row["top"][0]["probability"], abs=1e-3)
    assert {row["label"] is None for row in rows} == {True, False}
    metadata = names["session"].get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["threshold"]) <= names["score"]) == names["known"]

    assert_cli_error(invoke_cli("onnx", model, "-o", model), str(model))
    fit("--method", "prototypes")
    monkeypatch.setattr(onnx_export, "serialize_graph", lambda *_: content)
    assert_cli_error(invoke_cli("onnx", model, "-o", "model.onnx"), "onnxruntime")
    assert (tmp_path / "model.onnx").read_bytes() == content
    assert_cli_error(invoke_cli("onnx", model, "-o", "model.onnx", "--int8"), "--int8")


@pytest.mark.usefixtures("siglip", "dino")
def test_int8_fixed_size_export_matches_the_model(fit, model, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "MIN_TENSOR_SIZE", 1024)
    one, new = write_classes(tmp_path / "one", "a"), write_classes(tmp_path / "new", "ab", 20, 2)
    fit("--backbone", "hf-hub:tiny/siglip+timm:tiny/dino", directory=one)
    monkeypatch.chdir(tmp_path)
    assert invoke_cli("onnx", model, "-o", "model.onnx", "--int8", "--fixed-size").exit_code == 0
    operators = assert_portable("model.onnx")
    # Of the two layers of configs, but only the class token's part of DINOv2's last is in float.
    assert (operators["MatMulInteger"], operators["Resize"]) == (8 + 5, 0)
    session = onnxruntime.InferenceSession("model.onnx")
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    for path in new.glob("*/*"):
        Image.open(path).resize((50, 71)).save(path)
        exec(
            FIXED_SIZE,
            names := globals()
            | locals()
            | dict.fromkeys(["image", "photo"], Image.open(path))
            | {"about": metadata},
        )
        assert names["score"] == pytest.approx(run_predict(model, path)[0]["score"], rel=0.05)


def test_quantized_matmul_matches_float_within_rounding():
    rng = np.random.default_rng(0)
    weight, x = (rng.standard_normal(shape, np.float32) for shape in [(128, 64), (1, 4, 128)])
    x[0] *= np.float32([[1000], [1], [0], [1]])  # one token's size must not cost another's digits
    x[0, 3] = abs(x[0, 3]) + 5
    graph = onnx.parser.parse_graph(
        "g (float[1, 4, 128] x) => (float[1, 4, 64] y) <float[1, 4, 128] t>"
        "{t = Identity (x) y = MatMul (t, w)}"
    )
    graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    quantization.quantize_graph(graph)
    (levels,) = (onnx.numpy_helper.to_array(t) for t in graph.initializer if t.dims == [128, 64])
    assert levels.dtype == np.int8
    assert 255 * np.abs(levels.reshape(-1, 2, 64).sum(axis=1)).max() < 2**15  # as AVX2 adds them
    opsets = [onnx.helper.make_opsetid("", onnx_export.OPSET)]
    content = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    (y,) = onnxruntime.InferenceSession(content).run(None, {"x": x})
    errors, lengths = (np.linalg.norm(array, axis=2) for array in (y - x @ weight, x @ weight))
    assert (errors <= 0.02 * lengths + 1e-9).all()


def test_confident_softmax_scores_are_distinct_without_float64(fit, model, tmp_path):
    fit("--method", "coop")
    fitted, image = OpenSetClassifier.load(model), make_class_array(0, 20)
    head = fitted.model_.classifier
    gap = -head(torch.from_numpy(fitted.transform([image]))).logits.topk(2).values.diff().item()
    fitted.model_.tensors["classes"].mul_(25 / gap)
    fitted.threshold_ = -1e-12
    fitted.to_onnx(path := tmp_path / "model.onnx")
    assert_portable(path)
    _, known, score, _ = onnxruntime.InferenceSession(path).run(None, {"image": image})
    assert not known and np.log(-score) == pytest.approx(-25, abs=1)
