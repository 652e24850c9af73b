// Pools over arrays that lie as (outer, height, width, channels). A thread makes N neighbouring
// channels of one output pixel. No array has 2^31 elements.
#include "precision.cuh"

constexpr int THREADS = 256;

// What each output reads along one dimension: the positions from `starts[output]` to the next
// start, with their weights if the pool has any.
struct Taps {
    const int* starts;
    const int* positions;
    const void* weights;
    u32 inputs, outputs;
};

struct Pool {
    Taps down, across;
};

// One thread's output, and the taps that it reads.
struct Window {
    u32 y, x, packs;
    // In packs: where its channels begin in the input's plane.
    u32 base;
    int first_down, height, first_across, width;

    __device__ __forceinline__ Window(const Pool& pool, u32 packs, u32 index) : packs(packs) {
        const u32 pixel = index / packs, line = pixel / pool.across.outputs;
        x = pixel % pool.across.outputs;
        y = line % pool.down.outputs;
        base = line / pool.down.outputs * pool.down.inputs * pool.across.inputs * packs;
        base += index % packs;
        first_down = pool.down.starts[y];
        height = pool.down.starts[y + 1] - first_down;
        first_across = pool.across.starts[x];
        width = pool.across.starts[x + 1] - first_across;
    }

    // A tap's index in the flattened plane.
    __device__ __forceinline__ u32 pixel(const Pool& pool, int down, int across) const {
        const u32 line = pool.down.positions[first_down + down];
        return line * pool.across.inputs + pool.across.positions[first_across + across];
    }

    template <int N, typename T>
    __device__ __forceinline__ Pack<T, N> load(const T* input, u32 pixel) const {
        return load_pack<N>(input + (base + pixel * packs) * N);
    }
};

template <typename T, int N>
__device__ __forceinline__ void store_rounded(T* out, u32 index, const Wide<T> (&values)[N]) {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = Precision<T>::narrow(values[i]);
    store_pack(out + index * N, pack);
}

// The first of equal maxima wins, and the last NaN.
template <typename T, int N>
__global__ void max_pool(const Pool pool, u32 packs, u32 count, T* __restrict__ out,
                         i64* __restrict__ indices, const T* __restrict__ input) {
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= count) return;
    const Window window(pool, packs, index);
    Wide<T> best[N];
    u32 chosen[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
        best[i] = -infinity();
        chosen[i] = window.pixel(pool, 0, 0);
    }
    for (int down = 0; down < window.height; ++down) {
        for (int across = 0; across < window.width; ++across) {
            const u32 pixel = window.pixel(pool, down, across);
            const Pack<T, N> rivals = window.load<N>(input, pixel);
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const Wide<T> rival = Precision<T>::widen(rivals[i]);
                if (rival > best[i] || rival != rival) {
                    best[i] = rival;
                    chosen[i] = pixel;
                }
            }
        }
    }
    store_rounded<T, N>(out, index, best);
    Pack<i64, N> wide;
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = chosen[i];
    store_pack(indices + index * N, wide);
}

// A pixel's taps are the windows that it is in. It gathers from those that chose it.
template <typename T, int N>
__global__ void max_pool_backward(const Pool pool, u32 packs, u32 count, T* __restrict__ out,
                                  const T* __restrict__ grad, const i64* __restrict__ indices) {
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= count) return;
    const Window window(pool, packs, index);
    const i64 own = window.y * pool.across.outputs + window.x;
    Wide<T> totals[N] = {};
    for (int down = 0; down < window.height; ++down) {
        for (int across = 0; across < window.width; ++across) {
            const u32 pixel = window.pixel(pool, down, across);
            const Pack<i64, N> chosen = window.load<N>(indices, pixel);
            const Pack<T, N> slopes = window.load<N>(grad, pixel);
#pragma unroll
            for (int i = 0; i < N; ++i) {
                if (chosen[i] == own) totals[i] += Precision<T>::widen(slopes[i]);
            }
        }
    }
    store_rounded<T, N>(out, index, totals);
}

// Both directions of an average. The threads along y share out a large window's taps.
template <typename T, int N>
__global__ void weighted_sum(const Pool pool, u32 packs, u32 count, T* __restrict__ out,
                             const T* __restrict__ input) {
    using C = Wide<T>;
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    C totals[N] = {};
    if (index < count) {
        const Window window(pool, packs, index);
        const C* weights_down = static_cast<const C*>(pool.down.weights) + window.first_down;
        const C* weights_across = static_cast<const C*>(pool.across.weights) + window.first_across;
        for (int tap = threadIdx.y; tap < window.height * window.width; tap += blockDim.y) {
            const int down = tap / window.width, across = tap % window.width;
            const C weight = weights_down[down] * weights_across[across];
            const Pack<T, N> values = window.load<N>(input, window.pixel(pool, down, across));
#pragma unroll
            for (int i = 0; i < N; ++i) totals[i] += weight * Precision<T>::widen(values[i]);
        }
    }
    if (blockDim.y > 1) {
        __shared__ C partials[N][THREADS];
#pragma unroll
        for (int i = 0; i < N; ++i) partials[i][threadIdx.y * blockDim.x + threadIdx.x] = totals[i];
        __syncthreads();
        if (threadIdx.y > 0) return;
        for (u32 part = 1; part < blockDim.y; ++part) {
#pragma unroll
            for (int i = 0; i < N; ++i) totals[i] += partials[i][part * blockDim.x + threadIdx.x];
        }
    }
    if (index < count) store_rounded<T, N>(out, index, totals);
}
