"""YOLOX-S on a Pascal VOC folder, scored as VOC 2007 was. AP50 is the figure that VOC calls mAP.

python tools/train.py -f exps/example/voc.py --data VOCdevkit
"""

from yolox_distill.exp import YoloxS


class Exp(YoloxS):
    data_dir = "datasets/VOCdevkit"
    metric = "voc07"  # "voc" for the area under the whole curve, as from 2010 on
    warmup_epochs = 1
