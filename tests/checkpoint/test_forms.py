import pickle
import re
import sys
import zipfile
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support.builders import tiny_network
from tests.support.plans import built
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint, save_checkpoint
from yolox_distill.checkpoint.weights import load_strictly
from yolox_distill.errors import UserError
from yolox_distill.inference.opening import open_model
from yolox_distill.models.network import Architecture
from yolox_distill.precision import Precision

CLASSES = ("cat", "dog", "fox")


@pytest.fixture(scope="module")
def network():
    """Every tensor differs from every other, so that a swap shows."""
    network = tiny_network(0.0625, depthwise=True)
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor).half())
    return network


def rewrite_pickle(path, change):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, change(data) if name.endswith("data.pkl") else data)


def from_cuda(weights, path):
    torch.save({"model": weights}, path)
    rewrite_pickle(path, lambda data: data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1"))
    assert b"cuda:1" in path.read_bytes()


def with_numpy_scalars(core):
    def save(weights, path):
        torch.save({"model": weights, "best_ap": np.float64(0.5), "curr_ap": np.float32(0.25)}, path)
        rewrite_pickle(path, lambda data: re.sub(rb"numpy\._?core", core, data))

    return save


FORMS = {
    "bare": torch.save,
    "before torch 1.6": lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
    "module prefix": lambda weights, path: torch.save({"model": {f"module.{k}": v for k, v in weights.items()}}, path),
    "compiled": lambda weights, path: torch.save({f"_orig_mod.{k}": v for k, v in weights.items()}, path),
    "compiled and parallel": lambda weights, path: torch.save(
        {f"_orig_mod.module.{k}": v for k, v in weights.items()}, path
    ),
    "compiled parts": lambda weights, path: torch.save(
        {f"module.{k.replace('.', '._orig_mod.', 1)}": v for k, v in weights.items()}, path
    ),
    "half": lambda weights, path: torch.save({"model": {k: v.half() for k, v in weights.items()}}, path),
    "cuda": from_cuda,
    "numpy 1": with_numpy_scalars(b"numpy.core"),
    "numpy 2": with_numpy_scalars(b"numpy._core"),
    "safetensors": safetensors.torch.save_file,
}


def assert_holds(path, network):
    loaded = open_model(load_checkpoint(path), Precision.choose("cpu"), legacy=False).network.state_dict()
    assert loaded.keys() == network.state_dict().keys()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in network.state_dict().items())


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_network(form, network, tmp_path):
    FORMS[form](dict(network.state_dict()), tmp_path / "weights.pth")
    assert_holds(tmp_path / "weights.pth", network)


def test_a_network_with_compiled_parts_takes_weights_with_or_without_them(network, tmp_path):
    wrapped = tiny_network(0.0625, depthwise=True)
    wrapped.head = torch.nn.ModuleDict({"_orig_mod": wrapped.head})  # as torch.compile names it
    torch.save(network.state_dict(), tmp_path / "plain.pth")
    load_strictly(wrapped, load_checkpoint(tmp_path / "plain.pth"), "")
    save_checkpoint(tmp_path / "wrapped.pth", wrapped, ModelInfo(Architecture(0.33, 0.0625, True, 3)))
    assert_holds(tmp_path / "wrapped.pth", network)


def mmdetection_weights(network, mmyolo=False):
    """Walks the modules in MMDetection's or MMYOLO's layout, rather than inverting the table under test."""
    weights = {}

    def put(name, module):
        kind = type(module).__name__
        if kind == "CSPLayer":
            parts = {"main_conv": module.conv1, "short_conv": module.conv2, "final_conv": module.conv3}
            parts["blocks"] = module.m
        elif kind == "DWConv":
            parts = {"depthwise_conv": module.dconv, "pointwise_conv": module.pconv}
        else:
            parts = dict(enumerate(module) if kind == "list" else module.named_children())
        if not parts:
            weights.update(module.state_dict(prefix=f"{name}."))
        for key, part in parts.items():
            put(f"{name}.{key}", part)

    neck, head = network.backbone, network.head
    for name, stage in zip(("stem", "stage1", "stage2", "stage3", "stage4"), neck.backbone.children(), strict=True):
        put(f"backbone.{name}", stage)
    if mmyolo:
        put("neck.reduce_layers.2", neck.lateral_conv0)
        put("neck.top_down_layers", [[neck.C3_p4, neck.reduce_conv1], neck.C3_p3])
    else:
        put("neck.reduce_layers", [neck.lateral_conv0, neck.reduce_conv1])
        put("neck.top_down_blocks", [neck.C3_p4, neck.C3_p3])
    put("neck.downsample_layers" if mmyolo else "neck.downsamples", [neck.bu_conv2, neck.bu_conv1])
    put("neck.bottom_up_layers" if mmyolo else "neck.bottom_up_blocks", [neck.C3_n3, neck.C3_n4])
    put("neck.out_layers" if mmyolo else "neck.out_convs", head.stems)
    prefix = "bbox_head.head_module" if mmyolo else "bbox_head"
    put(f"{prefix}.multi_level_cls_convs", head.cls_convs)
    put(f"{prefix}.multi_level_reg_convs", head.reg_convs)
    put(f"{prefix}.multi_level_conv_cls", head.cls_preds)
    put(f"{prefix}.multi_level_conv_reg", head.reg_preds)
    put(f"{prefix}.multi_level_conv_obj", head.obj_preds)
    return weights


