import pytest
import torch

from tests.inference import toy
from tests.support.commands import CPU
from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.errors import UserError
from yolox_distill.inference.opening import open_model


def test_a_custom_network_gets_the_weights_and_arguments_replace_what_the_file_records(tmp_path):
    file, network = toy.toy_checkpoint(tmp_path / "toy.pth"), toy.Toy()
    model = open_model(file, CPU, network=network)
    assert (model.network, network.training, model.size, model.class_names()) == (network, False, toy.SIZE, toy.CLASSES)
    torch.testing.assert_close(network.state_dict(), toy.toy_network().state_dict(), atol=0, rtol=0)
    model = open_model(load_checkpoint(file), CPU, size=(32, 32), classes=["a", "b", "c"], network=network)
    assert (model.size, model.class_names(), model.recorded.classes) == ((32, 32), ("a", "b", "c"), toy.CLASSES)
    with pytest.raises(UserError, match="builds it with --teacher-exp"):
        open_model(file, CPU, exp_flag="--teacher-exp")
    with pytest.raises(UserError, match="holds its own network"):
        open_model(tmp_path / "toy.onnx", CPU, network=network)


def test_a_size_is_never_guessed(tiny_teacher):
    with pytest.raises(UserError, match="does not record its input size"):
        _ = open_model(tiny_teacher, CPU).size
