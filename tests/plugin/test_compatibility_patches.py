"""The patches for a checkout's trainers: `clip` loading, data loaders, and CPU execution."""

import multiprocessing
import os
import random
import shutil
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import utl_dassl
from tests.conftest import are_state_dicts_equal
from tests.synthetic_datasets import make_noise
from utl.common.errors import UTLError

EXIF_ORIENTATION = 0x0112
ROTATED_90_CLOCKWISE = 6


@pytest.fixture
def fake_clip(monkeypatch):
    """A module with the attributes of OpenAI's clip/clip.py that the plugin patches."""
    module = ModuleType("fork.clip")
    module._MODELS = {"ForkModel": "fork-url"}
    module._download = lambda url: f"downloaded {url}"
    monkeypatch.setitem(sys.modules, "fork.clip", module)
    return module


@pytest.fixture
def apply_patches(make_cfg, monkeypatch):
    """Patch the test process for an external trainer, and return the config."""
    from utl_dassl.compatibility_patches import patch_for_external_trainer

    for method_name in ("half", "cuda"):  # so that they are restored
        monkeypatch.setattr(torch.Tensor, method_name, getattr(torch.Tensor, method_name))
    start_method = multiprocessing.get_start_method()

    def patch_process(*keys):
        cfg = make_cfg(*keys)
        utl_dassl.patch_clip()
        patch_for_external_trainer(cfg)
        return cfg

    yield patch_process
    multiprocessing.set_start_method(start_method, force=True)


def test_half_and_cuda_keep_a_model_on_the_cpu_in_float32(apply_patches):
    apply_patches()
    layer = torch.nn.Linear(2, 2).half().cuda()  # as in PromptSRC
    output = layer(torch.ones(2).half().cuda())
    assert (output.device.type, output.dtype) == ("cpu", torch.float32)


def test_clip_loads_the_current_content_of_a_weights_file(
    apply_patches, fake_clip, weights_file, other_weights_file, tmp_path
):
    path = tmp_path / "clip.safetensors"
    for source in (weights_file, other_weights_file):
        shutil.copy(source, path)
        os.utime(path, (0, 0))
        apply_patches("MODEL.BACKBONE.NAME", str(path))
        model_path = fake_clip._download(fake_clip._MODELS[str(path)])
        archive = torch.jit.load(model_path, map_location="cpu").eval()
        assert are_state_dicts_equal(archive.state_dict(), load_file(source))
    with path.open("rb") as file:  # as later versions of OpenAI's `clip.load` pass it
        assert are_state_dicts_equal(
            torch.jit.load(file).state_dict(), load_file(other_weights_file)
        )
    assert fake_clip._download("fork-url") == "downloaded fork-url"


def test_a_backbone_that_clip_cannot_load_is_rejected(apply_patches, fake_clip):
    with pytest.raises(UTLError, match=r"--backbone.*SigLIP2-B/16"):
        apply_patches("MODEL.BACKBONE.NAME", "SigLIP2-B/16")


def write_rotated_images(directory):
    """Return two lists of `Datum`: PNG files with an EXIF rotation, and their upright pixels."""
    from dassl.data.datasets import Datum

    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = ROTATED_90_CLOCKWISE
    rotated_data = []
    upright_data = []
    for index in range(6):
        image = Image.fromarray(make_noise(index))
        rotated_path = directory / f"rotated{index}.png"
        upright_path = directory / f"upright{index}.png"
        image.transpose(Image.Transpose.ROTATE_90).save(rotated_path, exif=exif)
        image.save(upright_path)
        rotated_data.append(Datum(str(rotated_path), index))
        upright_data.append(Datum(str(upright_path), index))
    return rotated_data, upright_data


def build_train_loader(cfg, data):
    from dassl.data.data_manager import build_data_loader
    from dassl.data.transforms import build_transform

    transform = build_transform(cfg, is_train=True)
    return build_data_loader(cfg, "RandomSampler", data, batch_size=2, tfm=transform)


def load_two_epochs(loader):
    """Return pixels [2, images, 3, height, width], and the random draws after each batch."""
    from dassl.utils import set_random_seed

    set_random_seed(1)
    epochs = []
    draws = []
    for _ in range(2):
        batches = []
        for batch in loader:
            batches.append(batch["img"])
            draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
        epochs.append(torch.cat(batches))
    return torch.stack(epochs), draws


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process")
@pytest.mark.parametrize(
    ("start_method", "worker_count"), [("fork", 2), ("fork", 3), ("forkserver", 1), ("spawn", 1)]
)
def test_batches_are_upright_and_equal_for_any_worker_count_and_start_method(
    apply_patches, tmp_path, start_method, worker_count
):
    rotated_data, upright_data = write_rotated_images(tmp_path)
    # These draw from the generators of PyTorch, Python and NumPy.
    transforms = ["random_resized_crop", "random_flip", "gaussian_noise", "cutout"]
    keys = ["INPUT.SIZE", (32, 32), "INPUT.TRANSFORMS", transforms, "DATALOADER.NUM_WORKERS"]
    reference_loader = build_train_loader(apply_patches(*keys, 0), upright_data)
    expected_pixels, expected_draws = load_two_epochs(reference_loader)
    assert not torch.equal(*expected_pixels.sum(dim=1).round())  # each epoch has new crops

    cfg = apply_patches(*keys, worker_count)
    multiprocessing.set_start_method(start_method, force=True)
    loader = build_train_loader(cfg, rotated_data)
    pixels, draws = load_two_epochs(loader)
    assert torch.equal(pixels, expected_pixels)
    assert draws == expected_draws

    if start_method != "fork":  # a new process would import PyTorch again
        worker_ids = {process.pid for process in multiprocessing.active_children()}
        assert len(list(loader)) == 3
        assert worker_ids
        assert {process.pid for process in multiprocessing.active_children()} == worker_ids


@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.skipif(sys.platform != "linux", reason="needs the fork start method")
def test_autoaugment_runs_in_a_worker(apply_patches, tmp_path):
    """Its policies use `np.int`, and hold lambdas that cannot be pickled."""
    _, data = write_rotated_images(tmp_path)
    keys = ["INPUT.SIZE", (32, 32), "INPUT.TRANSFORMS", ["cifar10_policy"]]
    outputs = []
    for worker_count in (0, 1):
        cfg = apply_patches(*keys, "DATALOADER.NUM_WORKERS", worker_count)
        outputs.append(load_two_epochs(build_train_loader(cfg, data))[0])
    assert torch.equal(*outputs)