class HistoryBuffer:
    __module__ = "mmengine.logging.history_buffer"

    def mean(self):
        pass


@pytest.mark.parametrize("version", [2, 3, "mmyolo"])
def test_mmdetection(version, network, tmp_path, monkeypatch):
    weights = mmdetection_weights(network, version == "mmyolo")
    if version == 2:
        averaged = {f"ema_{name.replace('.', '_')}": tensor + 1 for name, tensor in weights.items()}
        torch.save({"meta": {"CLASSES": CLASSES}, "state_dict": weights | averaged}, tmp_path / "epoch.pth")
    else:
        history = HistoryBuffer()
        vars(history).update(values=np.arange(3.0), statistics={"mean": HistoryBuffer.mean})
        with monkeypatch.context() as patch:
            patch.setattr(HistoryBuffer.mean, "__module__", HistoryBuffer.__module__)
            for name in ("mmengine", HistoryBuffer.__module__):
                patch.setitem(sys.modules, name, ModuleType(name))
                sys.modules[name].HistoryBuffer = HistoryBuffer
            contents = {"meta": {"dataset_meta": {"classes": CLASSES}}, "message_hub": {"loss": history}}
            torch.save(contents | {"state_dict": weights}, tmp_path / "epoch.pth")
    assert_holds(tmp_path / "epoch.pth", network)
    assert load_checkpoint(tmp_path / "epoch.pth").info.classes == CLASSES


@pytest.mark.parametrize("form", ["bare", "before torch 1.6", "safetensors"])
@pytest.mark.parametrize("share", [0, 0.01, 0.99])
def test_a_file_that_is_cut_short_is_refused(form, share, network, tmp_path):
    path = tmp_path / "weights.pth"
    FORMS[form](dict(network.state_dict()), path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match="cut short"):
        load_checkpoint(path)


def test_code_in_a_file_is_refused_and_not_run(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"model": Toucher()}, tmp_path / "torch.pth")
    (tmp_path / "plain.pth").write_bytes(pickle.dumps(Toucher(), protocol=2))
    for name in ("torch.pth", "plain.pth"):
        with pytest.raises(UserError, match="holds code"):
            load_checkpoint(tmp_path / name)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (torch.nn.Linear(2, 2), "holds code"),
        (torch.nn.Linear(2, 2).state_dict(), "not a standard YOLOX .*first tensor is weight"),
        ({"state_dict": {"bbox_head.head_module.convs_pred.0.weight": torch.ones(1)}}, "MMYOLO .* another detector"),
        ({"epoch": 3}, "holds no network weights"),
        ([1, 2], "holds no network weights"),
        ({"weight": torch.tensor([torch.nan])}, "NaN"),
        ({"format_version": 99, "model": {"weight": torch.ones(1)}}, "Upgrade"),
    ],
)
def test_what_is_not_a_yolox_is_refused_with_the_cause(contents, cause, tmp_path):
    torch.save(contents, tmp_path / "other.pth")
    with pytest.raises(UserError, match=cause):
        open_model(load_checkpoint(tmp_path / "other.pth"), Precision.choose("cpu"))


def test_fine_tuning_onto_another_class_count_loads_all_but_the_class_outputs(network, tiny_exp, tmp_path, logged):
    torch.save(network.state_dict(), tmp_path / "nameless.pth")
    student = built(tiny_exp, "depthwise", True, checkpoint=tmp_path / "nameless.pth").student
    saved = network.state_dict()
    fresh = {name for name, tensor in student.state_dict().items() if not torch.equal(tensor, saved[name])}
    assert fresh == {f"head.cls_preds.{level}.{kind}" for level in range(3) for kind in ("weight", "bias")}
    assert "shapes differ: head.cls_preds.0.weight" in "".join(logged)


def test_fine_tuning_takes_class_outputs_by_name(network, tiny_exp, tmp_path, logged):
    save_checkpoint(tmp_path / "named.pth", network, ModelInfo(classes=CLASSES))
    class_map = {"circle": "owl", "square": "Fox", "star": None, "triangle": None}
    student = built(tiny_exp, "depthwise", True, "class_map", class_map, checkpoint=tmp_path / "named.pth").student
    assert student.head.cls_preds[1].bias.tolist() == pytest.approx(
        [-4.59512, network.head.cls_preds[1].bias[2].item()]
    )
    assert "being new: owl" in "".join(logged)


def test_fine_tuning_from_a_smaller_network_is_refused(network, tmp_path, tiny_exp):
    torch.save(network.state_dict(), tmp_path / "small.pth")
    with pytest.raises(UserError, match=r"width 0\.0625.*--teacher"):
        built(tiny_exp, "width", 0.125, checkpoint=tmp_path / "small.pth")
