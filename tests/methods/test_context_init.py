"""CTX_INIT, CSC and CLASS_TOKEN_POSITION. tests/plugin compares them with CoOp's own code."""

from dataclasses import replace

import open_clip
import pytest
import reference_utl
import torch

from tests.conftest import (
    assert_cli_error,
    find_single_file,
    load_run_state_dict,
    make_random_clip,
    read_all_results,
)
from tests.problems import NAMES, make_problem_without_images
from utl.common.errors import UTLError
from utl.methods import get_method
from utl.training.overrides import build_run_configs


def build_model(backbone, method_name, unknown=(), saved=None, **settings):
    method = get_method(method_name)
    if method_name == "utl":
        settings["basis_words"] = 20
    problem = replace(make_problem_without_images(backbone, unknown), saved=saved)
    return method.build(problem, method.Settings(**settings))


def write_coop_checkpoint(path, clip, context, names=NAMES):
    """Write what Dassl does without the plugin: float16, and a scheduler with its optimizer."""
    n_ctx = context.shape[-2]
    tokens = open_clip.tokenize([f"{'X ' * n_ctx}{name}." for name in names])
    embeddings = clip.token_embedding(tokens).half()
    state_dict = {
        "ctx": context.half(),
        "token_prefix": embeddings[:, :1],
        "token_suffix": embeddings[:, 1 + n_ctx :],
    }
    optimizer = torch.optim.SGD([torch.nn.Parameter(context)], lr=0.1)
    scheduler = {"successor": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)}
    torch.save({"state_dict": state_dict, "epoch": 5, "scheduler": scheduler}, path)
    return str(path)


