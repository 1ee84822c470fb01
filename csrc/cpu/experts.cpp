// The grouped product: the rows are sorted by expert, and each group is one plain product.
#include <atomic>
#include <cstring>
#include <mutex>
#include <numeric>
#include <stdexcept>

#include "cpu/runtime.h"

namespace nybble {
namespace {

int64_t size_of(NybbleDtype dtype) { return dtype == NYBBLE_FLOAT32 ? 4 : 2; }

struct Group {
    int64_t expert;
    const int64_t* rows;
    int64_t count;
};

// The groups that have rows, the largest first. `order` keeps their rows.
std::vector<Group> sort_rows(const int64_t* choices, int64_t rows, std::vector<int64_t>& order) {
    order.resize(rows);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [=](int64_t a, int64_t b) { return choices[a] < choices[b]; });
    std::vector<Group> groups;
    for (const int64_t& row : order) {
        if (groups.empty() || groups.back().expert != choices[row])
            groups.push_back({choices[row], &row, 0});
        ++groups.back().count;
    }
    std::stable_sort(groups.begin(), groups.end(),
                     [](const Group& a, const Group& b) { return a.count > b.count; });
    return groups;
}

// The scales from block `first` on. Nested ones are decoded, unless they begin with a group.
Scales scales_from(Scales scales, int64_t first, int64_t count) {
    if (!scales.nested()) {
        scales.absmax = static_cast<const float*>(scales.absmax) + first;
    } else if (first % (int64_t{1} << scales.group_shift) == 0) {
        scales.absmax = static_cast<const uint8_t*>(scales.absmax) + first;
        scales.nested_absmax += first >> scales.group_shift;
    } else {
        float* decoded = scratch<float, struct ExpertScales>(count);
        for (int64_t i = 0; i < count; ++i) decoded[i] = scales.decoded(first + i);
        scales.absmax = decoded, scales.nested_absmax = nullptr;
    }
    return scales;
}

// Calls multiply(group, threads) for each group. Whole groups go to one thread each, as that needs
// no waiting, unless there are too few to keep all threads busy. Then all threads share each one.
template <class Multiply>
void share_out(const std::vector<Group>& groups, int threads, const Multiply& multiply) {
    const int64_t count = groups.size();
    int64_t rows = 0, first = 0;
    for (const Group& group : groups) rows += group.count;
    for (; first < count; rows -= groups[first++].count) {
        const bool is_even =
            (count - first) % threads == 0 && groups[first].count == groups.back().count;
        if (is_even || 4 * threads * groups[first].count <= rows) break;
        multiply(groups[first], threads);
    }
    std::atomic<int64_t> next = first;
    std::exception_ptr failure;
    std::mutex lock;
    parallel_for(threads, count - first, [&](int, int64_t, int64_t) {
        try {
            for (int64_t at; (at = next++) < count;) multiply(groups[at], 1);
        } catch (...) {
            const std::lock_guard guard(lock);
            failure = std::current_exception();
        }
    });
    if (failure) std::rethrow_exception(failure);
}

}  // namespace
}  // namespace nybble

int nybble_grouped_matmul_4bit(int64_t context, const void* x, NybbleDtype dtype,
                               const int64_t* choices, int64_t rows, int64_t rows_for_input,
                               int64_t experts, int64_t inputs, int64_t outputs,
                               const uint8_t* packed, NYBBLE_SCALES, const NybbleTable4* table,
                               int64_t transpose, const void* bias, NybbleDtype bias_dtype,
                               void* out) {
    using namespace nybble;
    const int64_t in_bytes = inputs * size_of(dtype), out_bytes = outputs * size_of(dtype);
    const int64_t values = inputs * outputs, blocks = values / blocksize;
    const auto multiply = [&](const Group& group, int threads) {
        char* results = scratch<char, struct GroupResults>(group.count * out_bytes);
        if (group.expert < 0 || group.expert >= experts) {
            std::memset(results, 0, group.count * out_bytes);
        } else {
            char* gathered = scratch<char, struct GroupInputs>(group.count * in_bytes);
            for (int64_t i = 0; i < group.count; ++i)
                std::memcpy(gathered + i * in_bytes,
                            static_cast<const char*>(x) + group.rows[i] / rows_for_input * in_bytes,
                            in_bytes);
            const Scales own =
                scales_from(NYBBLE_SCALES_OF_PARAMETERS, group.expert * blocks, blocks);
            const char* own_bias = static_cast<const char*>(bias);
            if (bias) own_bias += group.expert * outputs * size_of(bias_dtype);
            if (nybble_matmul_4bit(threads, gathered, dtype, group.count, inputs, outputs,
                                   packed + group.expert * values / 2, own.absmax, blocksize,
                                   own.nested_absmax, nested_code, nested_offset, nested_blocksize,
                                   table, transpose, own_bias, bias_dtype, results))
                throw std::runtime_error(last_error());
        }
        for (int64_t i = 0; i < group.count; ++i)
            std::memcpy(static_cast<char*>(out) + group.rows[i] * out_bytes,
                        results + i * out_bytes, out_bytes);
    };
    return guarded([&] {
        std::vector<int64_t> order;
        share_out(sort_rows(choices, rows, order), useful_threads(context, rows * values / 4),
                  multiply);
    });
}
