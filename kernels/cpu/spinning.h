// By default an idle OpenMP thread spins for milliseconds. If another program is running, it takes that time
// from the very thread that it waits for, and a small model trains five times slower.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <filesystem>

// Makes idle threads sleep after some microseconds, unless the user has chosen otherwise. OpenMP reads this
// only from the environment and before main, so the program starts over: call this before it does anything
// else.
inline void restart_with_short_spins(char** argv) {
    if (std::getenv("GOMP_SPINCOUNT") || std::getenv("OMP_WAIT_POLICY")) return;
    setenv("GOMP_SPINCOUNT", "1000", 1);
    std::error_code ignored;  // if it cannot start over, it only runs slower
    execv(std::filesystem::read_symlink("/proc/self/exe", ignored).c_str(), argv);
}
