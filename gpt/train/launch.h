// How a process comes to be a rank: a launcher started it, or another copy of this program did.
#pragma once

#include <string>

struct Place {
    int rank = 0, size = 1;
    int local_rank = 0, local_size = 1;  // among the ranks on this machine

    std::string job;             // tells this job from every other that is running
    std::string host;            // rank 0's, if the job spans machines
    int port = 0;                // zero: one that follows from `job`
    int deadline_seconds = 120;  // for a rank to start, or to give a sign of life

    bool one_machine() const { return local_size >= size; }
};

// From the environment that --ranks, torchrun, mpirun or srun sets. Without any, the only rank of its job.
Place find_place();

// Runs `count` copies of this program as one job, and returns the exit status once all have ended.
int start_local_ranks(int count, char** argv);

// Prints the error that ends this process. The copies that --ranks started leave that to their parent.
void print_error(const std::string& cause);
