// A parser may refuse any input with a runtime_error that says why. Anything else that it throws is a
// finding, as is a crash, a hang or a sanitizer's report.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

void parse(std::string_view input);

// NOLINTNEXTLINE(misc-definitions-in-headers): each target is a program of its own
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    try {
        parse({reinterpret_cast<const char*>(data), size});
    } catch (const std::runtime_error& refusal) {
        if (*refusal.what() == '\0') std::abort();
    }
    return 0;
}
