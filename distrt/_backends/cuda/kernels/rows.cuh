// Kernels that work along the rows of dense matrices, which start at multiples of 16 bytes.
//
// The blockDim.x threads that share a row are a part of a warp, a warp, or a whole block. They go
// through it in chunks, of which each thread holds ITEMS packs of N values in registers. A row of
// one chunk is read once, however many passes it takes. tuned/rows.py chooses these sizes.
#pragma once
#include "common.cuh"

constexpr int MAX_THREADS = 512;

// Which row, or set of rows, this thread shares.
__device__ __forceinline__ i64 row_group() { return i64(blockIdx.x) * blockDim.y + threadIdx.y; }

// Spare threads are needed in their warp's shuffles, so they repeat the last row.
__device__ __forceinline__ i64 own_row(i64 rows) {
    return row_group() < rows ? row_group() : rows - 1;
}

template <typename Combine>
__device__ __forceinline__ float row_reduce(float value, Combine combine) {
    if (blockDim.x > WARP) return block_reduce(value, combine);
    for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(FULL_MASK, value, distance));
    }
    return value;
}

__device__ __forceinline__ float row_sum(float value) { return row_reduce(value, Sum()); }

// This thread's part of a row. If RAGGED, the width need not be a multiple of N. The values before
// the first aligned pack and after the last are then "loose", and each thread takes at most one of
// them, with its first chunk.
template <int N, int ITEMS, bool RAGGED>
struct Row {
    static constexpr int PACKED = N * ITEMS;
    // The values that a thread holds. The loose one comes last.
    static constexpr int COUNT = PACKED + RAGGED;
    using Values = float[COUNT];

    // Where the row starts in its matrix.
    i64 start;
    int head, packs, chunks;
    // The column of this thread's loose value, or -1.
    int loose;

    // There must be at least one whole pack, and a thread for each loose value.
    __device__ __forceinline__ Row(i64 row, int width) : start(row * width) {
        head = RAGGED ? int(-start & (N - 1)) : 0;
        packs = (width - head) / N;
        chunks = (packs - 1) / int(blockDim.x * ITEMS) + 1;
        const int thread = threadIdx.x;
        loose = thread < head ? thread : thread + packs * N;
        if (!RAGGED || loose >= width) loose = -1;
    }

    __device__ __forceinline__ int pack(int chunk, int item) const {
        return (chunk * ITEMS + item) * int(blockDim.x) + int(threadIdx.x);
    }

    __device__ __forceinline__ bool has(int chunk, int i) const {
        return i < PACKED ? pack(chunk, i / N) < packs : chunk == 0 && loose >= 0;
    }

    __device__ __forceinline__ int column(int chunk, int i) const {
        return i < PACKED ? head + pack(chunk, i / N) * N + i % N : loose;
    }

    // What lies beyond the row's end becomes `absent`. The last pack is read in its place, since
    // loads under no condition can all be in flight at once.
    template <typename T>
    __device__ __forceinline__ void load(Values& values, const T* row, int chunk,
                                         float absent) const {
        Pack<T, N> loaded[ITEMS];
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            loaded[item] = load_pack<N>(row + head + min(pack(chunk, item), packs - 1) * N);
        }
        if constexpr (RAGGED) {
            const float value = to_float(row[max(loose, 0)]);
            values[PACKED] = has(chunk, PACKED) ? value : absent;
        }
#pragma unroll
        for (int i = 0; i < PACKED; ++i) {
            const float value = to_float(loaded[i / N][i % N]);
            values[i] = has(chunk, i) ? value : absent;
        }
    }

    // For a later pass, in which a row of one chunk is still at hand.
    template <typename T>
    __device__ __forceinline__ void reload(Values& values, const T* row, int chunk,
                                           float absent) const {
        if (chunks > 1) load(values, row, chunk, absent);
    }

    // Writes `result(i)` in the place of each of this thread's values.
    template <typename T, typename Result>
    __device__ __forceinline__ void store(T* row, int chunk, Result result) const {
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            Pack<T, N> rounded;
#pragma unroll
            for (int i = 0; i < N; ++i) rounded[i] = from_float<T>(result(item * N + i));
            if (has(chunk, item * N)) store_pack(row + column(chunk, item * N), rounded);
        }
        if constexpr (RAGGED) {
            if (has(chunk, PACKED)) row[loose] = from_float<T>(result(PACKED));
        }
    }

    template <typename Visit>
    __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) visit(i);
    }
};
