"""A YOLOX-Nano with channel attention (Hu et al. 2018) after its last backbone stage.

python tools/train.py -f exps/example/custom_layer.py --data PATH
python tools/eval.py -f exps/example/custom_layer.py --data PATH -c YOLOX_outputs/custom_layer/best_ckpt.pth
"""

from torch import Tensor, nn

from yolox_distill.exp import YoloxNano


class ChannelAttention(nn.Module):
    def __init__(self, channels: int, reduction: int = 4) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, channels // reduction, 1),
            nn.SiLU(),
            nn.Conv2d(channels // reduction, channels, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


class Exp(YoloxNano):
    def get_model(self) -> nn.Module:
        model = super().get_model()
        stage = model.backbone.backbone.dark5
        # Appended, so that the other layers keep their names and -c can load standard weights into them.
        stage.append(ChannelAttention(stage[-1].conv3.conv.out_channels))
        return model
