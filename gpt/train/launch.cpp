#include "gpt/train/launch.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <map>
#include <random>

#include "kernels/error.h"

namespace {

std::string text(const char* variable) {
    const char* value = std::getenv(variable);
    return value ? value : "";
}

int number(const char* variable, int if_unset = 0) {
    const std::string digits = text(variable);
    if (digits.empty()) return if_unset;
    int value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    require(error == std::errc() && *end == '\0' && value >= 0, variable, " is '", digits,
            "'; set it to a whole number");
    return value;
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
    getsockopt(number("PMI_FD", -1), SOL_SOCKET, SO_PEERCRED, &launcher, &size);
    return concat(launcher.pid);
}

// One launcher may run inside another, so the innermost comes first.
Place launchers_place() {
    if (const int size = number("TRAIN_GPT_SIZE")) {
        return {number("TRAIN_GPT_RANK"), size, number("TRAIN_GPT_RANK"), size};
    }
    if (const int size = number("WORLD_SIZE"); size && !text("RANK").empty()) {
        // torchrun itself listens on MASTER_PORT.
        const int port = number("MASTER_PORT", 29500) + 1;
        return {number("RANK"),
                size,
                number("LOCAL_RANK"),
                number("LOCAL_WORLD_SIZE", 1),
                concat(text("TORCHELASTIC_RUN_ID"), " ", port),
                "",
                port};
    }
    if (const int size = number("OMPI_COMM_WORLD_SIZE")) {
        return {number("OMPI_COMM_WORLD_RANK"), size, number("OMPI_COMM_WORLD_LOCAL_RANK"),
                number("OMPI_COMM_WORLD_LOCAL_SIZE"),
                text("PMIX_NAMESPACE") + text("OMPI_MCA_orte_precondition_transports")};
    }
    if (const int local_size = number("MPI_LOCALNRANKS")) {
        const int size = number("PMI_SIZE", 1);
        return {number("PMI_RANK"), size, number("MPI_LOCALRANKID"), local_size,
                local_size == size ? mpich_job() : ""};
    }
    if (const int size =
            number("SLURM_STEP_NUM_TASKS")) {  // unlike SLURM_NTASKS, set by srun and not by sbatch
        const int nodes = std::max(1, number("SLURM_STEP_NUM_NODES"));
        return {number("SLURM_PROCID"),
                size,
                number("SLURM_LOCALID"),
                (size + nodes - 1) / nodes,
                text("SLURM_JOB_ID") + "." + text("SLURM_STEP_ID"),
                first_host(text("SLURM_STEP_NODELIST"))};
    }
    return {};
}

// The ranks end each other when one fails. This is how long the parent gives them before it does.
constexpr unsigned seconds_to_stop = 10;

[[noreturn]] void become_rank(int rank, pid_t parent, const char* program, char** argv) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);  // it died before that took hold
    setenv("TRAIN_GPT_RANK", concat(rank).c_str(), 1);
    if (rank > 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    execv(program, argv);
    print_error(concat("cannot run ", program, ": ", strerror(errno)));
    _exit(1);
}

struct Ending {
    int status = 0;
    std::string cause;
};

Ending ending_of(int rank, int wait_status) {
    if (!WIFSIGNALED(wait_status)) return {WEXITSTATUS(wait_status)};
    const int signal = WTERMSIG(wait_status);
    return {128 + signal,
            concat("rank ", rank, " was ended by signal ", signal, " (", strsignal(signal), ")")};
}

