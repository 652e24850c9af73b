// Optimizer steps, rescaling, norms and copies, each over all the rows of a table.
#include "precision.cuh"
#include "tables.cuh"

// A number that is given at the launch, or a float or a double on the device.
struct Setting {
    const void* pointer;
    i64 itemsize;
    double value;

    __device__ __forceinline__ double get() const {
        if (!pointer) return value;
        if (itemsize == 8) return *static_cast<const double*>(pointer);
        return *static_cast<const float*>(pointer);
    }
};

// The weight decay, the learning rate, and the formula's own.
constexpr int SETTINGS = 5;
struct Settings {
    Setting each[SETTINGS];
};

constexpr int MAXIMIZE = 1, PENALIZES = 2;
// SGD's `nesterov`, Adam's `shrinks` or RMSprop's `centered`.
constexpr int VARIANT = 4;

// Each formula follows the op of the same name in _ops/optimizer_steps.py. One thread per block
// runs `prepare`, in double precision, which powers of a beta near 1 need. A count of 0 means that
// there is none.

template <typename C, int STATES>
struct Sgd {
    C lr, momentum, grad_weight;
    bool nesterov;

    __device__ void prepare(const double* settings, double count, bool variant) {
        lr = settings[1];
        momentum = settings[2];
        grad_weight = count > 1 ? 1 - settings[3] : 1;
        nesterov = variant;
    }

    __device__ __forceinline__ void apply(C& param, C* state, C grad) const {
        if constexpr (STATES > 0) {
            state[0] = momentum * state[0] + grad * grad_weight;
            grad = nesterov ? grad + momentum * state[0] : state[0];
        }
        param -= lr * grad;
    }
};

template <typename C, int STATES>
struct Adam {
    C rate1, beta2, rate2, size, correction, shrink, eps;

    __device__ void prepare(const double* settings, double count, bool shrinks) {
        rate1 = 1 - settings[2];
        beta2 = settings[3];
        rate2 = 1 - settings[3];
        size = settings[1] / (1 - pow(settings[2], count));
        correction = 1 / sqrt(1 - pow(settings[3], count));
        shrink = shrinks ? 1 - settings[1] * settings[0] : 1;
        eps = settings[4];
    }

    __device__ __forceinline__ void apply(C& param, C* state, C grad) const {
        state[0] += rate1 * (grad - state[0]);
        state[1] = beta2 * state[1] + rate2 * grad * grad;
        if constexpr (STATES > 2) state[2] = max_or_nan(state[2], state[1]);
        const C root = sqrt(state[STATES - 1]);
        param = param * shrink - size * state[0] / (root * correction + eps);
    }
};

template <typename C, int STATES>
struct Rmsprop {
    C lr, alpha, rate, eps, momentum;
    bool centered;

    __device__ void prepare(const double* settings, double, bool variant) {
        lr = settings[1];
        alpha = settings[2];
        rate = 1 - settings[2];
        eps = settings[3];
        momentum = settings[4];
        centered = variant;
    }

    __device__ __forceinline__ void apply(C& param, C* state, C grad) const {
        C variance = state[0] = alpha * state[0] + rate * grad * grad;
        if constexpr (STATES > 1) {
            if (centered) {
                state[1] += rate * (grad - state[1]);
                variance -= state[1] * state[1];
            }
        }
        const C root = sqrt(variance);
        C direction = grad / (root + eps);
        if (STATES > 1 + centered) {
            direction = state[STATES - 1] = momentum * state[STATES - 1] + direction;
        }
        param -= lr * direction;
    }
};

template <typename C, int STATES>
struct Adagrad {
    C size, eps;

    __device__ void prepare(const double* settings, double count, bool) {
        size = settings[1] / (1 + (count - 1) * settings[2]);
        eps = settings[3];
    }

    __device__ __forceinline__ void apply(C& param, C* state, C grad) const {
        state[0] += grad * grad;
        const C root = sqrt(state[0]);
        param -= size * grad / (root + eps);
    }
};

