// What attention does between its matrix products. One warp takes one query's row of scores.
#include "common.cuh"

constexpr int ROWS_PER_BLOCK = 4;

// The first query of each matrix sees `horizon` keys, and each later one a key more.
__device__ inline i64 visible_keys(i64 row, i64 queries, i64 keys, i64 horizon) {
    const i64 seen = horizon + row % queries;
    return seen < keys ? seen : keys;
}

__device__ inline float sum_of_powers(const float* scores, i64 visible, float shift) {
    float total = 0;
    for (i64 i = threadIdx.x % WARP; i < visible; i += WARP) total += expf(scores[i] - shift);
    return warp_sum(total);
}

// Dividing by this gives weights of zero to a query that sees no key.
__device__ inline float one_if_zero(float total) { return total == 0 ? 1.0f : total; }

// Overwrites the scores with the weights that dropout leaves. `keep` is null without dropout.
// `totals` is null, or gets each query's sum of exp(score - logsumexp).
__global__ void attention_weights(float* scores, float* logsumexp, float* totals, const bool* keep,
                                  i64 rows, i64 queries, i64 keys, i64 horizon, float keep_scale) {
    const i64 row = i64(blockIdx.x) * ROWS_PER_BLOCK + threadIdx.x / WARP;
    if (row >= rows) return;
    const int lane = threadIdx.x % WARP;
    const i64 visible = visible_keys(row, queries, keys, horizon);
    scores += row * keys;

    float peak = -infinity();
    for (i64 i = lane; i < visible; i += WARP) peak = max_or_nan(peak, scores[i]);
    peak = warp_max(peak);
    if (peak == -infinity()) peak = 0;
    const float total = sum_of_powers(scores, visible, peak);
    const float normalizer = keep_scale / one_if_zero(total);
    for (i64 i = lane; i < keys; i += WARP) {
        const bool counts = i < visible && (!keep || keep[row * keys + i]);
        scores[i] = counts ? expf(scores[i] - peak) * normalizer : 0.0f;
    }
    if (lane != 0) return;
    logsumexp[row] = peak + logf(one_if_zero(total));
    if (totals) totals[row] = total * expf(peak - logsumexp[row]);
}

// Does the same to the scores, and turns `grads` from the gradient of the weights that dropout
// leaves into that of the scores. `products` is null unless these keys are a block of all keys. It
// then has the dot product of each query's output and its gradient, which depends on all of them.
__global__ void attention_gradients(float* scores, float* grads, const float* logsumexp,
                                    const float* products, const bool* keep, i64 rows, i64 queries,
                                    i64 keys, i64 horizon, float keep_scale) {
    const i64 row = i64(blockIdx.x) * ROWS_PER_BLOCK + threadIdx.x / WARP;
    if (row >= rows) return;
    const int lane = threadIdx.x % WARP;
    const i64 visible = visible_keys(row, queries, keys, horizon);
    scores += row * keys;
    grads += row * keys;

    const float shift = logsumexp[row];
    float normalizer = 1, expected = 0;
    if (products) {
        expected = products[row];
    } else {
        // The sum is not one where a mask of huge numbers has left the logsumexp rounded.
        normalizer = 1 / one_if_zero(sum_of_powers(scores, visible, shift));
        for (i64 i = lane; i < visible; i += WARP) {
            if (!keep || keep[row * keys + i]) expected += expf(scores[i] - shift) * grads[i];
        }
        expected = warp_sum(expected) * normalizer * keep_scale;
    }
    for (i64 i = lane; i < keys; i += WARP) {
        if (i >= visible) {
            scores[i] = grads[i] = 0;
            continue;
        }
        const float weight = expf(scores[i] - shift) * normalizer;
        const float kept = !keep || keep[row * keys + i] ? keep_scale : 0.0f;
        grads[i] = weight * (grads[i] * kept - expected);
        scores[i] = weight * kept;
    }
}