// Waits for the ranks, passing on the signals that ask them to stop. Returns the first bad ending, if any.
Ending supervise(std::map<pid_t, int> ranks, const sigset_t& signals) {
    Ending first;
    for (bool overdue = false; !ranks.empty();) {
        siginfo_t signal{};
        if (sigwaitinfo(&signals, &signal) < 0) continue;
        overdue |= signal.si_signo == SIGALRM;
        const bool all_have_it = signal.si_signo == SIGINT && signal.si_code == SI_KERNEL;  // Ctrl-C
        if (signal.si_signo != SIGCHLD && !all_have_it) {
            for (const auto& [pid, rank] : ranks) kill(pid, overdue ? SIGKILL : signal.si_signo);
        }
        int status = 0;
        for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0; ranks.erase(pid)) {
            if (status == 0 || overdue || !ranks.contains(pid)) continue;
            if (first.status == 0) alarm(seconds_to_stop);
            // A killed rank may take longer to go than those that stop because of it.
            if (first.status == 0 || (first.cause.empty() && WIFSIGNALED(status)))
                first = ending_of(ranks[pid], status);
        }
    }
    return first;
}

}  // namespace

Place find_place() {
    Place place = launchers_place();
    if (place.size == 1) return {};
    require(place.rank < place.size, "the launcher made this rank ", place.rank, " of only ", place.size);
    place.deadline_seconds = std::max(2, number("TRAIN_GPT_DEADLINE", place.deadline_seconds));
    place.job += text("TRAIN_GPT_JOB");
    require(!place.job.empty(),
            "this launcher gives the job no name; set TRAIN_GPT_JOB to a random word, "
            "the same on every rank");
    if (place.one_machine()) return place;

    if (!text("MASTER_ADDR").empty()) place.host = text("MASTER_ADDR");
    require(!place.host.empty(), "the job spans machines; set MASTER_ADDR to the name of rank 0's");
    if (place.port == 0) place.port = number("MASTER_PORT");
    require(place.port <= UINT16_MAX, "MASTER_PORT is too high; choose one below ", UINT16_MAX);
    return place;
}

int start_local_ranks(int count, char** argv) {
    const std::string program = std::filesystem::read_symlink("/proc/self/exe");
    int errors[2];
    require(pipe2(errors, O_NONBLOCK) == 0, "cannot start the ranks: ", strerror(errno));
    std::random_device random;
    setenv("TRAIN_GPT_JOB", concat(random(), "-", random(), "-", random()).c_str(), 1);
    setenv("TRAIN_GPT_SIZE", concat(count).c_str(), 1);
    setenv("TRAIN_GPT_ERROR_PIPE", concat(errors[1]).c_str(), 1);

    sigset_t signals, usual;
    sigemptyset(&signals);
    for (const int signal : {SIGCHLD, SIGALRM, SIGTERM, SIGINT}) sigaddset(&signals, signal);
    sigprocmask(SIG_BLOCK, &signals, &usual);
    std::signal(SIGCHLD, SIG_DFL);  // if whoever started us ignores it, it would never arrive

    std::map<pid_t, int> ranks;
    const pid_t parent = getpid();
    for (int rank = 0; rank < count; ++rank) {
        const pid_t pid = fork();
        require(pid >= 0, "cannot start rank ", rank, ": ", strerror(errno), "; lower --ranks");
        if (pid == 0) {
            sigprocmask(SIG_SETMASK, &usual, nullptr);
            become_rank(rank, parent, program.c_str(), argv);
        }
        ranks[pid] = rank;
    }

    Ending ending = supervise(ranks, signals);
    char lines[PIPE_BUF + 1] = {};
    if (ending.cause.empty() && read(errors[0], lines, PIPE_BUF) > 0) ending.cause = lines;
    if (ending.status != 0 && !ending.cause.empty()) std::cerr << "error: " + ending.cause + "\n";
    return ending.status;
}

void print_error(const std::string& cause) {
    // Each cause ends in a zero byte, and is short enough for the pipe to keep it whole.
    const std::string cut = cause.substr(0, PIPE_BUF - 1);
    const int parent = number("TRAIN_GPT_ERROR_PIPE", -1);
    if (parent < 0 || write(parent, cut.c_str(), cut.size() + 1) < 0) std::cerr << "error: " + cause + "\n";
}
