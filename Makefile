PYTHON ?= python3
BIN = .venv/bin

OUT_MULTIHOP = $(or $(OUT),runs/multihop)
SEEDS ?= 0
# The Python that has the GPU's torch: the machine's own if `make gpu-wheels` was needed. And its version.
GPU_PYTHON ?= $(if $(wildcard .whl/*.whl),$(PYTHON),$(BIN)/python)
WHEEL_PYTHON ?= 3.12

.PHONY: quickstart harness-rl multihop test test-fast lint bench gpu-wheels gpu-check

quickstart: .venv/installed
	$(BIN)/python train.py --config baselines --resume
	$(BIN)/python train.py --config quickstart --resume
	$(BIN)/python eval.py --table runs/baselines runs/quickstart

# A folder has its own test set and corpus. A file supplies the corpus, and a fifth of it is held out.
OUT_HARNESS_RL = $(or $(OUT),runs/harness_rl_cpu)
FOLDER = data.train="$$DATA/train.jsonl" data.test="$$DATA/test.jsonl" data.corpus="$$(ls "$$DATA"/corpus.*)"
FILE = data.train="$$DATA" data.test=null data.corpus=null data.split.test=0.2
HARNESS_RL = --config harness_rl_cpu out="$(OUT_HARNESS_RL)" $(if $(wildcard $(DATA)/.),$(FOLDER),$(FILE)) $(ARGS)

harness-rl: .venv/installed
	$(if $(DATA),,$(error name a 2WikiMultihopQA, MuSiQue or HotpotQA file, or a folder: make harness-rl DATA=FILE))
	$(BIN)/python train.py $(HARNESS_RL) --resume
	$(BIN)/python eval.py $(HARNESS_RL) harness=researcher.py:one_search --out "$(OUT_HARNESS_RL)/one_search"
	$(BIN)/python eval.py --table "$(OUT_HARNESS_RL)/one_search" "$(OUT_HARNESS_RL)"

multihop: .venv/installed
	$(if $(DATA),,$(error name a HotpotQA, 2WikiMultihopQA or MuSiQue file: make multihop DATA=FILE))
	@$(BIN)/pip install -q $$(grep '^matplotlib==' requirements-dev.txt)
	@$(BIN)/python benchmarks/multihop_recipe.py "$$DATA" $(ARGS) --out "$(OUT_MULTIHOP)" --seeds $(SEEDS)

test-fast: .venv/installed-dev
	$(BIN)/python -m pytest -q tests/test_losses.py tests/test_tree.py tests/test_update.py

test: lint
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/pip install -q trl==1.20.0
	$(BIN)/python benchmarks/speed.py $(ARGS) $(if $(OUT),--out "$(OUT)")

# The small packages that a GPU machine with torch and transformers may lack, for one with no network.
gpu-wheels:
	rm -rf .whl
	$(PYTHON) -m pip download -q -d .whl --only-binary=:all: --python-version $(WHEEL_PYTHON) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		$$(grep -iE '^(pydantic|bm25s|PyStemmer|httpx2|omegaconf|fsspec|mdit-py-plugins)==' requirements.txt)
	$(PYTHON) -m pip download -q -d .whl --no-deps $$(grep '^peft==' requirements-dev.txt) accelerate
	rm -f .whl/numpy-* .whl/scipy-*

gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/installed-dev)
	$(if $(wildcard .whl/*.whl),$(GPU_PYTHON) -m pip install -q --no-index --no-deps --upgrade --target .whl/site .whl/*.whl)
	HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR)/.whl/site:$$PYTHONPATH" $(GPU_PYTHON) benchmarks/gpu_check.py $(ARGS)

# torch goes first, so that no other package pulls in another build of it.
.venv/installed: requirements.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $$(grep '^torch==' requirements.txt)
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps trl==1.20.0  # only for the chat templates among its files
	touch $@
