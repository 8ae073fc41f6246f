// The launcher behind --ranks.
#pragma once

#include <string>

// Runs `count` copies of this program as one job, and returns the exit status once all have ended.
int start_local_ranks(int count, char** argv);

// Prints the error that ends this process. The copies that --ranks started leave that to their parent.
void print_error(const std::string& cause);
