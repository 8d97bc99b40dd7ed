// What the kernels for a few tokens share. A work-group has one team of items or several. A team
// owns TOKENS tokens by DOT_OUTPUTS outputs, and each of its items sums some of the inputs.
#include "backend_opencl/ops/linear.cl"

#define SUMS (TOKENS * DOT_OUTPUTS)
#define SHARES (DOT_ITEMS / LANES)
#define DOT_KERNEL kernel __attribute__((reqd_work_group_size(DOT_ITEMS, 1, 1)))

typedef struct {
    long token;
    int output;
} corner;

INLINE corner find_corner(linear_call c, long first_group, uint team) {
    long group = first_group + (long)get_group_id(0);
    corner first;
    first.token = take_digit(&group, (c.tokens + TOKENS - 1) / TOKENS) * TOKENS;
    first.output =
        (int)((uint)group * (DOT_ITEMS / team) + (uint)get_local_id(0) / team) * DOT_OUTPUTS;
    return first;
}

typedef struct {
    float parts[SUMS][DOT_ITEMS + 1];
    float shares[SUMS][SHARES];
} reduction;

// Adds the items' sums in two levels, and stores them.
INLINE void reduce_and_store(local reduction *r, const float sums[SUMS], linear_call c,
                             corner first, uint team, global void *out, const global void *bias) {
    const int own = (int)get_local_id(0);
    UNROLLED (i, SUMS)
        r->parts[i][own] = sums[i];
    local_barrier();
    if (own < SUMS * SHARES) {
        float share = 0;
        for (int i = 0; i < LANES; i++)
            share += r->parts[own & (SUMS - 1)][(uint)own / SUMS * LANES + i];
        r->shares[own & (SUMS - 1)][(uint)own / SUMS] = share;
    }
    local_barrier();
    const uint member = own & (team - 1);
    if (member < SUMS && first.token + member / DOT_OUTPUTS < c.tokens) {
        float sum = 0;
        for (uint i = 0; i < team / LANES; i++)
            sum += r->shares[member][(own - member) / LANES + i];
        store_sum(out, bias, c, token_start(c.out, c, first.token + member / DOT_OUTPUTS),
                  first.output + member % DOT_OUTPUTS, sum);
    }
    local_barrier();
}
