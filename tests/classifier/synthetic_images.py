"""Directories of images whose classes differ in colour, and the commands' predictions for them."""

import json

import numpy as np
from PIL import Image

from tests.conftest import invoke_cli
from tests.synthetic_datasets import make_noise, save_image

CLASSES = ["=red <b>", "unknown", "青い_鳥"]
COLORS = np.array([[200, 0, 0], [0, 200, 0], [0, 0, 200], [200, 200, 0], [0, 200, 200]])


def make_class_array(label, index):
    return (COLORS[label] + make_noise(label, index) // 5).astype(np.uint8)


def make_smooth_image(label, index):
    """A larger and smoother image, which stays itself when it is resized or turned."""
    patches = COLORS[label] * 0.6 + make_noise(label, index, size=10) // 2
    return Image.fromarray(patches.astype(np.uint8)).resize((120, 120), Image.Resampling.BICUBIC)


def write_classes(directory, names, first=0, count=8, draw=make_class_array):
    for label, name in enumerate(names):
        for index in range(first, first + count) if name else ():
            save_image(directory / name / f"{index}.png", np.asarray(draw(label, index)))
    return directory


def run_predict(*words):
    return json.loads(invoke_cli("predict", *words, "--format", "json").stdout)


def run_evaluate(*words):
    return json.loads(invoke_cli("evaluate", *words, "--format", "json").stdout)
