/* Drivers that compute nothing, for what real ones will not do on demand: fail, be two GPUs, be an
 * Intel GPU, or hold terabytes. They count what is alive, and note any call that breaks a rule.
 *
 * Preloaded, they also replace OpenCL in any program:
 *
 *   FAKE_PLAIN_GPU     if set, the OpenCL device has no sub-groups
 *   FAKE_MATRIX_UNITS  if set, it lists those extensions. Only liblinrec_faked passes the gate
 *   FAKE_PROGRAMS      a folder that gets each program's source, with its options as line 1 */
#ifndef TESTS_FAKES_FAKES_H
#define TESTS_FAKES_FAKES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int64_t countdown;  /* to the call that fails; 0: none does */
    const char *failed; /* its name, once it has */
    int64_t alive;      /* allocations and driver objects */
    const char *misuse; /* a rule that was broken */
    uint64_t trace;     /* a hash of the launches */

    /* CUDA's device 0 is like an H100, and device 1 like a small sm_80. */
    int contexts;              /* that have been pushed and not popped */
    int current_device;        /* that of the context on top, or else 0 */
    unsigned started;          /* a bit for each device that has a context */
    int capability;            /* of device 0 */
    int cuda_version;          /* the driver's, if it is not the runtime's */
    const char *architectures; /* that the library believes it was built for */

    const char *driver_version; /* OpenCL's */
    int64_t buffer_limit;
    int builds;            /* from source */
    int64_t most_launches; /* of one kernel */
    int64_t launches;      /* of all CUDA kernels */
} fake_state;

extern fake_state fake;

/* Counts a call, and says whether it is the one to fail. */
bool fails(const char *call);
#define FAILS fails(__func__)

/* Returns whether the rule holds, and notes it if not. */
bool obeys(bool holds, const char *rule);

void trace(uint64_t value);

/* Names each CUDA kernel that has not been launched since the last call, unless the function is
 * null. Returns the number of kernels in the library. */
int forget_launches(void (*note_unlaunched)(const char *name));

/* Memory that is counted as alive. */
void *new_object(size_t bytes);
void delete_object(void *object);

#endif
