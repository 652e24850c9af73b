// Many tensors in one launch. tuned/multi_tensor/tables.py writes what this reads.
#pragma once
#include "common.cuh"

constexpr int CELLS = 480;
constexpr int HEADER = 3;
constexpr int THREADS = 256;
// A thread takes this many neighbours at a time, and a block one chunk of one row.
constexpr int RUN = 4;
constexpr int CHUNK = 8192;

// Rows of HEADER cells and then some pointers, to arrays of one shape. The header's cells are
// (swapped << 32 | first block), the number of elements, and (middle << 32 | inner).
// Seen as (outer, middle, inner), an array whose bit is set in `swapped` lies in memory as
// (outer, inner, middle): that covers channels-last filters and transposed matrices.
struct Table {
    u64 cells[CELLS];
};

// Where some neighbouring elements lie.
struct Run {
    i64 start;
    int length;
    u32 swapped;
    u32 swapped_offsets[RUN];

    template <typename T>
    __device__ __forceinline__ bool is_one_access(const T* array, bool is_swapped) const {
        return !is_swapped && length == RUN && u64(array) % alignof(Pack<T, RUN>) == 0;
    }

    // Elements beyond the end are zero.
    template <typename T>
    __device__ __forceinline__ Pack<T, RUN> load(const T* array, int column) const {
        const bool is_swapped = swapped >> column & 1;
        if (is_one_access(array, is_swapped)) return load_pack<RUN>(array + start);
        Pack<T, RUN> values;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            values[i] = from_float<T>(0.0f);
            if (i < length) values[i] = array[is_swapped ? i64(swapped_offsets[i]) : start + i];
        }
        return values;
    }

    template <typename T>
    __device__ __forceinline__ void store(T* array, int column, const Pack<T, RUN>& values) const {
        const bool is_swapped = swapped >> column & 1;
        if (is_one_access(array, is_swapped)) return store_pack(array + start, values);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            if (i < length) array[is_swapped ? i64(swapped_offsets[i]) : start + i] = values[i];
        }
    }
};

// This block's chunk of a table whose rows have POINTERS pointers.
template <int POINTERS>
struct Chunk {
    u64 pointers[POINTERS];
    i64 start, stop;
    u32 swapped, middle, inner;

    __device__ __forceinline__ Chunk(const Table& table, int rows) {
        constexpr int WIDTH = HEADER + POINTERS;
        int row = 0;
        for (int beyond = rows; beyond - row > 1;) {
            const int between = (row + beyond) / 2;
            if (u32(table.cells[between * WIDTH]) <= blockIdx.x) {
                row = between;
            } else {
                beyond = between;
            }
        }
        const u64 place = table.cells[row * WIDTH], order = table.cells[row * WIDTH + 2];
        const i64 size = table.cells[row * WIDTH + 1];
        start = i64(blockIdx.x - u32(place)) * CHUNK;
        stop = start + CHUNK < size ? start + CHUNK : size;
        swapped = u32(place >> 32);
        middle = u32(order >> 32);
        inner = u32(order);
#pragma unroll
        for (int i = 0; i < POINTERS; ++i) pointers[i] = table.cells[row * WIDTH + HEADER + i];
    }

    template <typename T>
    __device__ __forceinline__ T* array(int column) const {
        return reinterpret_cast<T*>(pointers[column]);
    }

    // Calls `visit` with each of this thread's runs. They depend on nothing but the size.
    template <typename Visit>
    __device__ __forceinline__ void for_each_run(Visit visit) const {
        for (i64 at = start + threadIdx.x * RUN; at < stop; at += THREADS * RUN) {
            Run run = {at, stop - at < RUN ? int(stop - at) : RUN, swapped, {}};
            if (swapped) {
#pragma unroll
                for (int i = 0; i < RUN; ++i) {
                    const u32 line = u32(at + i) / inner, within = u32(at + i) % inner;
                    const u32 outer = line / middle;
                    run.swapped_offsets[i] = (outer * inner + within) * middle + line % middle;
                }
            }
            visit(run);
        }
    }
};