def make_context(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (0.02 * torch.randn(*shape, 128, generator=generator)).half().float()


@pytest.mark.parametrize("words", ["a photo of a", "a_photo_of_a"])
def test_words_give_the_zero_shot_features(backbone, words):
    expected = backbone.encode_names(NAMES, "a photo of a {}.")
    for csc in (False, True):
        coop = build_model(backbone, "coop", ctx_init=words, csc=csc)
        torch.testing.assert_close(coop.text_features(), expected)
    utl = build_model(backbone, "utl", ctx_init=words)
    closed_features, open_features = utl.text_features()
    torch.testing.assert_close(closed_features, expected)
    torch.testing.assert_close(open_features[:3], expected)
    assert utl.closed_ctx.data_ptr() != utl.open_ctx.data_ptr()


@pytest.mark.parametrize("csc", [False, True])
@pytest.mark.parametrize(
    ("position", "template"), [("middle", "a photo {} of a."), ("front", "{} a photo of a.")]
)
def test_the_name_is_inserted_at_the_class_token_position(backbone, position, template, csc):
    settings = {"ctx_init": "a photo of a", "class_token_position": position, "csc": csc}
    model = build_model(backbone, "coop", **settings)
    torch.testing.assert_close(model.text_features(), backbone.encode_names(NAMES, template))


def test_a_class_specific_context_affects_only_its_class(backbone):
    model = build_model(backbone, "coop", csc=True, n_ctx=3)
    model.text_features()[1].sum().backward()
    assert model.ctx.grad.flatten(1).any(dim=1).tolist() == [False, True, False]


@pytest.mark.parametrize("method_name", ["coop", "utl"])
def test_a_checkpoint_sets_the_context_and_a_stored_model_does_not_need_it(
    clip, backbone, tmp_path, method_name
):
    context = make_context(5)
    path = write_coop_checkpoint(tmp_path / "model.pth.tar-5", clip, context, ["dog", "ship"])
    model = build_model(backbone, method_name, ctx_init=path)
    (tmp_path / "model.pth.tar-5").unlink()
    loaded = build_model(backbone, method_name, saved=model.state_dict(), ctx_init=path)
    features = loaded.text_features() if method_name == "coop" else loaded.text_features()[0]
    torch.testing.assert_close(features, reference_utl.encode_prompts(clip, context, NAMES))


def test_a_class_specific_checkpoint_requires_csc_and_its_classes(clip, backbone, tmp_path):
    context = make_context(3, 4)
    path = write_coop_checkpoint(tmp_path / "same.pth.tar", clip, context)
    assert torch.equal(build_model(backbone, "coop", ctx_init=path, csc=True).ctx, context)
    reordered = write_coop_checkpoint(tmp_path / "other.pth.tar", clip, context, NAMES[::-1])
    for settings in ({"ctx_init": path}, {"ctx_init": reordered, "csc": True}):
        with pytest.raises(UTLError, match="CSC True"):
            build_model(backbone, "coop", **settings)


@pytest.mark.parametrize("name", ["dog", "aquarium fish", "t-shirt", "axolotl"])
def test_a_checkpoint_of_an_unknown_class_is_rejected(clip, backbone, tmp_path, name):
    path = write_coop_checkpoint(tmp_path / "a.pth.tar", clip, make_context(4), ["cat", name])
    with pytest.raises(UTLError, match=f"'{name}'"):
        build_model(backbone, "coop", unknown=[name], ctx_init=path)


def test_a_checkpoint_of_another_encoder_is_rejected(backbone, tmp_path):
    path = write_coop_checkpoint(tmp_path / "a.pth.tar", make_random_clip(1), make_context(4))
    with pytest.raises(UTLError, match="--backbone"):
        build_model(backbone, "utl", ctx_init=path)


def test_loading_a_checkpoint_calls_nothing_that_it_references(clip, backbone, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return (tmp_path / "created").mkdir, ()

    path = write_coop_checkpoint(tmp_path / "a.pth.tar", clip, make_context(4))
    torch.save(torch.load(path, weights_only=False) | {"extra": CreatesDirectory()}, path)
    assert torch.equal(build_model(backbone, "coop", ctx_init=path).ctx, make_context(4))
    assert not (tmp_path / "created").exists()


def test_n_ctx_must_agree_with_ctx_init(backbone):
    assert build_model(backbone, "coop", ctx_init="a photo", n_ctx=2).notes == {"n_ctx": 2}
    with pytest.raises(UTLError, match=r"N_CTX is 8.* 2"):
        build_model(backbone, "coop", ctx_init="a photo", n_ctx=8)


@pytest.mark.parametrize("value", ["missing.pth.tar-50", "runs/", "runs", "runs/log.txt"])
@pytest.mark.parametrize("method_name", ["utl", "coop"])
def test_an_invalid_path_is_not_read_as_words(tmp_path, monkeypatch, method_name, value):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/log.txt").write_text("epoch 1")
    method = get_method(method_name)
    with pytest.raises(UTLError, match=f"CTX_INIT '?{value.rstrip('/')}"):
        build_run_configs([method], {f"TRAINER.{method.trainer.upper()}.CTX_INIT": value})


def test_negprompt_takes_only_words():
    with pytest.raises(UTLError, match=r"CTX_INIT.*a\.pth"):
        build_run_configs([get_method("negprompt")], {"TRAINER.OPENNEGPROMPT.CTX_INIT": "a.pth"})


def test_a_run_of_coop_initializes_utl_on_its_split_only(run_bench, tmp_path):
    run_bench("--method", "coop", output="coop")
    keys = ["TRAINER.UTL.CTX_INIT", find_single_file(tmp_path / "coop", "model.safetensors")]
    run_bench(*keys, "OPTIM.LR", 1e-12, "OPTIM.WARMUP_EPOCH", 0, output="utl")
    torch.testing.assert_close(
        load_run_state_dict(tmp_path / "utl")["closed_ctx"],
        load_run_state_dict(tmp_path / "coop")["ctx"],
    )
    assert_cli_error(run_bench(*keys, splits=[1]), "CTX_INIT", "unknown class")


def test_a_run_is_identified_by_the_content_of_its_checkpoint(clip, run_bench, tmp_path):
    for seed in (0, 1):
        path = write_coop_checkpoint(tmp_path / "a.pth.tar", clip, make_context(4, seed=seed))
        run_bench("--method", "coop", "TRAINER.OPENCOOP.CTX_INIT", path)
    results = read_all_results(tmp_path / "output")
    assert len({result["settings"]["TRAINER.OPENCOOP.CTX_INIT_SHA256"] for result in results}) == 2
