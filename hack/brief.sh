#!/usr/bin/env bash
# Shortens the output of go test -v to results, failures and the reasons for skips, which go test
# shows only with -v.
exec grep --line-buffered -vE '^(=== (RUN|PAUSE|CONT) |    +--- PASS|[IE][0-9]{4} )'
