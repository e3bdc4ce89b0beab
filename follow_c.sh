#!/bin/bash
# Makes the rest of the tree follow the renames in inference, evaluators, exporting and quantisation. Run it from the root.
set -e
mapfile -t files < <(grep -rlE 'yolox_distill[./](inference|evaluators|quantisation)|open_detector' \
    --include='*.py' --include='*.md' --exclude-dir=.venv --exclude-dir=.peer --exclude-dir=fixtures . |
    grep -vE '^\./yolox_distill/(inference|evaluators|exporting|quantisation)/')
sed -i -E '
s/^from yolox_distill\.inference\.preparing import with_weights$/from yolox_distill.inference.opening import open_model\nfrom yolox_distill.precision import Precision/
s/^( +)with_weights\((load_checkpoint\([^()]*\)), None, "-f", legacy=False\)$/\1open_model(\2, Precision.choose("cpu"))/
s/with_weights\((load_checkpoint\([^()]*\)), None, "-f", legacy=(\w+)\)/open_model(\1, Precision.choose("cpu"), legacy=\2).network/
s/yolox_distill\.inference\.preparing\b/yolox_distill.inference.opening/g
s/yolox_distill\.inference\.latency\b/yolox_distill.exporting.costs/g
s/yolox_distill\.inference\.detections import Detections$/yolox_distill.inference.detector import Detections/
s/yolox_distill\.evaluators\.(coco|voc)\b/yolox_distill.evaluators.metrics/g
s/yolox_distill\.evaluators\.matching import confusions/yolox_distill.evaluators.thresholds import confusions/
s/yolox_distill\.evaluators\.matching\b/yolox_distill.evaluators.class_evidence/g
/yolox_distill\.quantisation\.scheme import/s/\bGrid\b/QuantisationParameters/
/yolox_distill\.quantisation\.simulation import/s/\bRounding\b/FakeQuantiser/
s/\bRounding\(Grid\(/FakeQuantiser(QuantisationParameters(/
s/setattr\(OnnxModel, "latency_ms", /setattr("yolox_distill.exporting.costs.file_latency_ms", /
/[dD]etector/s/\)\._model\b/).network/
s/^from yolox_distill\.evaluators import evaluator as evaluating$/from yolox_distill.inference import detections/
s/\bevaluating\.candidates\b/detections.candidates/
s/setattr\(evaluating, "candidates"/setattr(detections, "candidates"/
' "${files[@]}"
mapfile -t sources < <(printf '%s\n' "${files[@]}" | grep '\.py$')
ruff check --quiet --select I --fix "${sources[@]}"
ruff format --quiet "${sources[@]}"
