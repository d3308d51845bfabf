PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# With an NVIDIA driver, TensorFlow comes with its CUDA libraries.
EXTRAS ?= all,dev$(if $(wildcard /proc/driver/nvidia/version),$(shell echo ,cuda))
DEMO := logdir/demo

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
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-all: install
	$(BIN)/pytest -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/write_reference.py
