#include "gpt/train/signals.h"

#include <atomic>
#include <csignal>
#include <ctime>

namespace {

std::atomic<std::time_t> first_request{0};  // a signal handler can reach nothing but a global

// One Ctrl-C may arrive twice, from the terminal and from a launcher, so only a later one counts as a second.
void request_stop(int signal) {
    const std::time_t now = std::time(nullptr);
    if (!first_request) first_request = now;
    if (signal != SIGINT || now < first_request + 2) return;
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
}

}  // namespace

void catch_stop_signals() {
    std::signal(SIGINT, request_stop);
    std::signal(SIGTERM, request_stop);
    std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends the `tee` that reads our progress
}

bool stop_requested() { return first_request != 0; }
