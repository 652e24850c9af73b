// Softmax, its logarithm and cross-entropy, with their gradients.
#include "rows.cuh"

// The fast exponential's error is far below what half precision has already lost.
template <typename T>
__device__ __forceinline__ float exponential(float x) {
    return sizeof(T) == 2 ? __expf(x) : expf(x);
}

// A row's greatest value, and the sum of the exponentials after subtracting that.
struct Spread {
    float peak, total;
};

// Takes one pass, and leaves the last chunk in `values`. A NaN shows in the total. The peak is
// never minus infinity, so a row of nothing else has a total of zero, which makes its results NaN.
template <typename T, typename R>
__device__ __forceinline__ Spread spread_of(const R& row, const T* x, typename R::Values& values) {
    float peak = -3.402823466e+38f, total = 0;
    for (int chunk = 0; chunk < row.chunks; ++chunk) {
        row.load(values, x, chunk, -infinity());
        const float before = peak;
        row.each([&](int i) { peak = fmaxf(peak, values[i]); });
        float sum = 0;
        row.each([&](int i) { sum += exponential<T>(values[i] - peak); });
        total = total * exponential<T>(before - peak) + sum;
    }
    const float greatest = row_reduce(peak, Max());
    return {greatest, row_sum(total * exponential<T>(peak - greatest))};
}

template <typename T, typename R, bool LOG>
__global__ void __launch_bounds__(MAX_THREADS)
softmax(T* __restrict__ out, const T* __restrict__ x, i64 rows, int width) {
    const R row(own_row(rows), width);
    typename R::Values values;
    const Spread spread = spread_of(row, x + row.start, values);
    const float scale = LOG ? logf(spread.total) : 1 / spread.total;
    for (int chunk = 0; chunk < row.chunks; ++chunk) {
        row.reload(values, x + row.start, chunk, 0);
        row.store(out + row.start, chunk, [&](int i) {
            const float shifted = values[i] - spread.peak;
            return LOG ? shifted - scale : exponential<T>(shifted) * scale;
        });
    }
}

// `y` is the result of the forward kernel.
template <typename T, typename R, bool LOG>
__global__ void __launch_bounds__(MAX_THREADS)
softmax_backward(T* __restrict__ out, const T* __restrict__ grad, const T* __restrict__ y, i64 rows,
                 int width) {
    const R row(own_row(rows), width);
    typename R::Values grads, values;
    float total = 0;
    for (int chunk = 0; chunk < row.chunks; ++chunk) {
        row.load(grads, grad + row.start, chunk, 0);
        if (!LOG) row.load(values, y + row.start, chunk, 0);
        float sum = 0;
        row.each([&](int i) { sum += LOG ? grads[i] : grads[i] * values[i]; });
        total += sum;
    }
    total = row_sum(total);
    for (int chunk = 0; chunk < row.chunks; ++chunk) {
        row.reload(grads, grad + row.start, chunk, 0);
        if (LOG || row.chunks > 1) row.load(values, y + row.start, chunk, 0);
        row.store(out + row.start, chunk, [&](int i) {
            if (LOG) return grads[i] - exponential<T>(values[i]) * total;
            return (grads[i] - total) * values[i];
        });
    }
}

// The settings that turn labels into target distributions. See _ops/losses/logits.py.
struct Target {
    // The class weights, or null.
    const float* weight;
    // The ignored label, the class of the shard's first column, and the number of all classes.
    i64 ignored, first, classes;
    // The part of the target that label smoothing spreads over all classes.
    float smoothing;
};

// One sample's target, which is zero everywhere if the sample is ignored.
struct Sample {
    bool counts;
    // The label's column, or -1 if the sample is ignored or the shard does not have that class.
    int column;
    // The target is `smoothed` in every column, and `at_label` more at the label.
    float at_label, smoothed, mass;

    __device__ __forceinline__ Sample(const Target& target, i64 label, int width) {
        counts = label != target.ignored && label >= 0 && label < target.classes;
        const i64 offset = label - target.first;
        column = counts && offset >= 0 && offset < width ? int(offset) : -1;
        at_label = counts ? (1 - target.smoothing) * (target.weight ? target.weight[label] : 1) : 0;
        smoothed = counts ? target.smoothing / float(target.classes) : 0;
        mass = counts ? at_label + target.smoothing : 0;
    }
};

