// Both passes of wkv4 (Peng et al., arXiv:2305.13048). A work-group owns RUN_CHANNELS channels over
// one segment, with a channel to each item.
//
// The running maximum is never accumulated. It is held as the key that set it and that key's age,
// so max = key + age log_decay does not drift, and no key is so large that the decay vanishes
// beside it.
//
// The backward pass recomputes each run from its checkpoint, and goes back through it with the
// gradients of num and den, scaled like the sums that they belong to. Each pass reads its tensors
// once, or twice in a split sequence.
#include "backend_opencl/scan/run_tiles.cl"

#define WKV_PARAMETERS                                                                             \
    const wkv_call given, const global void *k, const global void *v,                              \
        const global void *log_decay, const global void *bonus, global void *state_in,             \
        global void *out, global void *state_out, global void *d_k, global void *d_v,              \
        global void *d_state_in, SLOT_PARAMETERS, global float *workspace, global float *saved,    \
        long first_group

typedef struct {
    float num;
    float den;
    float key;
    float age;
} sums;

// Two weights in the ratio exp(lead), of which the larger is 1.
typedef struct {
    float past;
    float now;
} weights;

INLINE sums empty_sums(void) {
    const sums s = {0, 0, -INFINITY, 0};
    return s;
}

INLINE weights weigh(float lead) {
    const float smaller = exponential(-fabs(lead));
    const weights w = {lead < 0 ? smaller : 1.0f, lead < 0 ? 1.0f : smaller};
    return w;
}

// Advances the sums over the `tokens` that follow, whose own sums are `later`.
INLINE weights merge(sums *s, sums later, float tokens, float decay) {
    const float age = s->age + tokens;
    const float lead = fma(age - later.age, decay, s->key - later.key);
    const weights w = weigh(lead);
    s->num = fma(w.past, s->num, w.now * later.num);
    s->den = fma(w.past, s->den, w.now * later.den);
    s->key = lead < 0 ? later.key : s->key;
    s->age = lead < 0 ? later.age : age;
    return w;
}

INLINE weights take_token(sums *s, float key, float value, float decay) {
    const sums token = {value, 1, key, 0};
    return merge(s, token, 1, decay);
}

// Returns the weights that num and the token's own v have in its output.
INLINE weights shares(sums s, float key, float decay, float own_bonus) {
    weights w = weigh(fma(s.age, decay, s.key - key) - own_bonus);
    const float scale = reciprocal(fma(w.past, s.den, w.now));
    w.past *= scale;
    w.now *= scale;
    return w;
}

// Rounds the maximum to a float, and returns the factor on num and den that makes up for it.
// docs/ops.md says how den is kept in range.
INLINE float round_max(sums s, float decay, float *max) {
    const float log_den = log(fabs(s.den));
    const float rounded = s.key + fma(s.age, decay, fabs(log_den) > 20 ? log_den : 0.0f);
    const float rest = fmin(fmax(fma(s.age, decay, s.key - rounded), -40 - log_den), 40 - log_den);
    *max = s.age != 0 ? rounded : s.den == 0 ? 0.0f : s.key;
    return s.age != 0 ? exp(rest) : 1.0f;
}

INLINE group_task find_group_task(wkv_call c, const global void *workspace, long first_group) {
    long id = first_group + (long)get_group_id(0);
    const int channel = (int)take_digit(&id, c.slices) * RUN_CHANNELS;
    return make_group_task(c.segments, workspace, id, channel, c.channels - channel);
}

// Loads entry `index` of an array [entries][WKV_STATE_FLOATS][channels]. An item without a channel
// reads the last channel's.
INLINE sums load_sums(const global float *array, long index, wkv_call c, group_task t) {
    const long pitch = c.channels;
    array += index * WKV_STATE_FLOATS * pitch + t.channel + min(OWN, t.channels - 1);
    const sums s = {array[0], array[pitch], array[2 * pitch], array[3 * pitch]};
    return s;
}

INLINE void store_sums(global float *array, long index, wkv_call c, group_task t, sums s) {
    const long pitch = c.channels;
    array += index * WKV_STATE_FLOATS * pitch + t.channel + OWN;
    if (OWN < t.channels) {
        array[0] = s.num;
        array[pitch] = s.den;
        array[2 * pitch] = s.key;
        array[3 * pitch] = s.age;
    }
}

// Returns a sequence's row of a pool [slots, 3, channels], at this item's channel.
INLINE state_view own_rows(global void *data, layout pool, slot_list slots, layout slots_layout,
                           group_task t) {
    state_view view = in_pool(data, pool, slots, slots_layout, t.segment.sequence, 0);
    view.at += (t.channel + OWN) * pool.strides[2];
    view.key_stride = pool.strides[1];
    view.dtype = OWN < t.channels ? view.dtype : 0;
    return view;
}

