PYTHON ?= python3
TORCH = torch==2.13.0
TORCHREC = torchrec==1.8.0
BIN = .venv/bin
ROLES = $(BIN)/python -m mutoscope.protocol.roles eu us

.PHONY: demo compose test chaos fuzz lint schemas
.PHONY: bench bench-serving bench-model bench-svd bench-traffic bench-gateway bench-sequences
.PHONY: bench-startup bench-distillation bench-gpu

demo: .venv/.runtime
	@infra/ensure nats-server postgresql || true
	@$(BIN)/python examples/demo.py

compose:
	@infra/make-env
	docker compose up --build --detach --wait

# Where Python writes no bytecode, each of the many processes would compile the source again.
test: .venv/.dev examples/node/node_modules tests/web/node_modules
	@infra/ensure nats-server postgresql chromium curl jq docker-compose prometheus
	@infra/ensure libc-ares2 libevent-2.1-7 pgbouncer minio-server etcd kubernetes-helm kubernetes-server
	@$(BIN)/python -m compileall -q shared services
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

# Optional: TRIALS="store disk", or TRIALS=soak, which takes 30 minutes
chaos: .venv/.dev
	@infra/ensure nats-server postgresql
	$(BIN)/python -m chaos $(TRIALS)

fuzz: .venv/.dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m chaos.fuzz

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
	$(BIN)/python -m mutoscope.protocol.schemas "$$fresh" && diff -r "$$fresh" schemas && \
	$(ROLES) | diff - infra/nats/roles.conf || \
	{ echo "A generated file is out of date. Run: make schemas"; exit 1; }

schemas: .venv/.runtime
	rm -f schemas/*.json
	$(BIN)/python -m mutoscope.protocol.schemas schemas
	$(ROLES) > infra/nats/roles.conf

bench: bench-serving bench-model bench-svd bench-traffic bench-gateway bench-sequences
bench: bench-startup

bench-serving: .venv/.dev .venv/peers/.installed
	@infra/ensure nats-server
	$(BIN)/python -m benchmarks.serving --peers .venv/peers/bin/python --chart docs/serving.svg

bench-model: .venv/.dev
	@infra/ensure nats-server
	$(BIN)/python -m benchmarks.model --device cpu --chart docs/ladder.svg
	$(BIN)/python -m benchmarks.worker
	$(BIN)/python -m benchmarks.wan
	$(BIN)/python -m benchmarks.wan.count
	$(BIN)/python -m benchmarks.wan.checkpoint

bench-svd: .venv/.dev
	$(BIN)/python -m benchmarks.svd

# Optional: FLAGS="--round-trips FILE --trace FILE"
bench-traffic: .venv/.dev
	@infra/ensure nats-server
	$(BIN)/python -m benchmarks.traffic --chart docs/spike.svg $(FLAGS)

bench-gateway: .venv/.dev
	@infra/ensure nats-server postgresql
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.checkpoints

bench-sequences: .venv/.dev .venv/peers/.installed
	@infra/ensure nats-server iproute2
	$(BIN)/python -m benchmarks.sequences --peers .venv/peers/bin/python --chart docs/scans.svg
	$(BIN)/python -m benchmarks.sequences.feeding

bench-startup: .venv/.dev
	@infra/ensure nats-server postgresql
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.cache

# Not in `bench`, as it trains for about 20 minutes
bench-distillation: .venv/.dev
	$(BIN)/python -m benchmarks.distillation .venv/distillation
	$(BIN)/python -m benchmarks.distillation.step --count

# Optional: FLAGS="--only wan"
bench-gpu: .venv/.dev
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu $(FLAGS)

.venv/.runtime: pyproject.toml
	@echo "Installing Mutoscope and its libraries into .venv. Torch makes this a large download."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	@touch $@

examples/node/node_modules: examples/node/package-lock.json
	@infra/ensure npm
	@echo "Installing the NATS client for the Node.js example."
	npm ci --prefix examples/node --no-audit --no-fund --loglevel error
	@touch $@

tests/web/node_modules: tests/web/package-lock.json
	@infra/ensure npm
	@echo "Installing axe, and the console's libraries to check our copies against."
	npm ci --prefix tests/web --no-audit --no-fund --loglevel error
	@touch $@

.venv/peers/.installed: Makefile
	@echo "Installing the peers into an environment of their own."
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet pylance pyarrow numba litserve
	@touch $@

# TorchRec asks for the CUDA build of FBGEMM, so pyproject.toml lists its needs with the CPU build.
.venv/.dev: .venv/.runtime
	@echo "Installing the development tools into .venv."
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps $(TORCHREC)
	@touch $@
