// out[m, j] = sum over c of x[m, c] * W[j, c] + bias[j], for a packed 4-bit W.
// Sums are float32, and their order does not depend on the number of threads.
#include <cmath>

#include "cpu/four_bit_panels.h"
#include "cpu/four_bit_registers.h"
#include "cpu/four_bit_rows.h"

#if defined(NYBBLE_AMX)
#include "cpu/four_bit_tiles.h"
#elif defined(__AVX512BF16__)
#include "cpu/bfloat16_pairs.h"
#elif defined(NYBBLE_ISA_AVX2)
#include "cpu/fixed_point_rows.h"
#endif

namespace nybble {
namespace {

// Sums in small units overflow before the result does: on AVX2 near 1e30. The other results
// keep their bits, so that a NaN in one row changes no other.
template <class Form, class T> void redo_overflows(const PackedProduct& p, const T* x, T* out) {
    const int64_t count = p.batch * p.outputs, whole = count - count % kLanes;
    const auto is_finite = [](T value) { return std::isfinite(to_float(value)); };
    if (std::isfinite(absmax_of(out, whole)) && std::all_of(out + whole, out + count, is_finite))
        return;
    T* again = scratch<T, struct Redone>(count);
    multiply_in_panels<Form>(p, x, again);
    for (int64_t i = 0; i < count; ++i)
        if (!is_finite(out[i])) out[i] = again[i];
}

template <class Form, class T> void multiply_as(const PackedProduct& p, const T* x, T* out) {
    if (!suits_registers<Form>(p)) return multiply_in_panels<Form>(p, x, out);
    multiply_in_registers<typename Form::Dot>(p, x, out);
    if constexpr (Form::Dot::kUnit < 1) redo_overflows<Form>(p, x, out);
}

// Returns whether the adder suits the product.
template <class Adder, class T> bool add_rows(const PackedProduct& p, const T* x, T* out) {
    if (!rows::suits<Adder>(p)) return false;
    rows::multiply<Adder>(p, x, out);
    if constexpr (Adder::kUnit < 1) redo_overflows<typename Adder::Form>(p, x, out);
    return true;
}

using FloatRows = rows::InRegisters<rows::FloatDecoder>;

template <class T> void multiply(const PackedProduct& p, const T* x, T* out) {
#ifdef NYBBLE_ISA_AVX2
    if (add_rows<rows::InFixedPoint>(p, x, out)) return;
#endif
    if (!add_rows<FloatRows>(p, x, out)) multiply_as<SingleFloats>(p, x, out);
}

#if defined(NYBBLE_AMX)
void multiply(const PackedProduct& p, const BFloat16* x, BFloat16* out) {
    if (p.batch <= tiles::kMaxBatchInRows && add_rows<FloatRows>(p, x, out)) return;
    const bool is_small =
        p.batch <= tiles::kMaxBatchInRegisters && suits_registers<SingleFloats>(p);
    if (is_small || p.inputs == 0)
        multiply_as<SingleFloats>(p, x, out);
    else
        tiles::multiply(p, x, out);
}
#elif defined(__AVX512BF16__)
void multiply(const PackedProduct& p, const BFloat16* x, BFloat16* out) {
    if (!add_rows<rows::InRegisters<RowPairDecoder>>(p, x, out))
        multiply_as<BFloat16Pairs>(p, x, out);
}
#endif

}  // namespace
}  // namespace nybble

int nybble_matmul_4bit(int64_t context, const void* x, NybbleDtype dtype, int64_t batch,
                       int64_t inputs, int64_t outputs, const uint8_t* packed, NYBBLE_SCALES,
                       const NybbleTable4* table, int64_t transpose, const void* bias,
                       NybbleDtype bias_dtype, void* out) {
    using namespace nybble;
    return guarded_with_dtype(dtype, [&](auto type) {
        using T = decltype(type);
        const int64_t work = batch * (inputs + kInputsForOutput) * outputs;
        const PackedProduct product = {{packed, NYBBLE_SCALES_OF_PARAMETERS, table->values},
                                       batch,
                                       inputs,
                                       outputs,
                                       transpose != 0,
                                       float_bias(bias, bias_dtype, outputs),
                                       useful_threads(context, work / 4)};
        multiply(product, static_cast<const T*>(x), static_cast<T*>(out));
    });
}
