ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
INSTALLED := .venv/.installed
# With NVIDIA's driver for Linux or WSL2, TensorFlow for x86-64 comes with its CUDA libraries.
DRIVER := $(wildcard /proc/driver/nvidia/version /usr/lib/wsl/lib/libcuda.so.1)
CUDA := ,cuda
EXTRAS ?= all,dev$(and $(DRIVER),$(filter x86_64,$(shell uname -m)),$(CUDA))
DEMO := logdir/demo
# By default xdist leaves the files with the fewest tests to the end, and those take the longest.
WORKERS := -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-all lint docs

install: $(INSTALLED)

$(INSTALLED): setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

demo: install
	$(BIN)/tfwm train --task gym_Pendulum-v1 --steps 2000 --eval_every 500 --eval_eps 5 --logdir $(DEMO)
	$(BIN)/tfwm eval $(DEMO) --video $(DEMO)/pendulum.gif
	$(BIN)/tfwm plot $(DEMO) --out $(DEMO)/curve.png
	$(BIN)/tfwm export $(DEMO) $(DEMO)/saved_model
	$(BIN)/tfwm report $(DEMO)
	@printf '\nReport:     %s\nCurve:      %s\nVideo:      %s\nSavedModel: %s\n' \
		$(DEMO)/report.html $(DEMO)/curve.png $(DEMO)/pendulum.gif $(DEMO)/saved_model

test: install
	$(BIN)/pytest $(WORKERS) -m "not slow"

test-all: install
	$(BIN)/pytest $(WORKERS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/write_reference.py
