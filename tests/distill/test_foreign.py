import sys

import pytest
import torch
from torch import nn

import yolox_distill as yd
from tests.support.builders import CPU, differences, run_outcome
from tests.support.plans import built
from tests.support.runs import stop_after, watched_loops
from yolox_distill.distill import FeatureTeacher
from yolox_distill.distill.teachers.foreign import load_hub_teacher, maps_at_strides
from yolox_distill.distill.teachers.frozen import Teacher
from yolox_distill.errors import UserError

RESNET, DINO = "timm:resnet50.a1_in1k", "hf:facebook/dinov2-small"
BGR = torch.randint(256, (1, 3, 64, 96), generator=torch.Generator().manual_seed(0)).float()


def with_teacher(exp, build=lambda: FeatureTeacher(nn.Conv2d(3, 5, 14, 14), patch_size=14)):
    class Taught(type(exp)):
        def get_teacher(self):
            return build()

    taught = Taught()
    vars(taught).update(vars(exp))
    return taught


def as_imagenet_models_take_it(bgr):
    channels = zip((2, 1, 0), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), strict=True)
    return torch.stack([(bgr[:, channel] / 255 - mean) / std for channel, mean, std in channels], dim=1)


def test_the_teacher_gets_its_own_channel_order_scale_and_patches():
    torch.testing.assert_close(FeatureTeacher(nn.Identity())(BGR), as_imagenet_models_take_it(BGR))
    torch.testing.assert_close(FeatureTeacher(nn.Identity(), mean=[0] * 3, std=[1] * 3, rgb=False)(BGR), BGR / 255)
    assert FeatureTeacher(nn.Identity(), patch_size=14)(BGR).shape[2:] == (56, 84)
    with pytest.raises(UserError, match="by 255"):
        FeatureTeacher(nn.Identity(), mean=(123, 116, 103))


def test_maps_are_matched_by_stride_and_not_by_order():
    maps = {stride: torch.full((1, stride, 64 // stride, 96 // stride), float(stride)) for stride in (16, 4, 8)}
    matched = maps_at_strides(maps, (64, 96), (8, 16, 32))
    assert [tuple(level.shape[1:]) for level in matched] == [(8, 8, 12), (16, 4, 6), (16, 2, 3)]


@pytest.mark.slow
def test_the_exps_own_module_teaches_and_resumes_exactly(tiny_exp):
    exp, options = with_teacher(tiny_exp), {"bf16": True}
    exp.merge(["random_size", "2,3"])
    unbroken = run_outcome(yd.train(exp, **options).folder)
    assert unbroken["/metrics/0/loss/total"] > sum(
        unbroken[f"/metrics/0/loss/{term}"] for term in ("iou", "obj", "cls")
    )
    stop_after(2, exp, **options)
    assert not differences(unbroken, run_outcome(yd.train(exp, bf16=True, resume=True).folder))


@pytest.mark.slow
def test_the_baseline_of_a_comparison_has_neither_the_exps_teacher_nor_unlabelled_images(light_exp, tiny_data):
    with watched_loops() as loops:
        yd.compare(
            with_teacher(light_exp),
            unlabeled=tiny_data / "train2017",
            recipes="pkd",
            seeds=1,
            max_epoch=1,
            batch_size=12,
        )
    had = [(one.trainer.teacher is not None, one.loader.trial_batch().targets.labelled is not None) for one in loops]
    assert had == [(True, True), (False, False)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 2, 1), nn.Flatten()), "Have it return feature maps"),
        (lambda: nn.Linear(224, 2), "set input_size to its own"),
        (lambda: "resnet", "Return a module"),
    ],
)
def test_a_module_that_cannot_teach_is_refused(tiny_exp, build, message):
    with pytest.raises(UserError, match=message):
        built(with_teacher(tiny_exp, build))


@pytest.mark.parametrize(("name", "module", "extra"), [(RESNET, "timm", "timm"), (DINO, "transformers", "hf")])
def test_a_missing_extra_is_named(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"pip install .*\[{extra}\]"):
        load_hub_teacher(name)


@pytest.mark.slow
def test_an_unknown_model_gets_one_line():
    pytest.importorskip("timm")
    with pytest.raises(UserError, match=r"^Cannot load timm:resnet5: .*Check the name.*$"):
        load_hub_teacher("timm:resnet5")


@torch.no_grad()
@pytest.mark.slow
def test_resnet_gives_the_maps_that_timm_itself_gives(hub):
    timm = pytest.importorskip("timm")
    own = timm.create_model(RESNET.removeprefix("timm:"), pretrained=True).eval()
    features = Teacher(load_hub_teacher(RESNET), CPU, (64, 96))(BGR).features
    assert [tuple(level.shape[1:]) for level in features] == [(512, 8, 12), (1024, 4, 6), (2048, 2, 3)]
    torch.testing.assert_close(features[2], own.forward_features(as_imagenet_models_take_it(BGR)), atol=1e-3, rtol=1e-3)


@torch.no_grad()
@pytest.mark.slow
def test_dinov2_gives_its_own_patch_tokens_on_the_students_grid(hub):
    transformers = pytest.importorskip("transformers")
    own = transformers.AutoModel.from_pretrained(DINO.removeprefix("hf:")).eval()
    pixels = as_imagenet_models_take_it(nn.functional.interpolate(BGR, (56, 84), mode="bilinear"))
    tokens = own(pixel_values=pixels).last_hidden_state[0]
    features = Teacher(load_hub_teacher(DINO), CPU, (64, 96))(BGR).features
    assert [tuple(level.shape[1:]) for level in features] == [(384, 8, 12), (384, 4, 6), (384, 2, 3)]
    torch.testing.assert_close(features[1][0, :, 2, 3], tokens[1 + 2 * 6 + 3], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("half", ["fp16", "bf16"])
@pytest.mark.slow
def test_both_real_models_teach_together_under_autocast_as_in_float32(hub, tiny_exp, half):
    pytest.importorskip("transformers")
    tiny_exp.merge(["batch_size", "1"])
    run = built(tiny_exp, teacher=[RESNET, DINO], **{half: True})
    checked = run.preflight()
    (name,) = run.losses
    assert not checked.islands
    assert checked.half_terms[name] == pytest.approx(checked.float32_terms[name], rel=0.1)


@pytest.mark.slow
@torch.no_grad()
def test_a_masked_autoencoder_gives_every_patch_in_its_place(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    masked = transformers.ViTMAEModel(transformers.ViTMAEConfig(image_size=64, **sizes))
    masked.save_pretrained(tmp_path)
    statistics = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    transformers.ViTImageProcessor(**statistics).save_pretrained(tmp_path)
    # An ordinary ViT has the same layers, and never masks.
    plain = transformers.ViTModel(transformers.ViTConfig(image_size=64, **sizes), add_pooling_layer=False).eval()
    plain.load_state_dict(masked.state_dict())
    tokens = plain(as_imagenet_models_take_it(BGR), interpolate_pos_encoding=True).last_hidden_state[0, 1:]
    features = Teacher(load_hub_teacher(f"hf:{tmp_path}"), CPU, (64, 96))(BGR).features
    torch.testing.assert_close(features[1][0].flatten(1).T, tokens, atol=1e-4, rtol=1e-4)
