#!/bin/sh
# Follows the moves and renames in distill/, models/ and training/. Run it from the repository's root.
set -e
files=$(find . \( -name .venv -o -name .git -o -name '.peer' -o -name '.kit' \) -prune -o \( -name '*.py' -o -name '*.md' \) -type f -print)
pattern='distill\.(features|pseudo_labels|methods\.[a-z])|models\.(fusing|batch_counts)|rate_schedule|layers_by_role|not finite: obj'
changed=$(grep -lE "$pattern" $files || true)
[ -n "$changed" ] || exit 0
sed -i -E \
  -e '/keep_raw_maps|Standardise|RescaledFeatureLoss/s/distill\.features\b/distill.feature_losses/' \
  -e 's/yolox_distill\.distill\.features\b/yolox_distill.distill.base/' \
  -e 's/distill\.(pseudo_labels|methods\.(objectness|bckd|crosskd))\b/distill.prediction_losses/' \
  -e 's/distill\.methods\.(backbone|cwd|fgd|hint|mgd|pkd|weighted_hint)\b/distill.feature_losses/' \
  -e 's/models\.(fusing|batch_counts)\b/models.fast_paths/' \
  -e 's/\brate_schedule\b/LRScheduler/g' \
  -e 's/layers_by_role\(([A-Za-z_.]+), None\)/\1/g' \
  -e '/^from yolox_distill\.training\.preflight import layers_by_role$/d' \
  -e '/^from yolox_distill\.training\.preflight import /s/(, layers_by_role|layers_by_role, )//' \
  -e '/not finite: obj/s/student\\\.head/network\\.head/' \
  $changed
python_files=$(echo "$changed" | grep '\.py$' || true)
[ -z "$python_files" ] || { ruff check -q --select I --fix $python_files; ruff format -q $python_files; }
