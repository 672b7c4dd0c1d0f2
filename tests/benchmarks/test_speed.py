"""The speed benchmark runs, and its ratios follow from its times. No time is asserted."""

import json
from dataclasses import replace
from types import SimpleNamespace

import encoders
import prediction
import pytest
import runtimes
import speed
import timed_encoder

from tests.conftest import invoke_cli
from tests.encoders import models
from utl import OpenSetClassifier
from utl.encoders.config import ModelConfig
from utl.encoders.registry import NAMED_ENCODERS
from utl.images.transforms import Preprocessing


def test_every_ratio_is_reported_without_weights_or_other_runtimes(monkeypatch):
    clip = models.build_clip(models.make_clip_config(quick_gelu=True))
    tiny = replace(NAMED_ENCODERS["ViT-B/16"], model_config=ModelConfig(32, Preprocessing(32)))
    monkeypatch.setitem(NAMED_ENCODERS, "ViT-B/16", tiny)
    monkeypatch.setattr(timed_encoder.open_clip, "create_model", lambda _, file: file or clip)
    monkeypatch.setattr(runtimes, "find_spec", lambda _: None)
    monkeypatch.setattr(speed, "measure_peak_flops", lambda _: 1e11)
    monkeypatch.setattr(encoders, "get_imagenet_names", lambda _: ["cat"] * 30)
    monkeypatch.setattr(speed.data_loading, "IMAGE_SETS", {"vga": ((64, 48), 2)})
    monkeypatch.setattr(speed.data_loading, "ROUND_COUNT", 1)
    measurements = json.loads(invoke_cli("--random-weights", "--json", command=speed.main).stdout)
    assert measurements["utl_float32_cosine"] == pytest.approx(1, abs=1e-5)
    ratio = measurements["library_float32_seconds"] / measurements["utl_float32_seconds"]
    assert measurements["best_peer_image_speedup"] == measurements["image_speedup"] == ratio
    assert (
        measurements["step_speedup"]
        == measurements["plain_step_seconds"] / measurements["fast_step_seconds"]
    )
    ratio = measurements["plain_step_seconds"] / measurements["batched_step_seconds"]
    assert measurements["batched_step_speedup"] == ratio
    ratio = measurements["peer_feed_vga_1_seconds"] / measurements["utl_feed_vga_1_seconds"]
    assert measurements["feed_vga_1_speedup"] == ratio
    assert "1,000 names" in speed.render_ratios(measurements)
    assert "OpenVINO" in speed.render_runtimes(measurements)


def test_baseline_with_same_encoder_matches_default_predictions(
    clip, weights_file, tmp_path, monkeypatch
):
    encoder = SimpleNamespace(image_module=clip.visual, device="cpu")
    monkeypatch.setattr(prediction, "TimedEncoder", lambda *_, **__: encoder)
    monkeypatch.setattr(runtimes, "find_spec", lambda _: None)
    monkeypatch.setattr(
        "precisions.OpenSetClassifier", lambda **options: OpenSetClassifier("prototypes", **options)
    )
    dataset_directory = speed.write_dataset(tmp_path / "images", speed.SIZES["small"])
    measurements = prediction.time_prediction(
        [dataset_directory], str(weights_file), "cpu", calibrate=False
    )
    speed.add_ratios(measurements)
    assert (measurements["folder_photos"], measurements["folder_library_float32_same"]) == (16, 100)
    ratio = measurements["folder_library_float32_seconds"] / measurements["folder_fast_seconds"]
    assert measurements["folder_speedup"] == ratio
    assert "library_float32" in speed.render_prediction(measurements)
