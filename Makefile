# Every target sets up .venv first. Only test-sims and test-browser need more than Python: the rest need no root, a GPU, a display or OpenGL.
BIN := .venv/bin
INSTALLED := .venv/.installed
# The nanos are too small to gain from threads, so two workers with one each are faster.
# By default the files with the fewest tests go last, and those are the slowest, which leaves one worker idle.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo docs test test-long test-browser test-compiled test-sims test-slow lint install

demo: $(INSTALLED)
	$(BIN)/gpl demo --out outputs/demo --overwrite

# These run on the CPU, because on a GPU each test would compile its passes. test-compiled has the GPU's tests.
test: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(PYTEST)

# The longest fits, studies and subprocesses, which would take `make test` past six minutes.
test-long: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m long

# The console in headless Chromium, which must be on PATH. Screenshots go to outputs/screenshots.
test-browser: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -m browser tests/adapters/web

# The three simulators, which need their assets and a way to render: see docs/simulators.md.
test-sims: $(INSTALLED)
	EXTRAS=dev,libero,simpler,robocasa sh scripts/install.sh
	$(PYTEST) --dist worksteal -m sims

# Compiled passes and Triton kernels against eager ones, on a GPU if there is one. It needs a C++ compiler.
test-compiled: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m 'compiled or cuda'

# Full-size random weights (24 GB of memory, 9 GB of disk) and installs from a wheel and from git.
test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/mkdocs build

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt scripts/install.sh
	sh scripts/install.sh
	touch $@
