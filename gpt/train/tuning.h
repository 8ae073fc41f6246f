// Switches for tuning the recipe.
#pragma once

#include <cstdlib>
#include <string>

inline double tuning(const std::string& name, double otherwise) {
    const char* value = std::getenv(("TUNE_" + name).c_str());
    return value ? std::atof(value) : otherwise;
}
