// Errors are exceptions whose text is the one line that the user sees: the cause, then the remedy.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

template <class... Parts>
std::string concat(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
    throw std::runtime_error(concat(parts...));
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
    if (!holds) fail(parts...);
}
