// Batch norm on a matrix with one row per pixel and one column per channel.
//
// A block takes LANES * V neighbouring channels (blockIdx.x) and one group of the rows (blockIdx.y).
// A first kernel leaves two sums per group and channel. Every block of the second adds up those of
// its channels in one fixed order, which needs neither atomics nor a launch between the two.
#include "common.cuh"

constexpr int LANES = 8;
// The rows that a block reads at once, and also the most groups.
constexpr int LINES = 64;
constexpr int THREADS = LANES * LINES;

struct Sums {
    double first, second;
};

template <int V>
struct Tile {
    static constexpr int WIDTH = LANES * V;
    int line;
    // The first of the V channels that this thread reads: within the tile, and within a row.
    int offset, channel;
    bool reads;
    // The channel whose totals this thread gets.
    int own;
    bool owns;
    i64 first_row, step;

    __device__ explicit Tile(int channels) {
        line = threadIdx.x / LANES;
        offset = threadIdx.x % LANES * V;
        channel = blockIdx.x * WIDTH + offset;
        reads = channel < channels;
        own = blockIdx.x * WIDTH + threadIdx.x;
        owns = threadIdx.x < WIDTH && own < channels;
        first_row = i64(blockIdx.y) * LINES + line;
        step = i64(gridDim.y) * LINES;
    }
};

// Adds up all lines, for the threads that own a channel. Every thread must call it, once.
template <int V>
__device__ Sums add_lines(Sums (&sums)[V], const Tile<V>& tile) {
    __shared__ Sums of_warp[THREADS / WARP][LANES * V];
#pragma unroll
    for (int i = 0; i < V; ++i) {
        for (int distance = LANES; distance < WARP; distance *= 2) {
            sums[i].first += __shfl_xor_sync(FULL_MASK, sums[i].first, distance);
            sums[i].second += __shfl_xor_sync(FULL_MASK, sums[i].second, distance);
        }
        if (threadIdx.x % WARP < LANES) of_warp[threadIdx.x / WARP][tile.offset + i] = sums[i];
    }
    __syncthreads();
    Sums total = {0, 0};
    for (int warp = 0; tile.owns && warp < THREADS / WARP; ++warp) {
        total.first += of_warp[warp][threadIdx.x].first;
        total.second += of_warp[warp][threadIdx.x].second;
    }
    return total;
}

template <int V>
__device__ Sums add_groups(const Sums* partials, int groups, int channels, const Tile<V>& tile) {
    Sums sums[V] = {};
    if (tile.reads && tile.line < groups) {
#pragma unroll
        for (int i = 0; i < V; ++i) sums[i] = partials[i64(tile.line) * channels + tile.channel + i];
    }
    return add_lines(sums, tile);
}

// The mean and the biased variance, from the sums of deviations from `origin` and of their squares.
__device__ inline Sums moments_of(Sums total, float origin, i64 rows) {
    const double shift = total.first / rows;
    const double variance = total.second / rows - shift * shift;
    return {origin + shift, variance < 0 ? 0 : variance};
}

__device__ inline float inverse_deviation(float variance, float eps) {
    return 1.0f / sqrtf(variance + eps);
}

template <typename T>
__device__ __forceinline__ float rounded(float value) {
    return to_float(from_float<T>(value));
}

// Deviations are taken from the first row. In float32 a thread takes them from its own first row,
// so that neither a large mean nor an outlier in the first row costs precision.
template <typename T, int V>
__global__ void __launch_bounds__(THREADS)
    sum_deviations(Sums* __restrict__ partials, const T* __restrict__ x, i64 rows, int channels) {
    const Tile<V> tile(channels);
    Sums sums[V] = {};
    if (tile.reads && tile.first_row < rows) {
        const auto origin = load_pack<V>(x + tile.channel);
        const auto start = load_pack<V>(x + tile.first_row * channels + tile.channel);
        float linear[V] = {}, squares[V] = {};
        int count = 0;
#pragma unroll 4
        for (i64 row = tile.first_row; row < rows; row += tile.step) {
            const auto values = load_pack<V>(x + row * channels + tile.channel);
            ++count;
#pragma unroll
            for (int i = 0; i < V; ++i) {
                const float deviation = to_float(values[i]) - to_float(start[i]);
                linear[i] += deviation;
                squares[i] += deviation * deviation;
            }
        }
#pragma unroll
        for (int i = 0; i < V; ++i) {
            const double gap = double(to_float(start[i])) - to_float(origin[i]);
            sums[i] = {linear[i] + count * gap, squares[i] + gap * (2.0 * linear[i] + count * gap)};
        }
    }
    const Sums total = add_lines(sums, tile);
    if (tile.owns) partials[i64(blockIdx.y) * channels + tile.own] = total;
}

