"""YOLOX-s into YOLOX-nano on COCO: YOLOX's own 300-epoch training, with a teacher. We have not run it.

python tools/train.py -f exps/coco/s_into_nano.py -d 8 --fp16 --teacher yolox_s.pth --data datasets/COCO
"""

from yolox_distill.exp import YoloxNano


class Exp(YoloxNano):
    teacher_classes = ("coco",)
    # As DAMO-YOLO and RTMDet do in long runs: the teacher fades, and leaves when mosaic closes.
    distill_schedule = "cosine"
    distill_stop = 0.95
    max_grad_norm = 30.0
