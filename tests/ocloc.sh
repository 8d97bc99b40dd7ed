#!/usr/bin/env bash
# tests/ocloc.sh WORDS: compiles the programs that the library would give an Intel GPU for a problem,
# with Intel's compiler, for Iris Xe and Arc A. Those in build/ocloc/cache have been done. ocloc itself
# accepts a kernel that spills or is too large, so read its report. Neither device has fp64.
#
# With FAKE_MATRIX_UNITS set, it takes the programs on matrix units instead, for Arc A alone.
set -euo pipefail
build=${LINREC_BUILD:-$(cd "$(dirname "$0")/../build" && pwd)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir sources
tiles=${FAKE_MATRIX_UNITS:+1}
local_bytes=$((tiles ? 65536 : 49152)) # the second is NVIDIA's limit, which shares those programs
devices=(dg2)
[ "$tiles" ] || devices+=(tgllp)

# The fake driver computes nothing, so the test fails.
LD_PRELOAD="$build/liblinrec_faked.so $build/liblinrec_fakes.so" FAKE_PROGRAMS=sources \
    LINREC_CACHE_DIR=$build/ocloc/cache LINREC_TEST_BACKENDS=opencl \
    "$build/linrec_tests" --words "$1" &>/dev/null || true

status=0
shopt -s nullglob
for source in sources/*; do
    options=$(sed -n '1s|^// ||p' "$source")
    [[ ! $tiles || $options =~ TILE_BODY|TILE_TYPE=3 ]] || continue
    for device in "${devices[@]}"; do
        ocloc compile -q -file "$source" -device "$device" --format zebin -output_no_suffix \
            -output program -options "$options"
        readelf -p .ze_info program |
            awk -v most=$local_bytes -v device="$device" -v options="$options" -v tiles="$tiles" '
            function fault(what) { print name " " what " on " device " with " options; failed = 1 }
            /- name: / { name = $NF; sub(/[^a-z_0-9].*/, "", name); dpas = 0 }
            /has_dpas: *true/ { dpas = 1 }
            /simd_size:/ { print "opencl kernel: " name " (" substr(options, index(options, "-DSUB") + 15) ")" }
            /simd_size:/ && options ~ /TILE_BODY/ && !(dpas && $NF + 0 == 8) { fault("has no DPAS at 8 lanes") }
            /simd_size:/ && !tiles && name ~ /decode|state_pass|shift/ && $NF + 0 != 16 { fault("is not SIMD16") }
            /slm_size:/ && $NF + 0 > most { fault("has " $NF " bytes of local memory") }
            /per_thread_memory_buffers/ { fault("spills or keeps an array in memory") }
            END { exit failed }' || status=1
    done
done
exit $status
