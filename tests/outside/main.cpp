// Every header, from C++, and a function from each.
#include <linrec/ops.h>
#include <linrec/reflect.h>
#include <linrec/serving.h>

int main() {
    lr_cache_destroy(nullptr);
    const bool refused = lr_ssd(nullptr, nullptr, nullptr) == LR_ERROR_INVALID;
    return lr_version() == LR_VERSION && lr_op_find("ssd") && refused ? 0 : 1;
}
