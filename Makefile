PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BUILD_INPUTS := pyproject.toml setup.py constraints.txt kvrelay/version.py $(wildcard kvrelay/kernels/csrc/*)
PROTO_OUT ?= .
TEST_PROCESSES ?= 2
PYTEST := $(BIN)/python -m pytest --numprocesses $(TEST_PROCESSES) --dist loadgroup $(TEST_FLAGS)

# The tests start hundreds of Python processes. Without cached bytecode, each would compile kvrelay again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint proto test test-all test-chaos test-soak test-lower-bounds test-ray-up test-wheel
.PHONY: bench bench-caches bench-compaction bench-faults bench-gateway bench-gpu bench-host bench-isolation
.PHONY: bench-margins bench-progressive bench-quantization bench-ranks bench-scheduler bench-shaped bench-simulator
.PHONY: bench-lora bench-speculation bench-structured bench-updates

install: $(VENV)/installed

demo: $(VENV)/installed
	$(BIN)/python -m kvrelay.bench.demo

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/installed-dev
	$(PYTEST)

test-soak: $(VENV)/installed-dev
	$(BIN)/python -m pytest tests/gateway/test_soak.py

test-chaos: $(VENV)/installed-dev
	CHAOS_FAULTS=90 CHAOS_SEED=$${CHAOS_SEED:-1} $(BIN)/python -m pytest -s tests/e2e/test_chaos.py

test-lower-bounds: $(VENV)/installed-dev
	$(BIN)/python tests/lower_bounds.py

test-ray-up: $(VENV)/installed-dev
	tests/ray_up/run $(abspath $(BIN))/python

# The demo, from a wheel of the committed files alone, run away from the checkout.
test-wheel: $(VENV)/installed-dev
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
		$(BIN)/python -m pip install --quiet --no-deps --target "$$scratch/site" "git+file://$(CURDIR)" && \
		cd "$$scratch" && PYTHONPATH="$$scratch/site" "$(abspath $(BIN))/python" -m kvrelay.bench.demo

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks.split

bench-progressive: $(VENV)/installed
	$(BIN)/python -m benchmarks.progressive "$${BOOK:?name a long text, as in BOOK=book.txt}"

bench-scheduler: $(VENV)/installed
	$(BIN)/python -m benchmarks.link_change
	$(BIN)/python -m benchmarks.routes

bench-faults: $(VENV)/installed
	$(BIN)/python -m benchmarks.recovery

bench-caches: $(VENV)/installed
	$(BIN)/python -m benchmarks.context_cache "$${BOOK:?name a long text, as in BOOK=book.txt}"
	$(BIN)/python -m benchmarks.pool_forms openai-community/gpt2 EleutherAI/pythia-160m

# Each run skips what the results file has, so delete that file to measure again.
bench-compaction: RUN = $(BIN)/python -m benchmarks.compaction
bench-compaction: RESULTS ?= compaction.jsonl
bench-compaction: CODE ?= $(shell $(BIN)/python -c "import argparse; print(argparse.__file__)")
bench-compaction: LARGER = --model HuggingFaceTB/SmolLM2-1.7B-Instruct --tokens 1024
bench-compaction: SHORT = --tokens 512 --passages 4 --ratios 8
bench-compaction: $(VENV)/installed
	$(RUN) quality "$(RESULTS)" "$${BOOK:?name a long text, as in BOOK=book.txt}" "$(CODE)"
	$(RUN) server "$(RESULTS)" "$$BOOK" --links 1Gbit 200Mbit
	$(RUN) growth "$(RESULTS)" "$$BOOK"
	$(RUN) cost "$(RESULTS)" "$$BOOK" --tokens 1000 2000 6000 --ratios 2 8
	$(RUN) quality "$(RESULTS)" "$$BOOK" $(SHORT)
	$(RUN) quality "$(RESULTS)" "$$BOOK" $(SHORT) --model distilbert/distilgpt2
	$(RUN) quality "$(RESULTS)" "$$BOOK" "$(CODE)" $(LARGER)
	$(RUN) margins "$(RESULTS)" "$$BOOK" "$(CODE)" --tokens 3000
	$(RUN) margins "$(RESULTS)" "$$BOOK" $(LARGER)
	$(RUN) report "$(RESULTS)" --chart compaction.png

bench-simulator: $(VENV)/installed
	$(BIN)/python -m benchmarks.simulator_accuracy $${TRACES:?name some traces, as in TRACES="a.jsonl b.csv"}

bench-quantization: $(VENV)/installed
	$(BIN)/python -m benchmarks.quantization "$${BOOK:?name a long text, as in BOOK=book.txt}"
	$(BIN)/python -m benchmarks.fp8_cache HuggingFaceTB/SmolLM2-135M-Instruct --text "$$BOOK"

bench-speculation: $(VENV)/installed
	$(BIN)/python -m benchmarks.speculation "$${BOOK:?name a long text, as in BOOK=book.txt}" \
		"$${CHATS:?name a file of questions, as in CHATS=question.jsonl}"

bench-lora: $(VENV)/installed
	$(BIN)/python -m benchmarks.lora

bench-structured: $(VENV)/installed
	$(BIN)/python -m benchmarks.structured_output

bench-ranks: $(VENV)/installed
	$(BIN)/python -m benchmarks.tensor_parallel_memory

bench-margins: $(VENV)/installed
	$(BIN)/python -m benchmarks.margins "$${BOOK:?name a long text, as in BOOK=book.txt}"

bench-updates: $(VENV)/installed
	$(BIN)/python -m benchmarks.weight_updates

bench-host: $(VENV)/installed
	$(BIN)/python -m benchmarks.host_time

bench-gpu: $(VENV)/installed
	$(BIN)/python -m kvrelay.bench.gpu

bench-gateway: $(VENV)/installed
	$(BIN)/python -m benchmarks.gateway_throughput
	$(BIN)/python -m kvrelay.bench.dashboard

bench-isolation: $(VENV)/installed
	$(BIN)/python -m benchmarks.isolation

# The `exit` keeps the shell as the script's parent, whose mount namespace the script compares with its own.
bench-shaped: $(VENV)/installed
	locate() { $(BIN)/python -c "from kvrelay.models.hub import locate; print(locate('$$1'))"; } && \
		restored=$$(locate openai-community/gpt2) && pipelined=$$(locate HuggingFaceTB/SmolLM2-135M-Instruct) && \
		unshare --net --mount $(BIN)/python -m benchmarks.shaped_link "$$restored" "$$pipelined"; exit $$?

# proto/release.binpb describes the API of the last release, which clients in use were built against.
# At a release, renew it with `buf build proto --exclude-source-info --output proto/release.binpb`.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against proto/release.binpb
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) --silent proto PROTO_OUT="$$fresh" && \
		diff -ru -x __init__.py -x __pycache__ kvrelay/v1 "$$fresh/kvrelay/v1" || \
		{ echo "kvrelay/v1 is out of date: run make proto"; exit 1; }

proto: $(VENV)/installed-dev
	PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc --proto_path=proto --python_out=$(PROTO_OUT) \
		--grpc_python_out=$(PROTO_OUT) --mypy_out=quiet:$(PROTO_OUT) --mypy_grpc_out=quiet:$(PROTO_OUT) \
		$(wildcard proto/kvrelay/v1/*.proto)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvrelay needs Python 3.11+: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing kvrelay into $(VENV). The first time takes a few minutes."
	$(PIP_INSTALL) --editable .
	@touch $@

$(VENV)/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing kvrelay and its test tools into $(VENV). The first time takes a few minutes."
	$(PIP_INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/installed
