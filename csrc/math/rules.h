// The optimizers' update rules, for a float or a vector of them.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "math/lanes.h"
#include "nybble.h"

namespace nybble {

constexpr int kSlots = 3;
constexpr int kStateBlocksize = 256;
// Quantized state passes over a gradient that is not below this, because its square would take the
// scale that the neighbours share to infinity.
constexpr float kGradientLimit = 0x1p60f;

constexpr bool has_slot(const NybbleUpdate& update, int slot) { return update.slots >> slot & 1; }

constexpr bool is_signed(NybbleRule rule, int slot) {
    return rule == NYBBLE_ADAM ? slot == 0 : rule != NYBBLE_ADEMAMIX || slot != 1;
}

constexpr bool is_square(NybbleRule rule, int slot) {
    return !is_signed(rule, slot) || (rule == NYBBLE_RMSPROP && slot == 0);
}

constexpr int max_slots(NybbleRule rule) {
    return rule == NYBBLE_MOMENTUM || rule == NYBBLE_LION ? 1 : kSlots;
}

// Calls body(std::integral_constant<NybbleRule, rule>{}), if the rule is known.
template <class Body> void with_rule(NybbleRule rule, const Body& body) {
    using std::integral_constant;
    if (rule == NYBBLE_ADAM) return body(integral_constant<NybbleRule, NYBBLE_ADAM>{});
    if (rule == NYBBLE_ADEMAMIX) return body(integral_constant<NybbleRule, NYBBLE_ADEMAMIX>{});
    if (rule == NYBBLE_MOMENTUM) return body(integral_constant<NybbleRule, NYBBLE_MOMENTUM>{});
    if (rule == NYBBLE_RMSPROP) return body(integral_constant<NybbleRule, NYBBLE_RMSPROP>{});
    if (rule == NYBBLE_LION) return body(integral_constant<NybbleRule, NYBBLE_LION>{});
}

// Kernels cannot throw, so the host asks this before it starts one.
inline void check_handled(const NybbleUpdate& update) {
    bool is_known = false;
    with_rule(update.rule, [&](auto) { is_known = true; });
    if (!is_known) throw std::invalid_argument("the kernels do not have this optimizer rule");
    if (update.storage != NYBBLE_STATE_FLOAT && update.storage != NYBBLE_STATE_BLOCKWISE &&
        update.storage != NYBBLE_STATE_PER_TENSOR && update.storage != NYBBLE_STATE_FOUR_BIT)
        throw std::invalid_argument("the kernels cannot store optimizer state in this way");
}

// Folds one tensor's controls into `c`. control(row) reads one.
template <class Control> NYBBLE_INLINE void take_controls(NybbleUpdate& c, const Control& control) {
    if (c.live) {
        int row = NYBBLE_COEFFICIENTS;
        const auto take = [&](auto&... fields) { ((fields = control(row++)), ...); };
        take(c.lr, c.gradient_scale, c.coupled_decay, c.shrink, c.eps, c.keep1, c.gain1, c.keep2,
             c.gain2, c.keep3, c.gain3, c.weight1, c.weight2, c.extra_weight);
    }
    c.gradient_scale *= control(NYBBLE_GRADIENT_FACTOR);
    c.lr *= control(NYBBLE_DIRECTION_FACTOR);
}

// The counter of a tensor's first value.
template <class Control>
NYBBLE_INLINE uint32_t first_counter(const NybbleUpdate& c, int64_t stream,
                                     const Control& control) {
    return uint32_t(stream) + (c.live ? uint32_t(control(NYBBLE_DRAW)) * 0x2545f491u : 0);
}

// A rule's square roots and quotients, correctly rounded.
struct ExactRoots {
    template <class V> static V sqrt(V square) { return Lanes<V>::sqrt(square); }
    template <class V> static V divide(V dividend, V divisor) { return dividend / divisor; }
};

// Updates the slots that are in use, and returns the direction.
template <NybbleRule kRule, class Roots, class V>
NYBBLE_INLINE V apply_rule(const NybbleUpdate& c, V gradient, V (&slots)[kSlots]) {
    using L = Lanes<V>;
    const auto mix = [](float a, V x, float b, V y) { return L::fma(L::of(a), x, b * y); };
    [[maybe_unused]] const auto over_root = [&](V value, V square, float weight) {
        return Roots::divide(value, L::fma(L::of(weight), Roots::sqrt(square), L::of(c.eps)));
    };
    if constexpr (kRule == NYBBLE_ADAM || kRule == NYBBLE_ADEMAMIX) {
        slots[0] = mix(c.keep1, slots[0], c.gain1, gradient);
        V square = slots[1] = mix(c.keep2, slots[1], c.gain2, gradient * gradient);
        if constexpr (kRule == NYBBLE_ADEMAMIX) {
            slots[2] = mix(c.keep3, slots[2], c.gain3, gradient);
            return over_root(mix(c.weight1, slots[0], c.extra_weight, slots[2]), square, c.weight2);
        }
        if (has_slot(c, 2)) square = slots[2] = max_of(slots[2], square);
        return over_root(c.weight1 * slots[0], square, c.weight2);
    } else if constexpr (kRule == NYBBLE_MOMENTUM) {
        if (!has_slot(c, 0)) return gradient;
        slots[0] = mix(c.keep1, slots[0], c.gain1, gradient);
        return mix(c.weight1, slots[0], c.extra_weight, gradient);
    } else if constexpr (kRule == NYBBLE_RMSPROP) {
        if (has_slot(c, 2)) {
            const V deviation = gradient - slots[2];
            slots[0] = c.keep1 * L::fma(c.gain1 * deviation, deviation, slots[0]);
            slots[2] = L::fma(L::of(c.gain1), deviation, slots[2]);
        } else {
            slots[0] = mix(c.keep1, slots[0], c.gain1, gradient * gradient);
        }
        const V direction = over_root(gradient, slots[0], 1.0f);
        if (!has_slot(c, 1)) return direction;
        return slots[1] = L::fma(L::of(c.keep2), slots[1], direction);
    } else {
        static_assert(kRule == NYBBLE_LION, "this rule has no branch");
        const V blend = mix(c.keep1, slots[0], c.gain1, gradient);
        slots[0] = mix(c.keep2, slots[0], c.gain2, gradient);
        return blend > 0 ? L::of(1) : blend < 0 ? L::of(-1) : blend;
    }
}

template <class V> struct Advanced {
    V param, direction, grad;  // the last two are 0 where the element is left alone
};

// One element's step. `c` has the tensor's controls folded into `gradient_scale` and `lr`.
template <NybbleRule kRule, class Roots = ExactRoots, class V>
NYBBLE_INLINE Advanced<V> advance(const NybbleUpdate& c, V param, V grad, V (&slots)[kSlots]) {
    using L = Lanes<V>;
    V gradient = c.gradient_scale * grad;
    if (c.coupled_decay != 0) gradient = L::fma(L::of(c.coupled_decay), param, gradient);
    const V before[kSlots] = {slots[0], slots[1], slots[2]};
    const V direction = apply_rule<kRule, Roots>(c, gradient, slots);
    Advanced<V> result = {L::fma(L::of(-c.lr), direction, c.shrink * param), direction, grad};

    const auto unless = [&](auto is_updated, const V(&otherwise)[kSlots]) {
        result = {is_updated ? result.param : param, is_updated ? result.direction : V{},
                  is_updated ? result.grad : V{}};
        // With a loop here, SYCL's compiler would keep the slots in memory.
        const auto choose = [&](int slot) {
            slots[slot] = is_updated ? slots[slot] : otherwise[slot];
        };
        choose(0);
        if constexpr (max_slots(kRule) == kSlots) choose(1), choose(2);
    };
    if (c.storage != NYBBLE_STATE_FLOAT) unless(abs_of(gradient) < kGradientLimit, {});
    if (c.skip_zeros) unless(grad != 0, before);
    return result;
}

template <class Bits> NYBBLE_INLINE Bits hash_of(Bits counter) {
    const Bits mixed = (counter ^ counter >> 16) * 0x21f0aaadu;
    return (mixed ^ mixed >> 15) * 0x735a2d97u;
}

// Returns a value that bfloat16 holds, and whose mean over the hashes is `value`.
template <class V> inline V round_at_random(V value, typename Lanes<V>::Bits hash) {
    using Bits = typename Lanes<V>::Bits;
    const V rounded = bit_cast<V>(Bits((bit_cast<Bits>(value) + (hash >> 16)) & 0xffff0000u));
    return value != value ? value : rounded;
}

}  // namespace nybble
