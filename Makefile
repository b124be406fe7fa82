PYTHON ?= python3
BIN := .venv/bin
COMPILED := build/compiled
# .venv runs src/ as it is. With this before a command, it runs the compiled build instead.
WITH_COMPILED := PYTHONPATH="$(CURDIR)/$(COMPILED)"

.PHONY: demo test wheel test-compiled test-live test-gpu test-pytorch test-kubelet test-slurm lint bench clean

demo: .venv/.product
	$(BIN)/gpufleet demo

# The tests start many processes. Where Python is told to keep no bytecode, each would compile the source again.
test: .venv/.tools
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n auto --dist worksteal

# A compiled wheel, in dist/.
wheel: $(COMPILED)

test-compiled: $(COMPILED)
	$(WITH_COMPILED) $(MAKE) test

# Against real Kubernetes and Slurm servers, on loopback. The tests mostly wait, so three run at a time.
test-live: .venv/.tools
	tests/install-servers
	PATH="$(CURDIR)/.servers/bin:$$PATH" $(BIN)/pytest -m live -n 3 --dist loadfile

# On the first NVIDIA GPU, which must be idle. It changes none of its settings, and writes figures to gpufleet-out/gpu.
test-gpu:
	@nvidia-smi --list-gpus 2>/dev/null | grep '^GPU' || { echo "There is no NVIDIA GPU here, so nothing was tested." >&2; exit 1; }
	$(MAKE) .venv/.tools
	$(BIN)/python -c 'from gpufleet.runtime.driver import call; call("cuInit", 0)'
	$(BIN)/pytest tests/chip/test_on_a_gpu.py tests/service/test_real_gpu.py; tested=$$?; \
	  $(BIN)/python -m benchmarks.hardware.pairs && exit $$tested

# With a real kubelet, whose containers really run. Needs root and cgroup v1.
test-kubelet: .venv/.tools
	tests/install-servers
	tests/kubelet/run

# Against Slurm 22.05, 24.11 and 26.05, the later two in chroots, and each site's case also without gpufleet.
# Needs root on Debian 12.
test-slurm: export GPUFLEET_PLAIN_SLURM=1
test-slurm: .venv/.tools
	tests/install-servers
	$(BIN)/pytest -m live tests/slurm
	tests/slurm/in-release trixie -m live tests/slurm/test_*.py tests/slurm/later_releases.py
	tests/slurm/in-release forky -m live tests/slurm/test_*.py tests/slurm/later_releases.py

# The PyTorch lines of docs/checkpoints.md. PyTorch is too large to install for every run of the tests.
test-pytorch: .venv/.tools
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/pytest tests/service/pytorch_example.py

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python hatch_build.py

# SECTIONS="speed venus" runs only those.
bench: $(COMPILED) .venv-accasim/.installed
	$(WITH_COMPILED) PATH="$(CURDIR)/.servers/bin:$$PATH" ACCASIM_PYTHON=.venv-accasim/bin/python \
	  $(BIN)/python -m benchmarks $(SECTIONS)

clean:
	rm -rf .venv .venv-accasim .servers build dist gpufleet-out

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpufleet needs Python 3.11 or later. Set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.tools: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/.product

$(COMPILED): .venv/.tools hatch_build.py $(shell find src -name __pycache__ -prune -o -type f -print)
	rm -rf $@ dist
	GPUFLEET_COMPILE=1 $(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	$(BIN)/python -m pip install --quiet --no-deps --target $@ dist/gpufleet-*.whl

.venv-accasim/.installed:
	$(PYTHON) -m venv .venv-accasim
	.venv-accasim/bin/python -m pip install --quiet accasim==1.1.3
	touch $@