// A count, a mean and a variance per channel.
template <typename T, int V>
__global__ void __launch_bounds__(THREADS)
    block_moments(double* out, const T* x, const Sums* partials, int groups, i64 rows, int channels) {
    const Tile<V> tile(channels);
    const Sums total = add_groups(partials, groups, channels, tile);
    if (!tile.owns) return;
    const Sums moments = moments_of(total, to_float(x[tile.own]), rows);
    double* row = out + i64(tile.own) * 3;
    row[0] = rows;
    row[1] = moments.first;
    row[2] = moments.second;
}

// With `partials` it writes the mean and the variance, and without them it reads them.
template <typename T, int V, bool ADDS, bool RELU>
__global__ void __launch_bounds__(THREADS)
    normalize(T* __restrict__ out, const T* __restrict__ x, const T* __restrict__ addend,
              const float* weight, const float* bias, float* mean, float* variance,
              const Sums* partials, float eps, i64 rows, int channels) {
    __shared__ float centres[LANES * V], scales[LANES * V], shifts[LANES * V];
    const Tile<V> tile(channels);
    Sums total = {0, 0};
    if (partials) total = add_groups(partials, gridDim.y, channels, tile);
    if (tile.owns) {
        const Sums moments = partials ? moments_of(total, to_float(x[tile.own]), rows)
                                      : Sums{mean[tile.own], variance[tile.own]};
        if (partials && blockIdx.y == 0) {
            mean[tile.own] = moments.first;
            variance[tile.own] = moments.second;
        }
        const float factor = weight ? weight[tile.own] : 1.0f;
        centres[threadIdx.x] = moments.first;
        scales[threadIdx.x] = factor * inverse_deviation(moments.second, eps);
        shifts[threadIdx.x] = bias ? bias[tile.own] : 0.0f;
    }
    __syncthreads();
    if (!tile.reads) return;
#pragma unroll 4
    for (i64 row = tile.first_row; row < rows; row += tile.step) {
        const i64 place = row * channels + tile.channel;
        auto values = load_pack<V>(x + place);
        const auto others = ADDS ? load_pack<V>(addend + place) : values;
#pragma unroll
        for (int i = 0; i < V; ++i) {
            const int c = tile.offset + i;
            float value = (to_float(values[i]) - centres[c]) * scales[c] + shifts[c];
            if (ADDS) value = rounded<T>(value) + to_float(others[i]);
            values[i] = from_float<T>(RELU && value <= 0 ? 0.0f : value);
        }
        store_pack(out + place, values);
    }
}

// The sums of grad * (x - mean) and of grad. With RELU, grad (plus the addend) first goes back
// through the ReLU that gave `y`, and is left in `masked`.
template <typename T, int V, bool ADDS, bool RELU>
__global__ void __launch_bounds__(THREADS, 2)
    sum_gradients(Sums* __restrict__ partials, T* __restrict__ masked, const T* __restrict__ grad,
                  const T* __restrict__ addend, const T* __restrict__ y, const T* __restrict__ x,
                  const float* __restrict__ mean, i64 rows, int channels) {
    const Tile<V> tile(channels);
    Sums sums[V] = {};
    if (tile.reads) {
        float products[V] = {}, plain[V] = {};
#pragma unroll 4
        for (i64 row = tile.first_row; row < rows; row += tile.step) {
            const i64 place = row * channels + tile.channel;
            auto grads = load_pack<V>(grad + place);
            const auto values = load_pack<V>(x + place);
            const auto others = ADDS ? load_pack<V>(addend + place) : values;
            const auto results = RELU ? load_pack<V>(y + place) : values;
#pragma unroll
            for (int i = 0; i < V; ++i) {
                float incoming = to_float(grads[i]);
                if (ADDS) incoming = rounded<T>(incoming + to_float(others[i]));
                if (RELU && to_float(results[i]) <= 0) incoming = 0;
                grads[i] = from_float<T>(incoming);
                products[i] += incoming * (to_float(values[i]) - mean[tile.channel + i]);
                plain[i] += incoming;
            }
            if (RELU) store_pack(masked + place, grads);
        }
#pragma unroll
        for (int i = 0; i < V; ++i) sums[i] = {products[i], plain[i]};
    }
    const Sums total = add_lines(sums, tile);
    if (tile.owns) partials[i64(blockIdx.y) * channels + tile.own] = total;
}

