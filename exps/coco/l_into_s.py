"""YOLOX-l into YOLOX-s on COCO: YOLOX's own 300-epoch training, with a teacher. We have not run it.

python tools/train.py -f exps/coco/l_into_s.py -d 8 --fp16 --teacher yolox_l.pth --data datasets/COCO
"""

from yolox_distill.exp import YoloxS


class Exp(YoloxS):
    teacher_classes = ("coco",)
    # As DAMO-YOLO and RTMDet do in long runs: the teacher fades, and leaves when mosaic closes.
    distill_schedule = "cosine"
    distill_stop = 0.95
    max_grad_norm = 30.0
