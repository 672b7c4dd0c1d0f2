"""The weights and images behind the fixtures, which are identical on every machine.

They are generated from integers of NumPy's RandomState, whose stream is frozen. PyTorch's random
floats differ between CPUs, and so would the fingerprint of the weights.
"""

import json

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

WIDTH = 64
EMBED_DIM = 32
LAYER_COUNT = 2
CLASSES = ("apple", "bicycle", "t-shirt")
UNKNOWN_CLASS = "zebra"
TIMM_BACKBONE = "timm:tiny/release"
TIMM_CONFIG = {
    "architecture": "vit_small_patch14_reg4_dinov2",
    "model_args": {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 3},
    "num_classes": 0,
    "pretrained_cfg": {
        "input_size": [3, 32, 32],
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
        "crop_pct": 1.0,
        "crop_mode": "center",
        "interpolation": "bicubic",
    },
}


def _get_clip_shapes():
    shapes = {
        "token_embedding.weight": (49408, WIDTH),
        "positional_embedding": (77, WIDTH),
        "text_projection": (WIDTH, EMBED_DIM),
        "visual.conv1.weight": (WIDTH, 3, 8, 8),
        "visual.class_embedding": (WIDTH,),
        "visual.positional_embedding": (17, WIDTH),
        "visual.proj": (WIDTH, EMBED_DIM),
    }
    layers = dict.fromkeys(["ln_final.", "visual.ln_pre.", "visual.ln_post."], (WIDTH,))
    for tower in ("", "visual."):
        for index in range(LAYER_COUNT):
            block = f"{tower}transformer.resblocks.{index}"
            layers[f"{block}.ln_1."] = layers[f"{block}.ln_2."] = (WIDTH,)
            layers[f"{block}.attn.in_proj_"] = (3 * WIDTH, WIDTH)
            layers[f"{block}.attn.out_proj."] = (WIDTH, WIDTH)
            layers[f"{block}.mlp.c_fc."] = (4 * WIDTH, WIDTH)
            layers[f"{block}.mlp.c_proj."] = (WIDTH, 4 * WIDTH)
    for prefix, shape in layers.items():
        shapes[f"{prefix}weight"], shapes[f"{prefix}bias"] = shape, shape[:1]
    return shapes


def _generate_tensors(shapes, seed):
    """Return uniform values in [-1/8, 1/8], plus 1 for gains. Each is exact in float16."""
    rng = np.random.RandomState(seed)
    tensors = {}
    for tensor_name, shape in sorted(shapes.items()):
        values = rng.randint(-64, 65, shape, dtype=np.int32) / 512
        if len(shape) == 1 and tensor_name.endswith(("weight", "gamma")):
            values += 1
        tensors[tensor_name] = torch.from_numpy(values).float()
    return tensors


def make_clip_state_dict(seed=0):
    """Return the state dict of a tiny CLIP in OpenAI's layout."""
    return {"logit_scale": torch.tensor(4.5), **_generate_tensors(_get_clip_shapes(), seed)}


def write_timm_repository(hub_cache):
    """Write the files of TIMM_BACKBONE to a Hugging Face cache directory."""
    repository = hub_cache / "models--tiny--release"
    revision = "0" * 40
    snapshot = repository / "snapshots" / revision
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    module = timm.create_model(
        TIMM_CONFIG["architecture"], num_classes=0, **TIMM_CONFIG["model_args"]
    )
    shapes = {key: tuple(tensor.shape) for key, tensor in module.state_dict().items()}
    save_file(_generate_tensors(shapes, seed=2), snapshot / "model.safetensors")
    (snapshot / "config.json").write_text(json.dumps(TIMM_CONFIG))


def _write_class_images(directory, class_index, image_indices):
    """Write one image per index: the pattern of `class_index` plus the noise of that index."""
    directory.mkdir(parents=True)
    pattern = np.random.RandomState(class_index).randint(0, 128, (4, 4, 3), dtype=np.int32)
    for image_index in image_indices:
        rng = np.random.RandomState([class_index, image_index])
        noise = rng.randint(0, 128, (4, 4, 3), dtype=np.int32)
        pixels = (pattern + noise).astype(np.uint8).repeat(10, axis=0).repeat(12, axis=1)
        # PPM is uncompressed, so the file's hash does not depend on a codec's version.
        Image.fromarray(pixels).save(directory / f"{image_index}.ppm")


def write_train_and_test_images(directory):
    """Write `train/` (8 images per class) and `test/` (3 per class, and 3 of UNKNOWN_CLASS)."""
    for class_index, class_name in enumerate(CLASSES):
        _write_class_images(directory / "train" / class_name, class_index, range(8))
    for class_index, class_name in enumerate([*CLASSES, UNKNOWN_CLASS]):
        _write_class_images(directory / "test" / class_name, class_index, range(8, 11))
    return directory


def write_fit_inputs(directory):
    """Write every image directory that the commands of `commands.py` read."""
    write_train_and_test_images(directory / "images")
    _write_class_images(directory / "one-class" / CLASSES[0], 0, range(8))
    for class_index in (3, 4):  # UNKNOWN_CLASS, and a class that is not in the test set
        _write_class_images(directory / "rejects" / str(class_index), class_index, range(3))
    for class_index, class_name in enumerate([*CLASSES, UNKNOWN_CLASS]):
        _write_class_images(directory / "unlabelled" / class_name, class_index, range(20, 32))
    for class_index, class_name in enumerate(CLASSES):
        _write_class_images(directory / "calibration" / class_name, class_index, range(40, 44))
    return directory
