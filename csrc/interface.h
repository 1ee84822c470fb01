// What every library needs behind the C interface: dtypes and errors.
#pragma once

#include <exception>
#include <string>

#include "math/floats.h"
#include "nybble.h"

namespace nybble {

// So many products of a quantized input, at most 127, and a weight, at least -128, fit an int32.
// A wider layer is summed in segments of this length.
constexpr int64_t kInt8Segment = 1 << 17;

// Calls body(T{}) for the type that `dtype` names.
template <class Body> auto with_dtype(NybbleDtype dtype, const Body& body) {
    if (dtype == NYBBLE_FLOAT16) return body(Half{});
    if (dtype == NYBBLE_BFLOAT16) return body(BFloat16{});
    return body(float{});
}

inline std::string& last_error() {
    thread_local std::string message;
    return message;
}

// No exception may cross the C interface.
template <class Body> int guarded(const Body& body) {
    try {
        body();
        return 0;
    } catch (const std::exception& error) {
        last_error() = error.what();
        return 1;
    }
}

template <class Body> int guarded_with_dtype(NybbleDtype dtype, const Body& body) {
    return guarded([&] { with_dtype(dtype, body); });
}

}  // namespace nybble