// A row points to the parameter, its state, its gradient, and its count or null.
template <typename T, template <typename, int> class Formula, int STATES>
__global__ void step(const Table table, int rows, const Settings settings, int flags,
                     const bool* skip) {
    using C = Wide<T>;
    constexpr int GRAD = STATES + 1;
    if (skip && *skip) return;
    const Chunk<GRAD + 2> chunk(table, rows);

    __shared__ Formula<C, STATES> prepared;
    if (threadIdx.x == 0) {
        double values[SETTINGS];
#pragma unroll
        for (int i = 0; i < SETTINGS; ++i) values[i] = settings.each[i].get();
        const float* count = chunk.template array<float>(GRAD + 1);
        prepared.prepare(values, count ? *count : 0, flags & VARIANT);
    }
    __syncthreads();
    const Formula<C, STATES> formula = prepared;
    const C weight_decay = settings.each[0].get();

    chunk.for_each_run([&](const Run& run) {
        Pack<T, RUN> packs[GRAD + 1];
#pragma unroll
        for (int k = 0; k <= GRAD; ++k) packs[k] = run.load(chunk.template array<T>(k), k);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            C values[GRAD + 1];
#pragma unroll
            for (int k = 0; k <= GRAD; ++k) values[k] = Precision<T>::widen(packs[k][i]);
            C grad = flags & MAXIMIZE ? -values[GRAD] : values[GRAD];
            if (flags & PENALIZES) grad += weight_decay * values[0];
            formula.apply(values[0], values + 1, grad);
#pragma unroll
            for (int k = 0; k < GRAD; ++k) packs[k][i] = Precision<T>::narrow(values[k]);
        }
#pragma unroll
        for (int k = 0; k < GRAD; ++k) run.store(chunk.template array<T>(k), k, packs[k]);
    });
}

// Every cell up to `rows` points to a count.
template <typename T>
__global__ void count_steps(const Table table, int rows, const bool* skip) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < rows && !(skip && *skip)) *reinterpret_cast<T*>(table.cells[row]) += 1;
}

template <typename T, typename Function>
__device__ __forceinline__ void map_chunk(const Table& table, int rows, Function function) {
    const Chunk<1> chunk(table, rows);
    T* array = chunk.template array<T>(0);
    chunk.for_each_run([&](const Run& run) {
        Pack<T, RUN> values = run.load(array, 0);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            values[i] = Precision<T>::narrow(function(Precision<T>::widen(values[i])));
        }
        run.store(array, 0, values);
    });
}

template <typename T>
__global__ void scale_grad(const Table table, int rows, const Setting setting) {
    const Wide<T> factor = setting.get();
    // The factor is 1 whenever the gradients need no clipping.
    if (factor != 1) map_chunk<T>(table, rows, [=](Wide<T> x) { return x * factor; });
}

// Clamps each element, and propagates NaN.
template <typename T>
__global__ void clip_grad_value(const Table table, int rows, const Setting setting) {
    const Wide<T> limit = setting.get();
    const auto clip = [=](Wide<T> x) { return x > limit ? limit : x < -limit ? -limit : x; };
    map_chunk<T>(table, rows, clip);
}

// A row points to a destination and a source. T is an integer of the elements' size.
template <typename T>
__global__ void copy_rows(const Table table, int rows) {
    const Chunk<2> chunk(table, rows);
    chunk.for_each_run([&](const Run& run) {
        run.store(chunk.template array<T>(0), 0, run.load(chunk.template array<T>(1), 1));
    });
}

// The same for a float32 source and a destination in half precision.
template <typename T>
__global__ void narrow_rows(const Table table, int rows) {
    const Chunk<2> chunk(table, rows);
    chunk.for_each_run([&](const Run& run) {
        const Pack<float, RUN> wide = run.load(chunk.template array<float>(1), 1);
        Pack<T, RUN> narrow;
#pragma unroll
        for (int i = 0; i < RUN; ++i) narrow[i] = from_float<T>(wide[i]);
        run.store(chunk.template array<T>(0), 0, narrow);
    });
}

constexpr int LARGEST = 0, SQUARES = 1, POWERS = 2;

// Each block writes the largest magnitude in its chunk, or the sum of their powers.
template <typename T, int KIND>
__global__ void chunk_norms(const Table table, int rows, double order, double* partials,
                            i64 first) {
    using C = Wide<T>;
    const Chunk<1> chunk(table, rows);
    C partial = 0;
    chunk.for_each_run([&](const Run& run) {
        const Pack<T, RUN> values = run.load(chunk.template array<T>(0), 0);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const C magnitude = fabs(Precision<T>::widen(values[i]));
            if constexpr (KIND == LARGEST) partial = max_or_nan(partial, magnitude);
            if constexpr (KIND == SQUARES) partial += magnitude * magnitude;
            if constexpr (KIND == POWERS) partial += pow(magnitude, C(order));
        }
    });
    partial = KIND == LARGEST ? block_max(partial) : block_sum(partial);
    if (threadIdx.x == 0) partials[first + blockIdx.x] = partial;
}

// One block writes a row of two: the chunks' total in `column`, and zero beside it.
template <bool IS_LARGEST>
__global__ void combine_norms(const double* partials, i64 count, double* row, int column) {
    double total = 0;
    for (i64 i = threadIdx.x; i < count; i += blockDim.x) {
        total = IS_LARGEST ? max_or_nan(total, partials[i]) : total + partials[i];
    }
    total = IS_LARGEST ? block_max(total) : block_sum(total);
    if (threadIdx.x == 0) {
        row[column] = total;
        row[1 - column] = 0;
    }
}
