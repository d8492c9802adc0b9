PYTHON ?= python3
BIN = .venv/bin

.PHONY: quickstart test lint bench gpu-check

quickstart: .venv/installed
	$(BIN)/python train.py --config baselines --resume
	$(BIN)/python train.py --config quickstart --resume
	$(BIN)/python eval.py --table runs/baselines runs/quickstart

test: lint
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/pip install -q trl==1.20.0
	$(BIN)/python benchmarks/speed.py $(if $(OUT),--out "$(OUT)")

gpu-check: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: there is no CUDA device')"
	$(BIN)/python -m pytest -q -s tests/test_gpu.py

# torch goes first, so that no other package pulls in another build of it.
.venv/installed: requirements.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $$(grep '^torch==' requirements.txt)
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
