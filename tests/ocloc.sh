#!/usr/bin/env bash
# Compiles every OpenCL program with Intel's GPU compiler, for Iris Xe and Arc, in the sub-group form
# that those run. ocloc itself accepts a kernel that spills or is too large, so read its report.
set -euo pipefail
kernels=$(cd "$(dirname "$0")/../backend_opencl/kernels" && pwd)
readonly LOCAL_BYTES=49152 # NVIDIA's limit; Intel's GPUs have 64 KiB

# compile DEVICE OPTIONS SOURCE...
compile() {
    local device=$1 options=$2 work report
    shift 2
    work=$(mktemp -d)
    (cd "$kernels" && cat layout.h prelude.cl functions.cl "$@") >"$work/program.cl"
    if ! (cd "$work" && ocloc compile -q -file program.cl -device "$device" --format zebin \
        -output_no_suffix -output program -options "-cl-std=CL1.2 -DSUB_GROUPS=8 $options"); then
        report="does not compile"
    else
        report=$(readelf -p .ze_info "$work/program" | awk -v most=$LOCAL_BYTES '
            /- name: / { name = $NF }
            /simd_size:/ { seen = 1 }
            /simd_size:/ && name ~ /_recurrent|walk|shift/ && $NF + 0 != 16 { print name " is not SIMD16" }
            /slm_size:/ && $NF + 0 > most { print name " has " $NF " bytes of local memory" }
            /per_thread_memory_buffers/ { print name " spills or keeps an array in memory" }
            END { if (!seen) print "has no kernel" }')
    fi
    rm -rf "$work"
    echo "$device ${*: -1} $options: ${report:-ok}"
    [ -z "$report" ]
}

# Neither device has fp64, so a double does not compile.
compile_all() {
    local device=$1 status=0 act keys chunk form op options types
    compile "$device" "" copy.cl || status=1
    compile "$device" "" schedule.cl || status=1
    compile "$device" "" sequences.cl segments.cl sums.cl || status=1
    for types in 0,0 1,1 2,1 2,2 3,1 3,3; do
        compile "$device" "-DACT=${types%,*} -DOUT=${types#*,}" \
            sequences.cl segments.cl quads.cl token_shift.cl || status=1
    done
    for act in 1 2 3; do
        compile "$device" "-DACT=$act -DRUN=8" sequences.cl segments.cl strips.cl wkv4.cl || status=1
        for form in forward backward; do
            compile "$device" "-DACT=$act -DRUN=8" \
                sequences.cl segments.cl strips.cl selective_scan{,"_$form"}.cl || status=1
        done
        for keys in 32 64 128 256 512; do
            # Each size in the type that takes most registers, and each type at the usual size.
            [ $act = 2 ] || [ $keys = 128 ] || continue
            chunk=$((keys > 128 ? 2048 / keys : 16))
            for op in gated_delta:$((2 * chunk + 3)) ssd:$((chunk + 2)); do
                options="-DACT=$act -DKEYS=$keys -DSTRIPS=1 -DCHUNK=$chunk -DRECORD=$((16 * ${op#*:}))"
                compile "$device" "$options" sequences.cl heads.cl "${op%:*}"{,_recurrent}.cl || status=1
                compile "$device" "$options" sequences.cl heads.cl chunks.cl "${op%:*}"{,_chunked}.cl || status=1
            done
            compile "$device" "${options% *} -DRECORD=$((16 * (2 * chunk + 4)))" \
                sequences.cl heads.cl chunks.cl recurrence_walk.cl || status=1
        done
        for form in 4,4 4,1 16,1; do
            compile "$device" "-DACT=$act -DOUT=$act -DTAPS=${form%,*} -DSIDE=${form#*,}" \
                sequences.cl segments.cl quads.cl causal_conv{,_forward}.cl || status=1
        done
        compile "$device" "-DACT=$act -DOUT=$act -DTAPS=$((act == 2 ? 16 : 4)) -DSIDE=1" \
            sequences.cl segments.cl quads.cl causal_conv{,_backward}.cl || status=1
        for form in forward backward; do
            compile "$device" "-DACT=$act -DWEIGHT=1 -DOUT=$act" quads.cl rms_norm{,"_$form"}.cl || status=1
        done
    done
    for act in 0 1 2 3; do
        for form in TOKENS=1 TOKENS=4 QUADS=1; do
            [ $act$form != 0TOKENS=4 ] || continue
            compile "$device" "-DACT=$act -D$form" quads.cl linear.cl || status=1
        done
    done
    for form in forward backward; do
        compile "$device" "-DACT=0 -DWEIGHT=0 -DOUT=0" quads.cl rms_norm{,"_$form"}.cl || status=1
    done
    for form in recurrence_gradients recurrence_finish ssd_gate_backward; do
        compile "$device" "" sequences.cl long_chunks.cl $form.cl || status=1
    done
    return $status
}

compile_all tgllp &
iris=$!
compile_all dg2 &
status=0
wait $! || status=1
wait $iris || status=1
exit $status
