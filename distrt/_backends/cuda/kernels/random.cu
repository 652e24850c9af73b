// Draws from the Philox stream that distrt/_ops/creation/philox.py defines.
#include "common.cuh"

constexpr int OUTER_DIMS = 8;

// A shard is `runs` series of `length` consecutive global indices. The dimensions that count the
// runs go from innermost to outermost, and their steps are in global indices.
struct Box {
    i64 runs, length, blocks_per_run, origin, dims;
    i64 sizes[OUTER_DIMS], steps[OUTER_DIMS];
};

__device__ __forceinline__ Pack<u32, 4> philox(u64 block, u64 seed, u64 draw) {
    u32 c0 = u32(block), c1 = u32(block >> 32), c2 = u32(draw), c3 = u32(draw >> 32);
    u32 k0 = u32(seed), k1 = u32(seed >> 32);
#pragma unroll
    for (int pass = 0; pass < 10; ++pass) {
        const u64 first = u64(c0) * 0xD2511F53u, second = u64(c2) * 0xCD9E8D57u;
        c0 = u32(second >> 32) ^ c1 ^ k0;
        c1 = u32(second);
        c2 = u32(first >> 32) ^ c3 ^ k1;
        c3 = u32(first);
        k0 += 0x9E3779B9u;
        k1 += 0xBB67AE85u;
    }
    return {{c0, c1, c2, c3}};
}

// One thread's block of the stream. Its elements from `first` to `stop` belong to the shard, where
// element 0 is or would be at `at`.
struct Block {
    Pack<u32, 4> words;
    i64 at;
    int first = 0, stop = 0;

    __device__ __forceinline__ Block(const Box& box, Scalar<u64> seed, Scalar<u64> draw) {
        const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
        const i64 run = box.runs == 1 ? 0 : thread / box.blocks_per_run;
        i64 start = box.origin, rest = run;
#pragma unroll
        for (int dim = 0; dim < OUTER_DIMS; ++dim) {
            if (dim < box.dims) {
                start += rest % box.sizes[dim] * box.steps[dim];
                rest /= box.sizes[dim];
            }
        }
        const i64 block = (start >> 2) + thread - run * box.blocks_per_run;
        const i64 column = 4 * block - start;
        words = philox(u64(block), seed.get(), draw.get());
        at = run * box.length + column;
        if (run < box.runs && column < box.length) {
            first = column < 0 ? int(-column) : 0;
            stop = box.length - column < 4 ? int(box.length - column) : 4;
        }
    }

    template <typename T>
    __device__ __forceinline__ bool is_pack(const T* array) const {
        const bool is_aligned = reinterpret_cast<u64>(array) % (4 * sizeof(T)) == 0;
        return is_aligned && at % 4 == 0 && stop - first == 4;
    }

    template <typename T>
    __device__ __forceinline__ Pack<T, 4> load(const T* array) const {
        if (is_pack(array)) return load_pack<4>(array + at);
        Pack<T, 4> pack;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            pack[i] = i >= first && i < stop ? array[at + i] : from_float<T>(0.0f);
        }
        return pack;
    }

    template <typename T>
    __device__ __forceinline__ void store(T* array, const Pack<T, 4>& pack) const {
        if (is_pack(array)) {
            // Given `array + at`, the address of the stores below, NVRTC splits this one in four.
            reinterpret_cast<Pack<T, 4>*>(array)[at >> 2] = pack;
            return;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (i >= first && i < stop) array[at + i] = pack[i];
        }
    }

    __device__ __forceinline__ double fraction(int i) const { return words[i] / 4294967296.0; }
};

// Rounds as NumPy does: to bfloat16 by way of float, and to float16 once.
template <typename T>
__device__ __forceinline__ T from_double(double value) {
    return from_float<T>(float(value));
}
template <>
__device__ __forceinline__ f16 from_double<f16>(double value) {
    // An inexact value becomes its odd neighbour, which is never a tie in the second rounding.
    const float near = float(value);
    const u32 toward_zero = __float_as_uint(near) - (fabs(double(near)) > fabs(value));
    return from_float<f16>(double(near) == value ? near : __uint_as_float(toward_zero | 1u));
}

template <typename T>
__global__ void dropout(
    T* out, Box box, Scalar<u64> seed, Scalar<u64> draw, const T* x, u64 least_kept, float scale
) {
    const Block block(box, seed, draw);
    Pack<T, 4> pack = block.load(x);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        pack[i] = from_float<T>((block.words[i] >= least_kept ? scale : 0.0f) * to_float(pack[i]));
    }
    block.store(out, pack);
}

// One where the element's word is from `low` up to `high`, and zero elsewhere.
template <typename T>
__global__ void within(T* out, Box box, Scalar<u64> seed, Scalar<u64> draw, u64 low, u64 high) {
    const Block block(box, seed, draw);
    Pack<T, 4> pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        pack[i] = from_float<T>(block.words[i] >= low && block.words[i] < high ? 1.0f : 0.0f);
    }
    block.store(out, pack);
}

template <typename T>
__global__ void bernoulli(T* out, Box box, Scalar<u64> seed, Scalar<u64> draw, const T* p) {
    const Block block(box, seed, draw);
    Pack<T, 4> pack = block.load(p);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        pack[i] = from_float<T>(block.fraction(i) < double(to_float(pack[i])) ? 1.0f : 0.0f);
    }
    block.store(out, pack);
}

template <typename T>
__global__ void uniform(
    T* out, Box box, Scalar<u64> seed, Scalar<u64> draw, double low, double span, double top
) {
    const Block block(box, seed, draw);
    Pack<T, 4> pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        // A fused multiply-add would round differently from the host.
        const double value = low + __dmul_rn((block.words[i] >> 8) / 16777216.0, span);
        pack[i] = from_double<T>(value > top ? top : value);
    }
    block.store(out, pack);
}

// Box and Muller's transform, of each two neighbours in a block.
template <typename T>
__global__ void normal(
    T* out, Box box, Scalar<u64> seed, Scalar<u64> draw, double mean, double deviation
) {
    const Block block(box, seed, draw);
    Pack<T, 4> pack;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        const double radius = sqrt(-2.0 * log(1.0 - block.fraction(i))) * deviation;
        const double angle = block.fraction(i + 1) * 6.283185307179586;
        pack[i] = from_double<T>(__dmul_rn(radius, cos(angle)) + mean);
        pack[i + 1] = from_double<T>(__dmul_rn(radius, sin(angle)) + mean);
    }
    block.store(out, pack);
}
