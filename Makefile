# Each target sets up what it needs in .venv. `make PYTHON=python3.12 ...` picks the interpreter.
PYTHON ?= python3
VENV := .venv
RUN := $(VENV)/bin/python -m

.PHONY: help demo test test-clients fuzz lint bench
.NOTPARALLEL: # Two pips must not write to one environment.

help:
	@echo "make demo          train on handwritten digits with 4 workers, killing one on the way"
	@echo "make test          run the tests"
	@echo "make test-clients  test the PyTorch, Hugging Face and Lightning examples"
	@echo "make fuzz          fuzz the parsers for about five minutes (Linux)"
	@echo "make lint          check style, formatting and types"
	@echo "make bench         compare speed with torch.distributed"

demo: $(VENV)/.installed
	$(RUN) gradnet demo

test: $(VENV)/.installed-dev
	$(RUN) pytest $(ARGS)

test-clients: $(VENV)/.installed-clients
	$(RUN) pytest tests/clients $(ARGS)

fuzz: $(VENV)/.installed-fuzz
	$(RUN) tests.fuzz $(ARGS)

lint: $(VENV)/.installed-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

bench: $(VENV)/.installed-dev
	$(RUN) benchmarks $(ARGS)

# Each stamp is written last, so a set-up that was interrupted is done again.
$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "gradnet needs Python 3.11 or later, but $(PYTHON) is" \
			"$$($(PYTHON) --version 2>/dev/null || echo missing)." \
			"Name another one: make PYTHON=python3.11 $(MAKECMDGOALS)" >&2; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.created
	$(RUN) pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml $(VENV)/.created
	$(RUN) pip install --quiet --editable '.[dev,reference]'
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-fuzz: pyproject.toml $(VENV)/.created
	$(RUN) pip install --quiet --editable '.[dev,fuzz]'
	@touch $@ $(VENV)/.installed

# With `reference`, so that these packages take its torch and not the newest.
$(VENV)/.installed-clients: pyproject.toml $(VENV)/.created
	$(RUN) pip install --quiet --editable '.[dev,reference,clients]'
	@touch $@ $(VENV)/.installed-dev $(VENV)/.installed
