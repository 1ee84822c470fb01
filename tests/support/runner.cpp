// Makes the calls of csrc/nybble.h that emulated.py sends, on the library that it is given.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <tuple>

#include "nybble_decoder.h"

namespace {

constexpr size_t kMemorySize = size_t{1} << 32;

// The memory's first `size` bytes follow a request, and come back after a line with its error.
struct Request {
    char name[32];
    size_t size;
    int64_t words[24];
};

template <class... Args> int call(int (*function)(Args...), const int64_t* words) {
    std::tuple<Args...> values;
    std::apply([&](Args&... each) { (std::memcpy(&each, words++, sizeof each), ...); }, values);
    return std::apply(function, values);
}

}  // namespace

#define FUNCTION(name) reinterpret_cast<decltype(&nybble_##name)>(dlsym(library, "nybble_" #name))
#define CALL_IF_ASKED(kernel)                                                                      \
    if (std::strcmp(request.name, #kernel) == 0)                                                   \
    error = call(FUNCTION(kernel), request.words) ? FUNCTION(last_error)() : ""

int main(int, char** arguments) {
    void* library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return std::fprintf(stderr, "%s\n", dlerror()), 1;
    void* memory = mmap(nullptr, kMemorySize, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    std::printf("%p %s\n", memory, FUNCTION(best_isa)());

    for (Request request; !std::fflush(stdout) && std::fread(&request, sizeof request, 1, stdin);) {
        if (std::fread(memory, 1, request.size, stdin) != request.size) return 1;
        const char* error = "the runner does not know it";
        CALL_IF_ASKED(quantize_blockwise);
        CALL_IF_ASKED(dequantize_blockwise);
        CALL_IF_ASKED(quantize_4bit);
        CALL_IF_ASKED(dequantize_4bit);
        CALL_IF_ASKED(matmul_4bit);
        CALL_IF_ASKED(grouped_matmul_4bit);
        CALL_IF_ASKED(dequantize_groups);
        CALL_IF_ASKED(matmul_groups);
        CALL_IF_ASKED(int8_quantize_rows);
        CALL_IF_ASKED(int8_matmul);
        CALL_IF_ASKED(int8_linear);
        CALL_IF_ASKED(optimizer_step);
        CALL_IF_ASKED(optimizer_measure);
        CALL_IF_ASKED(add_and_norm);
        CALL_IF_ASKED(gated);
        CALL_IF_ASKED(rotate_and_store);
        CALL_IF_ASKED(attend);
        if (std::strncmp(request.name, "run_", 4) == 0) {  // the first word counts a team's threads
            request.words[0] = FUNCTION(open_team)(request.words[0]);
            CALL_IF_ASKED(run_blocks);
            CALL_IF_ASKED(run_linear);
            FUNCTION(close_team)(request.words[0]);
        }
        std::printf("%s\n", error);
        std::fwrite(memory, 1, request.size, stdout);
    }
}
