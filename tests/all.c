#include "harness.h"

void add_all_tests(void) {
    add_accuracy_tests();
    add_api_tests();
    add_tensor_tests();
    add_golden_tests();
    add_op_tests();
    add_property_tests();
    add_snapshot_tests();
    add_speculation_tests();
    add_gradient_tests();
    add_refusal_tests();
    add_size_tests();
    add_index_tests();
    add_host_tests();
    add_training_tests();
    add_wkv4_tests();
    add_lane_tests();
    add_cache_tests();
    add_serving_tests();
    add_shard_tests();
    add_summary_tests();
    add_portion_tests();

#ifdef LINREC_WITH_OPENCL
    add_opencl_tests();
#endif
#ifdef LINREC_WITH_CUDA
    add_cuda_tests();
#endif
}
