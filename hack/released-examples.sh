#!/usr/bin/env bash
# Runs the last release's Examples against today's packages. The Go names that they use are the ones that are promised.
set -euo pipefail
cd "$(dirname "$0")/.."
commit=$(tail -n 1 hack/releases)

if ! git cat-file -e "$commit" 2>/dev/null; then
	echo "SKIPPED: the released Examples, as this checkout lacks the commit $commit; git fetch --unshallow gets it" >&2
	[ "${CI:-}" != true ]
	exit
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git archive "$commit" '*/example_test.go' | tar --extract --directory "$scratch"
# Each file is a package by itself, as a user's program is, and so can use nothing of today's tests.
for example in "$scratch"/*/example_test.go; do
	echo "The Examples of $(basename "$(dirname "$example")") at ${commit:0:7}:"
	go test -vet=off "$example"
done