// Eight bools at a time as zeros and ones, which is how cuDNN takes a dropout mask.
template <typename T>
__global__ void widen_mask(T* out, const u8* keep, i64 packs) {
    const i64 pack = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (pack >= packs) return;
    const auto flags = load_pack<8>(keep + pack * 8);
    Pack<T, 8> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = from_float<T>(flags[i] ? 1.0f : 0.0f);
    store_pack(out + pack * 8, values);
}

// cuDNN gets only moderate biases, because infinite or huge ones can make it give NaN. A finite
// mask is raised to at least this, and a hidden key gets almost twice this.
template <typename Bias>
constexpr float LOWEST_BIAS = -131072.0f;
template <>
constexpr float LOWEST_BIAS<f16> = -32768.0f;
// A row of the mask whose greatest value is further than this from zero is shifted to zero.
constexpr float LARGEST_UNSHIFTED = 32.0f;
// Adding a number of this size in float32 rounds an ordinary score away.
constexpr float ABSORBING = 16777216.0f;

template <typename Mask>
__device__ inline float to_addend(Mask value) {
    return to_float(value);
}
__device__ inline float to_addend(bool value) { return value ? 0.0f : -infinity(); }

template <typename Bias>
__device__ inline Bias to_bias(float addend, float shift) {
    if (addend == -infinity()) return from_float<Bias>(1.875f * LOWEST_BIAS<Bias>);
    return from_float<Bias>(max_or_nan(addend - shift, LOWEST_BIAS<Bias>));
}

// Turns a mask into a bias of the same shape. Each matrix of the mask has a row for each query, or
// with `is_shared` one row for all `queries`. `facts` is five arrays of `rows` values, and `reach`
// is one: `_Bias` in tuned/attention.py says what they hold.
template <typename Bias, typename Mask>
__global__ void attention_bias(Bias* bias, float* facts, int* reach, const Mask* mask, i64 rows,
                               i64 queries, i64 keys, i64 horizon, bool is_shared) {
    const i64 row = i64(blockIdx.x) * ROWS_PER_BLOCK + threadIdx.x / WARP;
    if (row >= rows) return;
    const int lane = threadIdx.x % WARP;
    const i64 visible = visible_keys(row, queries, keys, horizon);
    const i64 start = (is_shared ? row / queries : row) * keys;
    mask += start;
    bias += start;

    float peak = -infinity();
    for (i64 i = lane; i < visible; i += WARP) peak = max_or_nan(peak, to_addend(mask[i]));
    peak = warp_max(peak);
    const bool sees = peak != -infinity(), absorbs = sees && fabsf(peak) >= ABSORBING;
    if (!sees) peak = 0;
    const float shift = !is_shared && fabsf(peak) > LARGEST_UNSHIFTED ? peak : 0.0f;
    const float base = to_float(to_bias<Bias>(peak, shift));

    float total = 0;
    int needed = 1;
    for (i64 i = lane; i < visible; i += WARP) {
        const float below_base = to_float(to_bias<Bias>(to_addend(mask[i]), shift)) - base;
        if (absorbs) total += expf(below_base);
        if (!(below_base < LOWEST_BIAS<Bias> / 2)) needed = i + 1;
    }
    total = warp_sum(total);
    needed = warp_max(needed);
    if (!is_shared || row % queries == 0) {
        for (i64 i = lane; i < keys; i += WARP) {
            const bool is_read = is_shared || i < visible;
            bias[i] = to_bias<Bias>(is_read ? to_addend(mask[i]) : -infinity(), shift);
        }
    }
    if (lane == 0) {
        facts[row] = peak;
        facts[rows + row] = base;
        facts[2 * rows + row] = absorbs ? base + logf(total) : base;
        facts[3 * rows + row] = sees;
        facts[4 * rows + row] = sees && !absorbs;
        reach[row] = needed;
    }
}
