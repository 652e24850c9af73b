// Layer norm and RMS norm, which is layer norm with a mean of zero. The rows are never ragged, so
// a parameter's packs line up with theirs.
#include "rows.cuh"

template <typename W, typename R>
__device__ __forceinline__ void load_parameter(const R& row, typename R::Values& values,
                                               const W* parameter, int chunk, float otherwise) {
    if (parameter) {
        row.load(values, parameter, chunk, otherwise);
    } else {
        row.each([&](int i) { values[i] = otherwise; });
    }
}

// `weight` and `bias` may be null. Without `means` it is an RMS norm.
template <typename T, typename W, typename R>
__global__ void __launch_bounds__(MAX_THREADS)
normalize(T* __restrict__ out, float* __restrict__ means, float* __restrict__ rstds,
          const T* __restrict__ x, const W* __restrict__ weight, const W* __restrict__ bias,
          float eps, i64 rows, int width) {
    const i64 sample = own_row(rows);
    const R row(sample, width);
    typename R::Values values, parameter;
    float mean = 0, squares = 0;
    if (means) {
        for (int chunk = 0; chunk < row.chunks; ++chunk) {
            row.load(values, x + row.start, chunk, 0);
            float sum = 0;
            row.each([&](int i) { sum += values[i]; });
            mean += sum;
        }
        mean = row_sum(mean) / width;
    }
    for (int chunk = 0; chunk < row.chunks; ++chunk) {
        if (!means || row.chunks > 1) row.load(values, x + row.start, chunk, 0);
        float sum = 0;
        row.each([&](int i) {
            const float deviation = row.has(chunk, i) ? values[i] - mean : 0;
            sum += deviation * deviation;
        });
        squares += sum;
    }
    const float rstd = 1 / sqrtf(row_sum(squares) / width + eps);
    if (threadIdx.x == 0) {
        if (means) means[sample] = mean;
        rstds[sample] = rstd;
    }
    for (int chunk = 0; chunk < row.chunks; ++chunk) {
        row.reload(values, x + row.start, chunk, 0);
        load_parameter(row, parameter, weight, chunk, 1);
        row.each([&](int i) { values[i] = (values[i] - mean) * rstd * parameter[i]; });
        load_parameter(row, parameter, bias, chunk, 0);
        row.store(out + row.start, chunk, [&](int i) { return values[i] + parameter[i]; });
    }
}

// Each of `groups` sets of whole warps takes every `groups`-th row. If AFFINE, it leaves what those
// add to the gradients of the weight and the bias in its part of `partials`, of (groups, 2, width).
template <typename T, typename W, typename R, bool AFFINE>
__global__ void __launch_bounds__(MAX_THREADS)
normalize_backward(T* __restrict__ out, float* partials, const T* __restrict__ grad,
                   const T* __restrict__ x, const W* __restrict__ weight,
                   const float* __restrict__ means, const float* __restrict__ rstds, i64 groups,
                   i64 rows, int width) {
    const i64 group = row_group();
    if (group >= groups) return;
    typename R::Values grads, normals, weights, of_weight, of_bias;
    for (i64 sample = group; sample < rows; sample += groups) {
        const R row(sample, width);
        const float mean = means ? means[sample] : 0, rstd = rstds[sample];
        const auto load = [&](int chunk) {
            row.load(grads, grad + row.start, chunk, 0);
            row.load(normals, x + row.start, chunk, mean);
            row.each([&](int i) { normals[i] = (normals[i] - mean) * rstd; });
        };
        const auto scale = [&](int chunk) {
            load_parameter(row, weights, weight, chunk, 1);
            row.each([&](int i) { grads[i] *= weights[i]; });
        };

        float sum = 0, product = 0;
        for (int chunk = 0; chunk < row.chunks; ++chunk) {
            load(chunk);
            if constexpr (AFFINE) {
                // If a row is one chunk, its partial sums stay in registers until the last row.
                float* partial = partials + 2 * group * width;
                if (sample == group) {
                    row.each([&](int i) { of_weight[i] = of_bias[i] = 0; });
                } else {
                    row.reload(of_weight, partial, chunk, 0);
                    row.reload(of_bias, partial + width, chunk, 0);
                }
                row.each([&](int i) {
                    of_weight[i] += grads[i] * normals[i];
                    of_bias[i] += grads[i];
                });
                if (row.chunks > 1 || sample + groups >= rows) {
                    row.store(partial, chunk, [&](int i) { return of_weight[i]; });
                    row.store(partial + width, chunk, [&](int i) { return of_bias[i]; });
                }
            }
            scale(chunk);
            row.each([&](int i) {
                sum += grads[i];
                product += grads[i] * normals[i];
            });
        }

        const float shift = means ? row_sum(sum) / width : 0, slope = row_sum(product) / width;
        for (int chunk = 0; chunk < row.chunks; ++chunk) {
            if (row.chunks > 1) {
                load(chunk);
                scale(chunk);
            }
            row.store(out + row.start, chunk,
                      [&](int i) { return (grads[i] - (normals[i] * slope + shift)) * rstd; });
        }
    }
}

constexpr int PARTIAL_COLUMNS = 16, PARTIAL_SLICES = 32;

// Adds up the groups' partial sums in a fixed order. A block has PARTIAL_COLUMNS by PARTIAL_SLICES
// threads.
__global__ void __launch_bounds__(MAX_THREADS)
add_norm_partials(float* __restrict__ of_weight, float* __restrict__ of_bias,
                const float* __restrict__ partials, int groups, int width) {
    __shared__ float sums[PARTIAL_SLICES][PARTIAL_COLUMNS];
    const int column = blockIdx.x * PARTIAL_COLUMNS + threadIdx.x;
    float sum = 0;
    if (column < 2 * width) {
#pragma unroll 8
        for (int group = threadIdx.y; group < groups; group += PARTIAL_SLICES) {
            sum += partials[i64(group) * 2 * width + column];
        }
    }
    sums[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y != 0 || column >= 2 * width) return;
    for (int slice = 1; slice < PARTIAL_SLICES; ++slice) sum += sums[slice][threadIdx.x];
    if (column < width) {
        of_weight[column] = sum;
    } else {
        of_bias[column - width] = sum;
    }
}