INLINE float load_row(state_view view, int row) {
    return view.dtype ? load_float(view.data, view.dtype, view.at + row * view.key_stride) : 0.0f;
}

INLINE void store_rows(state_view view, float num, float den, float max) {
    ROLLED (row, view.dtype ? 3 : 0)
        store_float(view.data, view.dtype, view.at + row * view.key_stride,
                    row == 0   ? num
                    : row == 1 ? den
                               : max);
}

INLINE sums load_state(wkv_call c, group_task t, global void *pool, slot_list slots) {
    const state_view view = own_rows(pool, c.state_in, slots, c.segments.sequences.slots_in, t);
    sums s = {load_row(view, 0), load_row(view, 1), load_row(view, 2), 0};
    s.num = s.den == 0 ? 0.0f : s.num;
    s.key = s.den == 0 ? -INFINITY : s.key;
    return s;
}

INLINE sums merge_earlier(wkv_call c, group_task t, const global float *workspace, float decay) {
    const long first =
        first_number(c.segments.sequences, workspace, t.segment.sequence) / c.segments.length;
    const long end = boundary_after(c.segments, t.segment);
    sums s = empty_sums();
    sums next = load_sums(workspace + c.boundaries, first, c, t);
    for (long boundary = first + 1; boundary <= end; boundary++) {
        const sums summary = next;
        next = load_sums(workspace + c.boundaries, min(boundary, end - 1), c, t);
        merge(&s, summary, (float)c.segments.length, decay);
    }
    return s;
}

// Past the end of the sequence k is -inf, which changes nothing but the age.
INLINE run own_keys(const local float *tile, int tokens) {
    run keys = own_run(tile);
    UNROLLED (i, RUN)
        keys.at[i] = i < tokens ? keys.at[i] : -INFINITY;
    return keys;
}

SCAN_KERNEL void wkv_forward(WKV_PARAMETERS) {
    UNIFORM(wkv_call, c, given);
    local float tiles[3][TILE_FLOATS] ROWS;
    const group_task t = find_group_task(c, workspace, first_group);
    if (!takes_part(t.segment, c.second_pass, c.in_place))
        return;
    const bool is_scanned = is_scanned_now(t.segment, c.second_pass, c.in_place);
    const bool emits = is_scanned && c.out.dtype;
    const float decay = finite_decay(load_parameter(log_decay, c.log_decay, t));
    const float own_bonus = load_parameter(bonus, c.bonus, t);
    sums s = empty_sums();
    if (t.segment.first)
        s = load_state(c, t, state_in, SLOTS_IN);
    else if (is_scanned)
        s = merge_earlier(c, t, workspace, decay);

    for (int index = 0; index < t.runs; index++) {
        const pending_load k_load = request(tiles[0], k, ACT, share_of(c.k, t, index));
        const pending_load v_load = request(tiles[1], v, ACT, share_of(c.v, t, index));
        if (is_scanned && c.checkpoints >= 0 && (index || !t.segment.first))
            store_sums(saved + c.checkpoints, checkpoint_of(t, index), c, t, s);
        commit_load(tiles[0], k_load, ACT);
        commit_load(tiles[1], v_load, ACT);
        local_barrier();

        const run keys = own_keys(tiles[0], tokens_in(t, index));
        run values = own_run(tiles[1]);
        UNROLLED (i, RUN) {
            const weights w = shares(s, keys.at[i], decay, own_bonus);
            const float mixed = fma(w.past, s.num, w.now * values.at[i]);
            take_token(&s, keys.at[i], values.at[i], decay);
            values.at[i] = mixed;
        }
        s.age -= (float)(RUN - tokens_in(t, index));
        write_line(tiles[2] + OWN * LINE_PITCH, values);
        local_barrier();
        if (emits)
            flush(out, c.out, t, index, tiles[2]);
    }

    if (t.segment.last) {
        float max;
        const float factor = round_max(s, decay, &max);
        store_rows(own_rows(state_out, c.state_out, SLOTS_OUT, c.segments.sequences.slots_out, t),
                   factor * s.num, factor * s.den, max);
    } else if (!c.second_pass) {
        store_sums(workspace + c.boundaries, boundary_after(c.segments, t.segment), c, t, s);
    }
    local_barrier();
}

// What the backward step needs to know of each token.
typedef struct {
    run past; // the weights of its step
    run now;
    run num; // before it
    run den;
    run d_num; // what its output adds to num's gradient
    run out;
    run d_v; // through its output
} trace;

