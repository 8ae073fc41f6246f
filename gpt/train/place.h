// Which rank of which job this process is.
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

// Fails unless the environment variable is a whole number, or unset.
int env_number(const char* variable, int if_unset = 0);
