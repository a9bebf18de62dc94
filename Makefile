# Each target sets up what it needs in a virtual environment; only Python 3.11 or later is required.
#   make run                   embed a few sentences with MiniLM
#   make run MODEL=file.onnx   run a model of your own on seeded inputs
#   make test                  lint, types, layers and tests
#   make test-torch            the tests that need PyTorch
#   make test-arm              the native code's tests under QEMU; test-i8mm, test-dotprod and test-neon take one CPU
#   make test-windows          the same under Wine
#   make fuzz                  look for wrong results in random models, at length
#   make integration           run optimum and sentence-transformers on glassine and on ONNX Runtime
#   make bench                 race ONNX Runtime and OpenVINO
# ARGS="..." is passed on to the example, `glassine run`, pytest, the generator or the benchmark.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
EMULATED := test-i8mm test-dotprod test-neon test-windows
TESTS ?= tests/jit tests/kernels tests/runtime tests/cache tests/built

.PHONY: run test test-arm $(EMULATED) test-torch lint fuzz integration integration-here bench clean
.PRECIOUS: $(VENV)/installed-%

run: $(VENV)/installed-examples
ifdef MODEL
	@$(BIN)/glassine run "$(MODEL)" $(ARGS)
else
	@$(BIN)/python examples/similarity.py $(ARGS)
endif

# Every core has a worker already, so NumPy's own threads would only get in the way.
test: lint
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

test-torch: $(VENV)/installed-test-torch
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal tests/pytorch $(ARGS)

test-arm: test-i8mm test-dotprod test-neon

$(EMULATED): test-%: $(VENV)/installed-test
	$(BIN)/pytest -q tests/cross_built.py -k $*
	$(BIN)/python tests/emulate.py $* -m pytest -q $(TESTS) $(ARGS)

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(VENV)/installed-test
	PYTHONPATH=tests $(BIN)/python -m generator $(ARGS)

# optimum needs older releases of transformers and huggingface_hub than the other extras, so it gets its own environment.
integration:
	@$(MAKE) --no-print-directory VENV=$(VENV)-integration integration-here

integration-here: $(VENV)/installed-integration
	$(BIN)/pytest -q integration $(ARGS)

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-integration .venv-arm .venv-windows .*_cache build dist

$(VENV)/installed-%: pyproject.toml | $(VENV)/created
	@echo "Installing glassine with its extras for '$*' in $(VENV) ..."
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*,onednn]"
	@touch $@

$(VENV)/created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("glassine needs Python 3.11 or later; name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	@touch $@
