// Types and helpers for every kernel. NVRTC has no standard library, so none is used.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

using f16 = __half;
using bf16 = __nv_bfloat16;
using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr u32 FULL_MASK = 0xffffffffu;

__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000u); }

template <typename T>
__device__ __forceinline__ float to_float(T value) {
    return static_cast<float>(value);
}
__device__ __forceinline__ float to_float(f16 value) { return __half2float(value); }
__device__ __forceinline__ float to_float(bf16 value) { return __bfloat162float(value); }

// Rounds to the nearest even value.
template <typename T>
__device__ __forceinline__ T from_float(float value) {
    return static_cast<T>(value);
}
template <>
__device__ __forceinline__ f16 from_float<f16>(float value) {
    return __float2half_rn(value);
}
template <>
__device__ __forceinline__ bf16 from_float<bf16>(float value) {
    return __float2bfloat16_rn(value);
}

// N adjacent elements, loaded or stored as one access, or as several of 16 bytes. N is a power of
// two, and the address must be a multiple of the size or of 16, whichever is less.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T values[N];

    __device__ __forceinline__ T& operator[](int index) { return values[index]; }
    __device__ __forceinline__ const T& operator[](int index) const { return values[index]; }
};

template <int N, typename T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* from) {
    return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, typename T>
__device__ __forceinline__ void store_pack(T* to, const Pack<T, N>& pack) {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// A number that is given at the launch, or read from the device when the kernel runs.
template <typename T>
struct Scalar {
    const T* pointer;
    T value;

    __device__ __forceinline__ T get() const { return pointer ? *pointer : value; }
};

// Unlike fmaxf, it passes a NaN on.
template <typename T>
__device__ __forceinline__ T max_or_nan(T a, T b) {
    return a > b || a != a ? a : b;
}
template <typename T>
__device__ __forceinline__ T min_or_nan(T a, T b) {
    return a < b || a != a ? a : b;
}

// All 32 lanes must call a warp's reduction, and all get the same bits.
template <typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(FULL_MASK, value, distance));
    }
    return value;
}

// All threads of a one-dimensional block of whole warps must call a block's reduction, and all get
// the result. One may follow another at once.
template <typename T, typename Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[WARP];
    value = warp_reduce(value, combine);
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (u32 warp = 1; warp < blockDim.x / WARP; ++warp) value = combine(value, of_warp[warp]);
    return value;
}

struct Sum {
    template <typename T>
    __device__ __forceinline__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <typename T>
    __device__ __forceinline__ T operator()(T a, T b) const {
        return max_or_nan(a, b);
    }
};

template <typename T>
__device__ __forceinline__ T warp_sum(T value) {
    return warp_reduce(value, Sum());
}
template <typename T>
__device__ __forceinline__ T warp_max(T value) {
    return warp_reduce(value, Max());
}
template <typename T>
__device__ __forceinline__ T block_sum(T value) {
    return block_reduce(value, Sum());
}
template <typename T>
__device__ __forceinline__ T block_max(T value) {
    return block_reduce(value, Max());
}