// The sum of target * (peak - x) over the row. All threads call it, and the first gets the result.
template <typename T, typename R>
__device__ __forceinline__ float distance_of(const R& row, const T* x, typename R::Values& values,
                                             float peak, const Sample& sample, bool smooths) {
    float distance = 0;
    if (threadIdx.x == 0 && sample.column >= 0) {
        distance = sample.at_label * (peak - to_float(x[sample.column]));
    }
    if (!smooths) return distance;
    float sum = 0;
    for (int chunk = 0; chunk < row.chunks; ++chunk) {
        row.reload(values, x, chunk, 0);
        row.each([&](int i) {
            if (row.has(chunk, i)) sum += (peak - values[i]) * sample.smoothed;
        });
    }
    sum = row_sum(sum);
    return sample.counts ? distance + sum : 0;
}

// Writes one chunk of a row's gradient, from the logits in `values`.
template <typename T, typename R>
__device__ __forceinline__ void store_gradient(const R& row, T* out, int chunk,
                                               const typename R::Values& values, Spread spread,
                                               const Sample& sample, float incoming) {
    const float factor = incoming * sample.mass / spread.total;
    const float smoothed = incoming * sample.smoothed, at_label = incoming * sample.at_label;
    row.store(out, chunk, [&](int i) {
        const float result = exponential<T>(values[i] - spread.peak) * factor - smoothed;
        return row.column(chunk, i) == sample.column ? result - at_label : result;
    });
}

// With GRADIENT, each row of `x` is overwritten by the gradient of its loss.
template <typename T, typename R, bool GRADIENT>
__global__ void __launch_bounds__(MAX_THREADS)
cross_entropy(float* __restrict__ losses, float* __restrict__ peaks, float* __restrict__ totals,
              T* x, const i64* __restrict__ labels, const float* __restrict__ weight, i64 ignored,
              i64 first, i64 classes, float smoothing, i64 rows, int width) {
    const i64 number = own_row(rows);
    const R row(number, width);
    const Sample sample({weight, ignored, first, classes, smoothing}, labels[number], width);
    typename R::Values values;
    const Spread spread = spread_of(row, x + row.start, values);
    const float distance =
        distance_of(row, x + row.start, values, spread.peak, sample, smoothing != 0);
    // The rows are overwritten only once every thread has read what it needs of them.
    if (GRADIENT) __syncthreads();
    if (row_group() >= rows) return;
    if (threadIdx.x == 0) {
        losses[number] = sample.counts ? distance + sample.mass * logf(spread.total) : 0;
        peaks[number] = spread.peak;
        totals[number] = spread.total;
    }
    for (int chunk = 0; GRADIENT && chunk < row.chunks; ++chunk) {
        row.reload(values, x + row.start, chunk, 0);
        store_gradient(row, x + row.start, chunk, values, spread, sample, 1.f);
    }
}

// For a shard that has one block of the classes.
template <typename T, typename R>
__global__ void __launch_bounds__(MAX_THREADS)
cross_entropy_blocks(float* __restrict__ distances, float* __restrict__ peaks,
                     float* __restrict__ totals, float* __restrict__ masses,
                     const T* __restrict__ x, const i64* __restrict__ labels,
                     const float* __restrict__ weight, i64 ignored, i64 first, i64 classes,
                     float smoothing, i64 rows, int width) {
    const i64 number = own_row(rows);
    const R row(number, width);
    const Sample sample({weight, ignored, first, classes, smoothing}, labels[number], width);
    typename R::Values values;
    const Spread spread = spread_of(row, x + row.start, values);
    const float distance =
        distance_of(row, x + row.start, values, spread.peak, sample, smoothing != 0);
    if (threadIdx.x != 0) return;
    distances[number] = distance;
    peaks[number] = spread.peak;
    totals[number] = spread.total;
    masses[number] = sample.smoothed * float(width) + (sample.column >= 0 ? sample.at_label : 0);
}

// `grad_step` is 0 if all samples share one gradient, and otherwise 1.
template <typename T, typename R>
__global__ void __launch_bounds__(MAX_THREADS)
cross_entropy_backward(T* __restrict__ out, const float* __restrict__ grad, int grad_step,
                       const float* __restrict__ peaks, const float* __restrict__ totals,
                       const T* __restrict__ x, const i64* __restrict__ labels,
                       const float* __restrict__ weight, i64 ignored, i64 first, i64 classes,
                       float smoothing, i64 rows, int width) {
    const i64 number = own_row(rows);
    const R row(number, width);
    const Sample sample({weight, ignored, first, classes, smoothing}, labels[number], width);
    const float incoming = sample.counts ? grad[number * grad_step] : 0;
    const Spread spread = {peaks[number], totals[number]};
    typename R::Values values;
    for (int chunk = 0; chunk < row.chunks; ++chunk) {
        row.load(values, x + row.start, chunk, 0);
        store_gradient(row, out + row.start, chunk, values, spread, sample, incoming);
    }
}
