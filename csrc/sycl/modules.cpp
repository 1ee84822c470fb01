#ifdef NYBBLE_THROUGH_LAUNCHER

#include "sycl/modules.h"

#include <cstring>
#include <stdexcept>
#include <vector>

// All modules, one after another. modules.S defines these.
extern "C" const uint32_t nybble_modules_begin[], nybble_modules_end[];

namespace nybble {
namespace {

// An instruction's first word holds its length and its opcode. No opcode looks like the magic word.
std::vector<launcher::Module> list_modules() {
    constexpr uint32_t kMagic = 0x07230203, kHeaderWords = 5, kEntryPoint = 15, kNameWord = 3;
    std::vector<launcher::Module> modules;
    for (const uint32_t *begin = nybble_modules_begin, *at; begin < nybble_modules_end;
         begin = at) {
        const size_t first = modules.size();
        for (at = begin + kHeaderWords; at < nybble_modules_end && *at != kMagic; at += *at >> 16) {
            if ((*at & 0xffff) != kEntryPoint) continue;
            const char* name = reinterpret_cast<const char*>(at + kNameWord);
            modules.push_back(
                {name, begin, nullptr, std::strstr(name, "JointMatrices") != nullptr});
        }
        for (size_t i = first; i < modules.size(); ++i) modules[i].end = at;
    }
    return modules;
}

}  // namespace

const launcher::Module& module_of(const char* kernel) {
    static const auto& modules = *new std::vector(list_modules());
    for (const launcher::Module& module : modules)
        if (std::strcmp(module.kernel, kernel) == 0) return module;
    throw std::runtime_error(std::string("the build lacks the kernel ") + kernel);
}

}  // namespace nybble

#endif
