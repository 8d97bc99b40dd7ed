#!/usr/bin/env bash
# Runs a cmocka program. In place of its lines about single tests that pass, it counts them now and
# then, and it names the test that was running if the program ends in the middle of one.
set -uo pipefail
echo "$*"
"$@" 2>&1 | {
    passed=0 running=
    while IFS= read -r line; do
        case $line in
        '[ RUN      ] '*) running=${line#*] } ;;
        '[       OK ] '*)
            running=
            ((++passed % 500)) || echo "$passed passed, at $SECONDS s"
            ;;
        '[  FAILED  ] '* | '[  SKIPPED ] '*) running= && printf '%s\n' "$line" ;;
        *) printf '%s\n' "$line" ;;
        esac
    done
    [ -z "$running" ] || echo "The program ended during $running"
}
