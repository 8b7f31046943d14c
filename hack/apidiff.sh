#!/usr/bin/env bash
# Fails if a program that was written against the last release's packages would no longer compile.
# It takes another commit to compare with.
set -euo pipefail
cd "$(dirname "$0")/.."
commit=${1:-$(cat hack/released-commit)}
apidiff=golang.org/x/exp/cmd/apidiff@v0.0.0-20261121134650-e1094eeca1b5

if ! git cat-file -e "$commit" 2>/dev/null; then
	echo "SKIPPED: apidiff, as this checkout lacks the commit $commit; git fetch --unshallow gets it" >&2
	[ "${CI:-}" != true ]
	exit
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/old"
git archive "$commit" | tar --extract --directory "$scratch/old"
packages=$(go -C "$scratch/old" list -f '{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}' ./... | sed '\|/internal/|d')
if [ -z "$packages" ]; then
	echo "apidiff: the commit ${commit:0:7} has no package that can be imported"
	exit
fi

GOBIN=$scratch go install "$apidiff"
status=0
for package in $packages; do
	(cd "$scratch/old" && ../apidiff -w ../exports "$package")
	broken=$("$scratch/apidiff" -incompatible "$scratch/exports" "$package")
	if [ -n "$broken" ]; then
		echo "$package no longer keeps the promises of ${commit:0:7}:"
		echo "$broken"
		status=1
	fi
done
exit $status
