// A skewed run is a run of 16-bit elements that does not start on a 16-byte boundary, as in packed
// sequences and in rows of odd length. cp.async needs alignment, so it copies the three pieces
// around the run, and the reader shifts the run into place. The first piece must not start before
// the tensor does.
#ifndef BACKEND_CUDA_SCAN_SKEWED_CUH
#define BACKEND_CUDA_SCAN_SKEWED_CUH

#include "backend_cuda/primitives/cp_async.cuh"
#include "backend_cuda/scan/scan.h"

struct SkewedRun {
    static constexpr int WORDS = RUN / 2;
    static constexpr int PIECES = WORDS * 4 / PIECE + 1;
    uint4 pieces[PIECES];

    static DEVICE int skew_of(const char *start) {
        return int(reinterpret_cast<uintptr_t>(start) % PIECE);
    }

    // Starts copying one of the pieces, with zeros after the run's `tokens`.
    DEVICE void request(int piece, const char *start, int skew, int tokens) {
        const int offset = piece * PIECE - skew;
        const int present = tokens ? min(max(2 * tokens - offset, 0), PIECE) : 0;
        copy_async_from_line<PIECE>(shared_address(pieces + piece), start + offset, present);
    }

    DEVICE void read(int skew, uint4 (&to)[PIECES - 1]) const {
        const uint32_t *from = reinterpret_cast<const uint32_t *>(pieces) + skew / 4;
        uint32_t words[WORDS];
        UNROLLED (i, WORDS)
            words[i] = __funnelshift_r(from[i], from[i + 1], 8 * (skew % 4));
        memcpy(to, words, sizeof words);
    }
};

#endif
