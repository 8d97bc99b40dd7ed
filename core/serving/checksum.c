/* XXH64, as Yann Collet's specification of xxHash defines it, on a little-endian host. */
#include "core/serving/checksum.h"

#include <string.h>

static const uint64_t P1 = 0x9e3779b185ebca87;
static const uint64_t P2 = 0xc2b2ae3d27d4eb4f;
static const uint64_t P3 = 0x165667b19e3779f9;
static const uint64_t P4 = 0x85ebca77c2b2ae63;
static const uint64_t P5 = 0x27d4eb2f165667c5;

static uint64_t rotated(uint64_t x, int bits) {
    return x << bits | x >> (64 - bits);
}

static uint64_t take(const unsigned char **from, size_t bytes) {
    uint64_t word = 0;
    memcpy(&word, *from, bytes);
    *from += bytes;
    return word;
}

static uint64_t absorb(uint64_t lane, uint64_t word) {
    return rotated(lane + word * P2, 31) * P1;
}

/* Takes all the whole stripes of 32 bytes, in four independent lanes. */
static uint64_t sum_stripes(const unsigned char **from, uint64_t stripes) {
    static const int turns[] = {1, 7, 12, 18};
    uint64_t lanes[] = {P1 + P2, P2, 0, -P1};
    for (; stripes; stripes--)
        for (int i = 0; i < 4; i++)
            lanes[i] = absorb(lanes[i], take(from, 8));
    uint64_t sum = 0;
    for (int i = 0; i < 4; i++)
        sum += rotated(lanes[i], turns[i]);
    for (int i = 0; i < 4; i++)
        sum = (sum ^ absorb(0, lanes[i])) * P1 + P4;
    return sum;
}

uint64_t checksum(const void *bytes, uint64_t length) {
    const unsigned char *from = bytes;
    const unsigned char *end = from + length;
    uint64_t sum = length + (length < 32 ? P5 : sum_stripes(&from, length / 32));
    while (end - from >= 8)
        sum = rotated(sum ^ absorb(0, take(&from, 8)), 27) * P1 + P4;
    if (end - from >= 4)
        sum = rotated(sum ^ take(&from, 4) * P1, 23) * P2 + P3;
    while (from < end)
        sum = rotated(sum ^ take(&from, 1) * P5, 11) * P1;
    sum = (sum ^ sum >> 33) * P2;
    sum = (sum ^ sum >> 29) * P3;
    return sum ^ sum >> 32;
}
