#include "gpt/train/launch.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <map>
#include <random>

#include "gpt/train/place.h"
#include "kernels/error.h"

namespace {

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
    const int parent = env_number("TRAIN_GPT_ERROR_PIPE", -1);
    if (parent < 0 || write(parent, cut.c_str(), cut.size() + 1) < 0) std::cerr << "error: " + cause + "\n";
}
