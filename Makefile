PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest
# The CMU AN4 folder, as its makers publish it. It is cloned if it is not there.
AN4 ?= data/an4-source
# For `make bench`: real audio, such as a LibriSpeech split, and optionally JSON Lines of a larger corpus's lengths.
CORPUS ?=
LENGTHS ?=
PEERS ?= .peers
# For `make compare`: corpora of short clips, mono at 16 kHz. For `make bench`: one such corpus.
SPEECH ?=
# Test processes. Each needs about 3 GB.
JOBS ?= 2

.PHONY: install demo an4 test quick test-oldest lint bench compare peers

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python -m rnnt.train --gin_file=demo.gin
	$(BIN)/python -m rnnt.evaluate --model_dir=runs/demo --data=rnnt://demo/test.jsonl --show=8

$(AN4):
	git clone --depth 1 https://github.com/cmusphinx/an4 $@

an4: install | $(AN4)
	$(BIN)/python -m tools.prepare_an4 $(AN4) data/an4
	$(BIN)/python -m rnnt.train --gin_file=an4.gin
	$(BIN)/python -m rnnt.evaluate --model_dir=runs/an4 --data=data/an4/test.jsonl --show=8

test: install
	$(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=loadfile --no-loadscope-reorder

quick: install
	$(BIN)/python -m pytest -m 'not slow'

# The quick tests and the stored runs, in an environment with the lowest version that pyproject.toml allows of each dependency.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest -m 'not slow'
	$(OLDEST)/bin/python -m pytest -m slow tests/test_stored_formats.py

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --resolution lowest-direct --editable '.[dev]'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python tools/benchmark.py loss step training input accumulation decode $(if $(SPEECH),pretrained fine_tune --speech=$(SPEECH)) \
		--peers=$(PEERS) \
		$(if $(CORPUS),--corpus=$(CORPUS)) $(if $(LENGTHS),--lengths=$(LENGTHS))

# The real Parakeet against `transformers`. It downloads 2.5 GB.
compare: install $(PEERS)/transformers/installed
	$(BIN)/python -m tools.compare_pretrained --peers=$(PEERS) $(SPEECH)

$(PEERS)/transformers/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install torch==2.13.0 'transformers==5.27.*' 'peft==0.22.*' librosa soundfile
	touch $@

# Each peer needs a Python and an environment of its own; together they take about 15 GB.
peers: $(PEERS)/transformers/installed
	python3.12 -m venv $(PEERS)/tensorflowasr
	$(PEERS)/tensorflowasr/bin/pip install tensorflowasr==3.1.1 'keras==3.15.*'
	python3.11 -m venv $(PEERS)/torchaudio
	$(PEERS)/torchaudio/bin/pip install torch==2.9.1 'torchaudio==2.9.*' numpy
	python3.9 -m venv $(PEERS)/k2
	$(PEERS)/k2/bin/pip install k2==1.23.4 'numpy<2'
