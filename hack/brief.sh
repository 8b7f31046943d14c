#!/usr/bin/env bash
# Shortens the output of go test -v to results, failures and the reasons for skips, which go test
# shows only with -v. Each line begins with the first argument, and the seconds so far. Tests
# that run side by side bury a failure's cause, so it ends with the first lines of each test that
# failed and has no subtest that did.
set -euo pipefail
whole=$(mktemp)
trap 'rm -f "$whole"' EXIT

echo "[$1] starting"
tee "$whole" | grep --line-buffered -vE '^(=== (RUN|PAUSE|CONT) |    +--- PASS|[IE][0-9]{4} |\? )' |
	while IFS= read -r line; do
		echo "[$1 ${SECONDS}s] $line"
	done

awk '
	/^=== (RUN|CONT|NAME) / {
		test = $3
	}
	/^ *--- FAIL: / {
		failed[$3] = 1
		parent = $3
		while (sub("/[^/]*$", "", parent)) {
			delete failed[parent]
		}
	}
	/^    / && !/^ *--- / && ++lines[test] <= 8 {
		said[test] = said[test] "\n" $0
	}
	END {
		for (test in failed) {
			print test " failed. It began with:" said[test]
		}
	}
' "$whole"
