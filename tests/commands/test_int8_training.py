"""Quantisation-aware distillation."""

import pytest
import torch

import yolox_distill as yd
from tests.commands import test_int8_export
from tests.commands.test_int8_export import distance, file_outputs, outputs
from tests.inference import small
from tests.support.builders import differences, run_outcome, tiny_network
from tests.support.commands import command
from tests.support.plans import built, planned
from tests.support.processes import run_two_ranks
from tests.support.runs import stop_after
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint, save_checkpoint
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator

SHORT = {"max_epoch": 2, "batch_size": 4, "data_num_workers": 0, "seed": 0, "teacher_check_images": 0}

pixels, network, checkpoint = test_int8_export.pixels, test_int8_export.network, test_int8_export.checkpoint  # fixtures


def small_exp(tmp_path, **settings):
    exp = small.Exp()
    for key, value in (SHORT | {"output_dir": tmp_path} | settings).items():
        exp.merge([key, str(value)])
    return exp


@pytest.mark.slow
def test_training_nears_the_float_network_and_validates_what_is_exported(
    network, checkpoint, pixels, tiny_data, tmp_path, monkeypatch
):
    pytest.importorskip("onnxscript")
    validated, evaluate = [], Evaluator.evaluate

    def noting(evaluator, predict, *args, **kwargs):
        validated.append(outputs(predict, pixels))
        return evaluate(evaluator, predict, *args, **kwargs)

    monkeypatch.setattr(Evaluator, "evaluate", noting)
    # A rough start, which leaves something to win back.
    monkeypatch.setattr("yolox_distill.quantisation.calibration._with_channel_scales", lambda *_: {})
    exp = small_exp(tmp_path, data_dir=tiny_data, max_epoch=20, hsv_prob=0, basic_lr_per_img=1e-3)
    result = yd.train(exp, int8=True, checkpoint=checkpoint)
    calibrated, *_, trained = validated
    exact = outputs(network, pixels)
    assert distance(trained, exact) < 0.9 * distance(calibrated, exact)

    last = load_checkpoint(result.folder / "latest_ckpt.pth")
    plain = small.Exp().get_model().eval()
    plain.load_state_dict(last.weights)
    file = yd.export(last.path, tmp_path / "int8.onnx", exp=small.Exp, int8=True).path
    assert distance(file_outputs(file, pixels), trained) < 0.2 * distance(trained, outputs(plain, pixels))
    with pytest.raises(UserError, match="rounding of --target cpu"):
        yd.export(last.path, file, exp=small.Exp, int8=True, target="tensorrt")


@pytest.mark.slow
@pytest.mark.parametrize("fp16", [False, True])
def test_a_run_on_images_alone_resumes_exactly(fp16, checkpoint, tiny_data, tmp_path):
    exp = small_exp(tmp_path, unlabeled_dir=tiny_data / "train2017", act="relu" if fp16 else "silu")
    options = {"int8": True, "checkpoint": checkpoint, "fp16": fp16}
    unbroken = run_outcome(yd.train(exp, **options).folder)
    assert unbroken["/latest_ckpt.pth/training/meter/skipped"] <= fp16  # Its loss scale may back off once.
    stop_after(2, exp, **options)
    assert not differences(unbroken, run_outcome(yd.train(exp, int8=True, resume=True, fp16=fp16).folder))
    with pytest.raises(UserError, match="rounding of --target cpu"):
        yd.train(exp, int8=True, resume=True, allow_changes=True, fp16=fp16, target="tensorrt")
    exp = small_exp(tmp_path, unlabeled_dir=tiny_data / "train2017", exp_name="int8")
    with pytest.raises(UserError, match="Resume it with that flag"):
        yd.train(exp, resume=True)


@pytest.mark.slow
def test_another_teacher_teaches_beside_the_labels(checkpoint, tiny_data, tmp_path):
    teacher = {"teacher": checkpoint, "teacher_exp": small.__file__}
    result = yd.train(small_exp(tmp_path), data=tiny_data, int8=True, checkpoint=checkpoint, **teacher)
    assert result.methods == ("objectness", "cwd") and " iou " in (result.folder / "train_log.txt").read_text()


@pytest.mark.slow
def test_two_ranks_take_the_network_from_the_checkpoint_and_leave_the_float_run_alone(tiny_data, tmp_path):
    torch.save({"model": tiny_network(0.0625, num_classes=4).state_dict()}, tmp_path / "float.pth")
    settings = "input_size 64 max_epoch 1 data_num_workers 0"
    words = ["--int8", "-c", tmp_path / "float.pth", "--data", tiny_data, "output_dir", tmp_path]
    run_two_ranks(tmp_path, [*words, *settings.split()])
    saved = load_checkpoint(tmp_path / "faulty_exp_int8/latest_ckpt.pth")
    tiny_network(0.0625, num_classes=4).load_state_dict(saved.weights)
    record = saved.contents["run"]
    assert record["ranks"] == 2 and "head.obj_preds.0" in record["int8_scheme"]["layers"]


def test_the_settings_of_int8_are_no_part_of_a_float_run(light_exp):
    stop_after(1, light_exp)
    light_exp.int8_max_loss = 0.5
    assert planned(light_exp, resume=True).settings.seed == 0


def test_mistakes_are_named(checkpoint, tiny_data, tmp_path, capsys):
    words = ["-f", small.__file__, "--data", tiny_data, "output_dir", tmp_path]
    for more, message in (
        (["train", "--int8"], "Name its checkpoint with -c"),
        (["train", "int8_max_loss", "0.5"], "Add --int8"),
        (["train", "--int8", "--target", "rknn"], "chooses its own"),
        (["compare", "--int8", "-c", checkpoint], "Leave --int8 off"),
    ):
        assert command(*more, *words) == 1
        assert message in capsys.readouterr().err
    for others in ({"class_map": {"star": "sun"}}, {"class_names": small.CLASSES[::-1]}):
        with pytest.raises(UserError, match="keeps the network and the classes"):
            yd.train(small_exp(tmp_path), data=tiny_data, int8=True, checkpoint=checkpoint, **others)


def test_the_run_keeps_the_checkpoints_class_order_and_class_map(network, tiny_data, tmp_path):
    classes, class_map, file = ("triangle", "sun", "circle", "square"), {"star": "sun"}, tmp_path / "float.pth"
    info = ModelInfo(None, classes, small.SIZE, small.SIZE)
    save_checkpoint(file, network, info, run={"settings": {"class_map": class_map}})
    plan = built(small_exp(tmp_path, data_dir=tiny_data), int8=True, checkpoint=file)
    assert (plan.info.classes, plan.settings.class_map) == (classes, class_map)
    assert torch.equal(plan.student.head.cls_preds[0].weight, network.head.cls_preds[0].weight)
