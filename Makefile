VERSION ?= $(shell git describe --tags --match 'v*' --dirty 2>/dev/null || echo "v0.0.0-$$(git log -1 --format=g%h 2>/dev/null || echo dev)")
# Once, so that a commit during a build does not give its files different versions.
VERSION := $(VERSION)
BUILD = go build -ldflags '-s -w -X github.com/wakeproxy/wakeproxy/internal/process.version=$(VERSION)'
UNIT = ./cmd/... ./healthcheck/... ./internal/... ./proxier/... ./rules/... ./unidler/...
# Some of these tests run make, which must not take itself for a part of this run.
LAB = MAKEFLAGS= go test -count=1 -timeout 40m -parallel 6
# package:target
FUZZ = internal/api/annotation:FuzzParse internal/files/objectfile:FuzzParse proxier/cluster:FuzzDecodeList \
	unidler:FuzzParsePacket internal/kernel/conntrack:FuzzParseFlow internal/api/report:FuzzDecode
FUZZTIME ?= 30s
ARCHITECTURES ?= amd64 arm64
DIST_DIR ?= dist
BINARIES = $(ARCHITECTURES:%=$(DIST_DIR)/wakeproxy-linux-%)
# These are the command line alone. kubectl takes one as a plugin once it is named kubectl-wakeproxy.
PLUGINS = $(addprefix $(DIST_DIR)/kubectl-wakeproxy-,darwin-amd64 darwin-arm64 windows-amd64.exe)
CHART = $(DIST_DIR)/wakeproxy-$(VERSION:v%=%).tgz

export PATH := $(CURDIR)/.tools/env/bin:$(PATH):/usr/sbin:/sbin
# Only the race detector needs cgo. All else, the tests too, shares one build of the dependencies.
export CGO_ENABLED := 0
export GOFLAGS += -trimpath
# A cached finding holds its file's absolute path. From a shared cache, golangci-lint would look for
# nolint comments in another checkout, which may have changed or gone.
export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/lint-cache
SHELL := bash
.SHELLFLAGS := -o pipefail -c

.PHONY: build demo cluster tools compile test test-unit test-packages test-e2e test-image test-nodes test-kernel lint parity fuzz soak bench dist image $(BINARIES) $(PLUGINS) $(CHART)

build:
	$(BUILD) -o bin/wakeproxy ./cmd/wakeproxy

demo:
	@echo "Building; the first time takes a few minutes."
	@go run ./test/demo

cluster: tools
	@echo "Building; the first time takes a few minutes."
	@go run ./test/cluster

tools:
	@hack/tools.sh

# This fills the build cache and links nothing, so that steps that run side by side do not each compile the libraries.
compile:
	go list -export ./... >/dev/null

# Real nodes mostly wait, so the other parts run beside them. test/e2e keeps two cores busy by itself.
test: tools compile
	$(MAKE) --jobs=2 --output-sync --no-print-directory test-nodes test-unit test-packages test-image
	$(MAKE) --no-print-directory test-e2e

test-unit:
	CGO_ENABLED=1 go test -race -timeout 40m $(UNIT)

test-packages:
	CGO_ENABLED=1 $(LAB) -race -v ./test/kernel 2>&1 | hack/brief.sh

test-e2e:
	$(LAB) -v ./test/e2e $(E2E_FLAGS) 2>&1 | hack/brief.sh

test-image:
	$(LAB) -v ./test/demo ./hack/image 2>&1 | hack/brief.sh

test-nodes:
	$(LAB) -parallel 2 -v ./test/acceptance 2>&1 | hack/brief.sh

# This is no part of make test: it takes most of an hour.
test-kernel:
	@hack/tools.sh vm
	go run ./test/vm $(ARGS) 2>&1 | hack/brief.sh

lint: tools compile
	@unformatted=$$(gofmt -l */); [ -z "$$unformatted" ] || { echo "gofmt would change: $$unformatted"; exit 1; }
	go build ./...
	go vet ./...
	go mod tidy -diff
	golangci-lint run ./...
	GOOS=windows golangci-lint run ./cmd/wakeproxy
	hack/apidiff.sh

parity: tools
	$(LAB) -v ./test/e2e -run 'Scenarios|KubeProxy' -parity 2>&1 | hack/brief.sh

fuzz:
	for f in $(FUZZ); do go test ./$${f%:*} -run '^$$' -fuzz "^$${f#*:}$$" -fuzztime $(FUZZTIME) || exit; done

soak: tools
	go run ./test/soak $(ARGS)

bench: tools
	go run ./test/bench -chart docs/performance.svg $(ARGS)

$(BINARIES): $(DIST_DIR)/wakeproxy-linux-%:
	GOOS=linux GOARCH=$* $(BUILD) -o $@ ./cmd/wakeproxy

$(PLUGINS): $(DIST_DIR)/kubectl-wakeproxy-%:
	GOOS=$(firstword $(subst -, ,$*)) GOARCH=$(lastword $(subst -, ,$(basename $*))) $(BUILD) -o $@ ./cmd/wakeproxy

$(CHART):
	helm package deploy/chart --version $(VERSION:v%=%) --app-version $(VERSION) --destination $(DIST_DIR)

dist: $(BINARIES) $(PLUGINS) $(CHART)
	cd $(DIST_DIR) && sha256sum $(notdir $^) >SHA256SUMS

image: $(BINARIES)
	go run ./hack/image -out '$(DIST_DIR)' -push '$(PUSH)' -cache '$(IMAGE_CACHE)' $(BINARIES)