INLINE void trace_run(trace *r, sums *s, run keys, run values, run d_out, float decay,
                      float own_bonus) {
    UNROLLED (i, RUN) {
        const weights read = shares(*s, keys.at[i], decay, own_bonus);
        r->num.at[i] = s->num;
        r->den.at[i] = s->den;
        r->d_num.at[i] = d_out.at[i] * read.past;
        r->out.at[i] = fma(read.past, s->num, read.now * values.at[i]);
        r->d_v.at[i] = d_out.at[i] * read.now;
        const weights write = take_token(s, keys.at[i], values.at[i], decay);
        r->past.at[i] = write.past;
        r->now.at[i] = write.now;
    }
}

// The first pass is the split reduction, which finds only the gradients that a segment's own tokens
// send to the boundary before it.
SCAN_KERNEL void wkv_backward(WKV_PARAMETERS) {
    UNIFORM(wkv_call, c, given);
    local float tiles[3][TILE_FLOATS] ROWS;
    const group_task t = find_group_task(c, workspace, first_group);
    const bool works = t.segment.exists && (c.second_pass || !t.segment.first);
    const float decay = finite_decay(load_parameter(log_decay, c.log_decay, t));
    const float own_bonus = load_parameter(bonus, c.bonus, t);
    sums d = {0, 0, 0, 0}; // the gradients of num and den
    float factor = 1;      // the factor on gradients that cross the whole segment
    if (works && t.segment.last) {
        const state_view from =
            own_rows(state_out, c.state_out, SLOTS_OUT, c.segments.sequences.slots_out, t);
        d.num = load_row(from, 0);
        d.den = load_row(from, 1);
    } else if (works && c.second_pass) {
        d = load_sums(workspace + c.boundaries, boundary_after(c.segments, t.segment), c, t);
    }

    float d_log_decay = 0;
    float d_bonus = 0;
    for (int index = works ? t.runs - 1 : -1; index >= 0; index--) {
        const int tokens = tokens_in(t, index);
        const pending_load k_load = request(tiles[0], k, ACT, share_of(c.k, t, index));
        const pending_load v_load = request(tiles[1], v, ACT, share_of(c.v, t, index));
        sums s;
        if (index || !t.segment.first)
            s = load_sums(saved + c.checkpoints, checkpoint_of(t, index), c, t);
        else
            s = load_state(c, t, state_in, SLOTS_IN);
        fetch_gradient(tiles[2], out, c.out, t, index);
        commit_load(tiles[0], k_load, ACT);
        commit_load(tiles[1], v_load, ACT);
        local_barrier();

        trace r;
        trace_run(&r, &s, own_keys(tiles[0], tokens), own_run(tiles[1]), own_run(tiles[2]), decay,
                  own_bonus);
        if (t.segment.last && index + 1 == t.runs) {
            float max;
            s.age -= (float)(RUN - tokens);
            const float rounding = round_max(s, decay, &max);
            d.num *= rounding;
            d.den *= rounding;
        }

        run values = own_run(tiles[1]);
        run keys;
        float run_log_decay = 0;
        float run_bonus = 0;
        UNROLLED (back, RUN) {
            const int i = RUN - 1 - back;
            const float through_bonus = r.d_v.at[i] * (values.at[i] - r.out.at[i]);
            keys.at[i] = fma(r.now.at[i], fma(d.num, values.at[i], d.den), through_bonus);
            values.at[i] = fma(r.now.at[i], d.num, r.d_v.at[i]);
            run_log_decay +=
                i < tokens ? r.past.at[i] * fma(d.num, r.num.at[i], d.den * r.den.at[i]) : 0.0f;
            run_bonus += through_bonus;
            d.num = fma(r.past.at[i], d.num, r.d_num.at[i]);
            d.den = fma(r.past.at[i], d.den, -r.d_num.at[i] * r.out.at[i]);
            factor *= r.past.at[i];
        }
        d_log_decay += run_log_decay;
        d_bonus += run_bonus;
        write_line(tiles[0] + OWN * LINE_PITCH, keys);
        write_line(tiles[1] + OWN * LINE_PITCH, values);
        local_barrier();
        if (c.second_pass) {
            flush(d_k, c.d_k, t, index, tiles[0]);
            flush(d_v, c.d_v, t, index, tiles[1]);
        }
        local_barrier();
    }

    const sums summary = {d.num, d.den, factor, factor};
    if (works && !c.second_pass)
        store_sums(workspace + c.boundaries, boundary_after(c.segments, t.segment) - 1, c, t,
                   summary);
    if (works && t.segment.first) {
        const sums s = load_state(c, t, state_in, SLOTS_IN);
        store_rows(own_rows(d_state_in, c.d_state_in, SLOTS_IN, c.segments.sequences.slots_in, t),
                   d.num, d.den, fma(s.num, d.num, s.den * d.den));
    }
    if (OWN < t.channels) {
        global float *partial = workspace + c.parameters + 2 * t.id * c.channels + t.channel + OWN;
        partial[0] = d_log_decay;
        partial[c.channels] = d_bonus;
    }
    local_barrier();
}
