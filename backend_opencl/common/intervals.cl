// Cuts sequences into the intervals of core/rounds.h. A work-item takes one sequence.
#include "backend_opencl/common/tables.cl"
#include "core/families/intervals.h"

PLAIN_KERNEL void cut_sequences(const cut_call c, TABLE_PARAMETERS, global long *workspace,
                                long first_group) {
    const index_tables tables = READ_TABLES(c.tables);
    const long sequence = first_group * PLAIN_ITEMS + (long)get_global_id(0);
    if (sequence > tables.size.sequences)
        return;
    const int fault = cut_sequence(&tables, sequence, (global interval *)(workspace + c.intervals),
                                   c.rounds, c.drafts_first);
    if (fault)
        record_fault(faults, sequence, fault);
}
