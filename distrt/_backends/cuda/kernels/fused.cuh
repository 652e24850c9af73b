// What the kernels of fused groups share. fused.py generates the rest.
//
// The blockDim.x threads that share a row are a part of a warp, a warp, or a whole block. Each takes
// N neighbouring columns at a time.
#pragma once
#include "rows.cuh"

// Sizes and steps count elements. fusion/loops.py describes them.
template <int DIMS, int LOOPS, int POINTERS>
struct Geometry {
    i64 rows, rows_per_part, tiles;
    i64 sizes[DIMS];
    struct {
        i64 start, stop;
    } columns[LOOPS];
    struct {
        i64 offset, column, row[DIMS];
    } steps[POINTERS];
};

// A row's number, as an index in each of its dimensions. Index can hold the number of rows.
template <typename Index, int DIMS>
struct RowIndex {
    Index at[DIMS];

    __device__ __forceinline__ RowIndex(i64 row, const i64 (&sizes)[DIMS]) {
        Index rest = Index(row);
#pragma unroll
        for (int dim = DIMS - 1; dim > 0; --dim) {
            at[dim] = rest % Index(sizes[dim]);
            rest /= Index(sizes[dim]);
        }
        at[0] = rest;
    }

    template <typename Steps>
    __device__ __forceinline__ i64 offset(const Steps& steps) const {
        i64 total = steps.offset;
#pragma unroll
        for (int dim = 0; dim < DIMS; ++dim) total += i64(at[dim]) * steps.row[dim];
        return total;
    }
};

// The N elements from a column on, of which `count` exist. With PACKED, that is all or none, and
// they are adjacent and aligned. The last column is read in the place of those that do not exist,
// since loads under no condition can all be in flight at once.
template <int N, bool PACKED, typename T>
__device__ __forceinline__ Pack<T, N> fetch(const T* row, i64 column, i64 step, i64 count) {
    if constexpr (PACKED) {
        return load_pack<N>(row + column + (count < N ? count - N : 0));
    } else {
        Pack<T, N> pack;
#pragma unroll
        for (int i = 0; i < N; ++i) pack[i] = row[(column + (i < count ? i : count - 1)) * step];
        return pack;
    }
}

template <bool PACKED, typename T, int N>
__device__ __forceinline__ void put(T* row, i64 column, i64 step, i64 count, const Pack<T, N>& pack) {
    if constexpr (PACKED) {
        if (count > 0) store_pack(row + column, pack);
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (i < count) row[(column + i) * step] = pack[i];
        }
    }
}

struct Min {
    __device__ __forceinline__ float operator()(float a, float b) const { return min_or_nan(a, b); }
};
