#include "gpt/train/version.h"

#include <ostream>

#include "kernels/backend.h"

// The Makefile defines these, for this file alone.
#ifndef VERSION
#define VERSION "unknown"
#define COMMIT "unknown"
#define ARCHS ""
#endif

namespace {

std::string supported_cards() {
    constexpr std::pair<const char*, const char*> names[] = {{"80", "A100"},        {"86", "RTX 30, A10"},
                                                             {"89", "RTX 40, L40"}, {"90a", "H100, H200"},
                                                             {"100", "B200"},       {"120", "RTX 50"}};
    std::string cards;
    std::istringstream archs(ARCHS);
    for (std::string arch; archs >> arch;) {
        cards += concat(cards.empty() ? "" : ", ", "sm_", arch);
        for (const auto& [known, examples] : names)
            if (arch == known) cards += concat(" (", examples, ")");
    }
    return cards;
}

std::string gpus_found() try {
    const int count = cuda_device_count();
    return count ? concat(count, " x ", describe_cuda().name) : "no GPU";
} catch (const std::runtime_error& too_old) {
    return concat("no GPU that can be used: ", too_old.what());
}

}  // namespace

void print_version(std::ostream& out) {
    const std::string cards = supported_cards();
    out << "train_gpt " VERSION ", commit " COMMIT "\n"
        << "back ends: " << (cards.empty() ? "cpu" : "cpu, cuda, cuda-portable") << '\n'
        << "cards: " << (cards.empty() ? "none, as this build is for the CPU alone" : cards) << '\n'
        << "found: " << gpus_found() << '\n';
}
