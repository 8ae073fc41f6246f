// Numbers as messages show them.
#pragma once

#include <cmath>
#include <cstdint>
#include <iomanip>

#include "kernels/error.h"

inline std::string fixed(double value, int digits) {
    return concat(std::fixed, std::setprecision(digits), value);
}

// "1 row", "12,345 rows"
inline std::string counted(int64_t count, std::string_view noun) {
    std::string digits = std::to_string(count);
    for (int64_t at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, 1, ',');
    return concat(digits, " ", noun, count == 1 ? "" : "s");
}

// "12 MiB", "3.45 GiB"
inline std::string amount(int64_t bytes) {
    const double mebibytes = double(bytes) / (1 << 20);
    return mebibytes < 1024 ? fixed(std::ceil(mebibytes), 0) + " MiB" : fixed(mebibytes / 1024, 2) + " GiB";
}

// "1:02:03"
inline std::string clock_time(double seconds) {
    const int64_t whole = std::llround(seconds);
    return concat(whole / 3600, ':', std::setfill('0'), std::setw(2), whole / 60 % 60, ':', std::setw(2),
                  whole % 60);
}
