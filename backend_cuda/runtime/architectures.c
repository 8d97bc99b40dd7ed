#include "backend_cuda/runtime/architectures.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

const char *built_architectures(void) {
    return LINREC_CUDA_ARCHITECTURES;
}

/* Machine code runs on the later GPUs of its major version, and PTX on all later GPUs. The suffix f
 * keeps PTX to its major version too, and the suffix a keeps both to one capability. */
code_kind code_for(const char *architectures, int capability) {
    code_kind best = NO_CODE;
    for (const char *entry = architectures; *entry;) {
        char *suffix;
        const long built = strtol(entry, &suffix, 10);
        const bool in_family = built / 10 == capability / 10;
        const bool fits = *suffix == 'a' ? built == capability
                                         : built <= capability && (in_family || *suffix != 'f');
        const char *kind = suffix + strspn(suffix, "af");
        if (fits && in_family && strncmp(kind, "-virtual", 8) != 0)
            return MACHINE_CODE;
        if (fits && strncmp(kind, "-real", 5) != 0)
            best = ONLY_PTX;
        entry = kind + strcspn(kind, " ");
    }
    return best;
}