// The gradients of the weight and of the bias, as two rows.
template <int V>
__global__ void __launch_bounds__(THREADS)
    gradient_sums(float* out, const float* variance, const Sums* partials, int groups, float eps,
                  int channels) {
    const Tile<V> tile(channels);
    const Sums total = add_groups(partials, groups, channels, tile);
    if (!tile.owns) return;
    out[tile.own] = total.first * inverse_deviation(variance[tile.own], eps);
    out[channels + tile.own] = total.second;
}

// With `partials` it writes the gradients of the weight and the bias, and without them it reads
// them. `inverse_count` is one over the number of rows on all ranks.
template <typename T, int V>
__global__ void __launch_bounds__(THREADS)
    input_gradient(T* __restrict__ out, const T* __restrict__ grad, const T* __restrict__ x,
                   const float* weight, const float* mean, const float* variance, float* of_weight,
                   float* of_bias, const Sums* partials, float inverse_count, float eps, i64 rows,
                   int channels) {
    __shared__ float centres[LANES * V], slopes[LANES * V], shifts[LANES * V], scales[LANES * V];
    const Tile<V> tile(channels);
    Sums total = {0, 0};
    if (partials) total = add_groups(partials, gridDim.y, channels, tile);
    if (tile.owns) {
        const float inverse = inverse_deviation(variance[tile.own], eps);
        const float products = partials ? float(total.first * inverse) : of_weight[tile.own];
        const float plain = partials ? float(total.second) : of_bias[tile.own];
        if (partials && blockIdx.y == 0) {
            of_weight[tile.own] = products;
            of_bias[tile.own] = plain;
        }
        centres[threadIdx.x] = mean[tile.own];
        slopes[threadIdx.x] = products * inverse * inverse_count;
        shifts[threadIdx.x] = plain * inverse_count;
        scales[threadIdx.x] = weight ? weight[tile.own] * inverse : inverse;
    }
    __syncthreads();
    if (!tile.reads) return;
#pragma unroll 4
    for (i64 row = tile.first_row; row < rows; row += tile.step) {
        const i64 place = row * channels + tile.channel;
        auto grads = load_pack<V>(grad + place);
        const auto values = load_pack<V>(x + place);
#pragma unroll
        for (int i = 0; i < V; ++i) {
            const int c = tile.offset + i;
            const float fitted = (to_float(values[i]) - centres[c]) * slopes[c] + shifts[c];
            grads[i] = from_float<T>((to_float(grads[i]) - fitted) * scales[c]);
        }
        store_pack(out + place, grads);
    }
}

// The kernels below have one thread per channel.

// `blocks` is (count of blocks, channels, 3), as block_moments gives each.
__global__ void merge_moments(float* mean, float* variance, const double* blocks, int count,
                              int channels) {
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel >= channels) return;
    double rows = 0, centre = 0, spread = 0;
    for (i64 i = 0; i < count; ++i) {
        const double* block = blocks + (i * channels + channel) * 3;
        rows += block[0];
        centre += block[0] * block[1];
    }
    rows = rows < 1 ? 1 : rows;
    centre /= rows;
    for (i64 i = 0; i < count; ++i) {
        const double* block = blocks + (i * channels + channel) * 3;
        spread += block[0] * block[2] + block[0] * (block[1] - centre) * (block[1] - centre);
    }
    mean[channel] = centre;
    variance[channel] = spread / rows;
}

__global__ void running_statistics(float* new_mean, float* new_variance, const float* old_mean,
                                   const float* old_variance, const float* mean,
                                   const float* variance, Scalar<float> momentum,
                                   Scalar<float> correction, int channels) {
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel >= channels) return;
    const float moved = momentum.get(), kept = 1 - moved;
    new_mean[channel] = kept * old_mean[channel] + moved * mean[channel];
    new_variance[channel] =
        kept * old_variance[channel] + moved * correction.get() * variance[channel];
}

// cuDNN gives and takes the inverse deviation in place of the variance.
__global__ void to_inverse_deviation(float* out, const float* variance, float eps, int channels) {
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel < channels) out[channel] = inverse_deviation(variance[channel], eps);
}

__global__ void to_variance(float* values, float eps, int channels) {
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (channel >= channels) return;
    const double inverse = values[channel], variance = 1 / (inverse * inverse) - eps;
    values[channel] = variance < 0 ? 0 : variance;
}
