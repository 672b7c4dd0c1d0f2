import pytest
import torch
from torch.testing import assert_close

from tests.conftest import make_random_clip
from tests.encoders import models
from utl.encoders.backbone import Backbone
from utl.encoders.runtime import supports_precision

pytestmark = pytest.mark.gpu

NAMES = ["cat", "fire salamander", "go-kart"] * 30
MIN_COSINE = {"float32": 0.99999, "tf32": 0.9999, "bfloat16": 0.995}


@pytest.fixture(params=["vit", "resnet", "siglip", "dino", "library"])
def model(request, siglip, dino):
    if request.param in ("siglip", "dino"):
        name = {"siglip": "hf-hub:tiny/siglip", "dino": "timm:tiny/dino"}[request.param]
        return Backbone.load(name, "cpu").image_encoders[0].model
    if request.param == "library":
        clip = models.build_clip(models.make_clip_config({"qk_norm": True}, {"qk_norm": True}))
    else:
        resnet = {"image_size": 32, "layers": (1, 1, 1, 1), "width": 8}
        clip = make_random_clip(vision=resnet if request.param == "resnet" else None)
    return Backbone.from_model(clip, device="cpu").image_encoders[0].model


def compute_outputs(backbone):
    """Image features, and if there is a text tower, text features and a context's gradient."""
    generator = torch.Generator().manual_seed(0)
    outputs = [backbone.encode_pixels(torch.randn(5, 3, 32, 32, generator=generator))]
    if backbone.has_text:
        context = 0.02 * torch.randn(4, backbone.width, generator=generator)
        context = context.to(backbone.device).requires_grad_()
        (text,) = backbone.text_tower(backbone.prompts(context, backbone.embed_names(NAMES, 4)))
        outputs += [text.detach(), *torch.autograd.grad(text[:, 0].sum(), context)]
    return [tensor.cpu() for tensor in outputs]


@pytest.mark.parametrize("precision", MIN_COSINE)
def test_features_and_gradients_equal_the_cpus(model, precision):
    if not supports_precision(torch.device("cuda"), precision):
        pytest.skip(f"this GPU lacks {precision}")
    expected = compute_outputs(Backbone([model], "cpu"))
    for outputs, exact in zip(
        compute_outputs(Backbone([model], "cuda", precision)), expected, strict=True
    ):
        assert torch.cosine_similarity(outputs, exact).min() > MIN_COSINE[precision]


def test_a_gradient_is_the_same_in_every_run():
    backbone = Backbone.from_model(make_random_clip(), device="cuda")
    assert_close(compute_outputs(backbone), compute_outputs(backbone), atol=0, rtol=0)
