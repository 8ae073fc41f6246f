#include "gpt/train/place.h"

#include <sys/socket.h>

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "kernels/error.h"

namespace {

std::string env_text(const char* variable) {
    const char* value = std::getenv(variable);
    return value ? value : "";
}

// "gpu[03-05,9],other" begins with gpu03.
std::string first_host(const std::string& slurm_list) {
    std::string host;
    bool in_brackets = false, past_first = false;
    for (const char c : slurm_list) {
        if (c == '[' || c == ']') {
            in_brackets = c == '[';
            past_first = false;
        } else if (in_brackets && (c == '-' || c == ',')) {
            past_first = true;
        } else if (c == ',') {
            break;
        } else if (!past_first) {
            host += c;
        }
    }
    return host;
}

// MPICH gives its jobs no name, but a job's ranks on one machine all hold a socket to the same process.
std::string mpich_job() {
    ucred launcher{};
    socklen_t size = sizeof launcher;
    getsockopt(env_number("PMI_FD", -1), SOL_SOCKET, SO_PEERCRED, &launcher, &size);
    return concat(launcher.pid);
}

// One launcher may run inside another, so the innermost comes first.
Place launchers_place() {
    if (const int size = env_number("TRAIN_GPT_SIZE")) {
        return {env_number("TRAIN_GPT_RANK"), size, env_number("TRAIN_GPT_RANK"), size};
    }
    if (const int size = env_number("WORLD_SIZE"); size && !env_text("RANK").empty()) {
        // torchrun itself listens on MASTER_PORT.
        const int port = env_number("MASTER_PORT", 29500) + 1;
        return {env_number("RANK"),
                size,
                env_number("LOCAL_RANK"),
                env_number("LOCAL_WORLD_SIZE", 1),
                concat(env_text("TORCHELASTIC_RUN_ID"), " ", port),
                "",
                port};
    }
    if (const int size = env_number("OMPI_COMM_WORLD_SIZE")) {
        return {env_number("OMPI_COMM_WORLD_RANK"), size, env_number("OMPI_COMM_WORLD_LOCAL_RANK"),
                env_number("OMPI_COMM_WORLD_LOCAL_SIZE"),
                env_text("PMIX_NAMESPACE") + env_text("OMPI_MCA_orte_precondition_transports")};
    }
    if (const int local_size = env_number("MPI_LOCALNRANKS")) {
        const int size = env_number("PMI_SIZE", 1);
        return {env_number("PMI_RANK"), size, env_number("MPI_LOCALRANKID"), local_size,
                local_size == size ? mpich_job() : ""};
    }
    // Unlike SLURM_NTASKS, this is set by srun and not by sbatch.
    if (const int size = env_number("SLURM_STEP_NUM_TASKS")) {
        const int nodes = std::max(1, env_number("SLURM_STEP_NUM_NODES"));
        return {env_number("SLURM_PROCID"),
                size,
                env_number("SLURM_LOCALID"),
                (size + nodes - 1) / nodes,
                env_text("SLURM_JOB_ID") + "." + env_text("SLURM_STEP_ID"),
                first_host(env_text("SLURM_STEP_NODELIST"))};
    }
    return {};
}

}  // namespace

int env_number(const char* variable, int if_unset) {
    const std::string digits = env_text(variable);
    if (digits.empty()) return if_unset;
    int value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    require(error == std::errc() && *end == '\0' && value >= 0, variable, " is '", digits,
            "'; set it to a whole number");
    return value;
}

Place find_place() {
    Place place = launchers_place();
    if (place.size == 1) return {};
    require(place.rank < place.size, "the launcher made this rank ", place.rank, " of only ", place.size);
    place.deadline_seconds = std::max(2, env_number("TRAIN_GPT_DEADLINE", place.deadline_seconds));
    place.job += env_text("TRAIN_GPT_JOB");
    require(!place.job.empty(),
            "this launcher gives the job no name; set TRAIN_GPT_JOB to a random word, "
            "the same on every rank");
    if (place.one_machine()) return place;

    if (!env_text("MASTER_ADDR").empty()) place.host = env_text("MASTER_ADDR");
    require(!place.host.empty(), "the job spans machines; set MASTER_ADDR to the name of rank 0's");
    if (place.port == 0) place.port = env_number("MASTER_PORT");
    require(place.port <= UINT16_MAX, "MASTER_PORT is too high; choose one below ", UINT16_MAX);
    return place;
}
