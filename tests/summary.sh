#!/usr/bin/env bash
# Runs a cmocka program, and prints all but its lines about single tests that pass.
set -uo pipefail
output=$("$@" 2>&1)
status=$?
echo "$*"
grep -vE '^\[ +(RUN|OK) +\]' <<<"$output"
exit $status
