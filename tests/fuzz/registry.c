/* The fuzzers need only the reference, which builds in seconds. */
#include "core/devices.h"

extern const backend reference_backend;

const backend *const backends[] = {&reference_backend, NULL};
