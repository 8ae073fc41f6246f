// Numbers as messages show them.
#pragma once

#include <cmath>
#include <cstdint>
#include <format>

#include "kernels/error.h"

// "1 row", "12,345 rows"
inline std::string counted(int64_t count, std::string_view noun) {
    std::string digits = std::to_string(count);
    for (int64_t at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, 1, ',');
    return concat(digits, " ", noun, count == 1 ? "" : "s");
}

// "12 MiB", "3.45 GiB"
inline std::string amount(int64_t bytes) {
    const double mebibytes = double(bytes) / (1 << 20);
    return mebibytes < 1024 ? std::format("{:.0f} MiB", std::ceil(mebibytes))
                            : std::format("{:.2f} GiB", mebibytes / 1024);
}

// "1:02:03"
inline std::string clock_time(double seconds) {
    const int64_t whole = std::llround(seconds);
    return std::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}
