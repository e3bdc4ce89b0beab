PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RKNN_VENV ?= $(VENV)/rknn
OUT := YOLOX_outputs
# docs/train.md explains the two variables of glibc.
PYTEST = OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=2147483647 \
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
HALF = $(shell $(BIN)/python -c "import torch; print('--fp16' * torch.cuda.is_available())")

.PHONY: demo test test-fast devices lint installs gpu-check gpu-kit starters docs

# The overrides make the teacher half as wide as YOLOX-s and the runs short, so that two cores suffice.
demo: $(VENV)/installed
	$(BIN)/python tools/train.py -f exps/teacher.py $(HALF) -expn demo_teacher --seed 0 width 0.25 max_epoch 16
	@test -e ckpt.pth || cp $(OUT)/demo_teacher/best_ckpt.pth ckpt.pth
	$(BIN)/yolox-distill compare -f exps/student.py $(HALF) --teacher $(OUT)/demo_teacher/best_ckpt.pth -expn demo \
		--seeds 1 --json $(OUT)/demo.json max_epoch 8
	$(BIN)/yolox-distill export --output $(OUT)/demo.onnx \
		-c "$$($(BIN)/python -c "import json; print(json.load(open('$(OUT)/demo.json'))['ship'])")"
	@echo "Open $(OUT)/demo_compare/report.html in a browser. The file to deploy is $(OUT)/demo.onnx."

test: $(VENV)/installed-dev
	$(PYTEST) -m "not devices"

test-fast: $(VENV)/installed-dev
	$(PYTEST) -m "not slow and not devices"

devices: $(VENV)/installed-devices $(RKNN_VENV)/installed
	YOLOX_DISTILL_RKNN_PYTHON=$(abspath $(RKNN_VENV))/bin/python $(PYTEST) -m devices

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

installs:
	PYTHON=$(PYTHON) .ci/installs

gpu-check: $(VENV)/installed-dev
	$(BIN)/python benchmarks/gpu_check.py gpu-report.md

# For a GPU machine without a network. KIT takes the flags of benchmarks/gpu_kit.py.
gpu-kit: $(VENV)/installed
	$(BIN)/python benchmarks/gpu_kit.py $(KIT)

# What `yolox-distill new` writes. A test holds the copies equal.
starters:
	cp exps/student.py yolox_distill/starters/student.py.txt
	cp exps/teacher.py yolox_distill/starters/teacher.py.txt

# The tables of docs/settings.md. A test holds them current.
docs: $(VENV)/installed
	$(BIN)/python docs/settings_page.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[onnx]"
	@touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	@touch $@ $(VENV)/installed

# In two steps: the converter pins an old typing-extensions, with which pip cannot resolve dev. It runs with a new one too.
$(VENV)/installed-devices: $(VENV)/installed-dev
	$(BIN)/python -m pip install -e ".[ethos-u]"
	$(BIN)/python -m pip install -e ".[dev]"
	@touch $@

# The toolkit pins old releases of numpy, onnx, protobuf and torch. It imports pkg_resources, which setuptools has
# dropped, and its OpenCV needs a system library that a server may lack.
$(RKNN_VENV)/installed: | $(BIN)/python
	$(PYTHON) -m venv $(RKNN_VENV)
	$(RKNN_VENV)/bin/python -m pip install --no-compile "rknn-toolkit2==2.5.0" "setuptools<81"
	$(RKNN_VENV)/bin/python -m pip uninstall --yes opencv-python
	$(RKNN_VENV)/bin/python -m pip install opencv-python-headless "numpy<2"
	@touch $@
