// On one machine the ranks meet at a Unix socket named after the job, which admits only the same user. Across
// machines they meet at a TCP port, and each side shows that it knows the job's name before anything else
// passes.
#include "gpt/train/rendezvous.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <chrono>
#include <cstring>

#include "kernels/error.h"

namespace {

using Clock = std::chrono::steady_clock;
constexpr int greeting_seconds = 2;  // for one attempt, so that a silent stranger holds no one up

// FNV-1a, which unlike std::hash is the same in every build. Each purpose gets a digest of its own.
uint64_t digest(const Place& place, const char* purpose) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const unsigned char c : concat(place.size, " ", place.job, " ", purpose, " ", place.job)) {
        hash = (hash ^ c) * 0x100000001b3;
    }
    return hash;
}

// Below the range that the system gives to outgoing connections.
int port_of(const Place& place) {
    return place.port ? place.port : int(20000 + digest(place, "port") % 9000);
}

std::string meeting_point(const Place& place) {
    return place.one_machine() ? "this machine" : concat(place.host, ":", port_of(place));
}

struct Address {
    sockaddr_storage storage{};
    socklen_t size = 0;

    Address(const void* address, socklen_t size) : size(size) { memcpy(&storage, address, size); }
    const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
    Socket open() const { return Socket(socket(storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0)); }
};

std::vector<Address> addresses_of_rank_zero(const Place& place) {
    if (place.one_machine()) {
        sockaddr_un local{.sun_family = AF_UNIX};  // a name that starts with a zero leaves no file behind
        const size_t length = concat("train_gpt-", getuid(), "-", digest(place, "socket"))
                                  .copy(local.sun_path + 1, sizeof local.sun_path - 1);
        return {{&local, socklen_t(offsetof(sockaddr_un, sun_path) + 1 + length)}};
    }
    // Rank 0's own name often resolves to loopback on its machine, so it listens everywhere, in IPv6 and
    // IPv4.
    const bool loopback = place.host == "localhost" || place.host == "::1" || place.host.starts_with("127.");
    const bool everywhere = place.rank == 0 && !loopback;
    const addrinfo wishes{.ai_flags = everywhere ? AI_PASSIVE : 0, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    const int error = getaddrinfo(everywhere ? nullptr : place.host.c_str(), concat(port_of(place)).c_str(),
                                  &wishes, &found);
    require(error == 0, "cannot find rank 0's machine '", place.host, "': ", gai_strerror(error),
            "; check MASTER_ADDR");
    std::vector<Address> addresses;
    for (const addrinfo* entry = found; entry; entry = entry->ai_next) {
        addresses.emplace(entry->ai_family == AF_INET6 ? addresses.begin() : addresses.end(), entry->ai_addr,
                          entry->ai_addrlen);
    }
    freeaddrinfo(found);
    return addresses;
}

struct Greeting {
    uint64_t proof, rank;
};

bool greet(const Socket& socket, const Place& place) {
    const Greeting greeting{digest(place, place.rank == 0 ? "welcome" : "hello"), uint64_t(place.rank)};
    return socket.send({reinterpret_cast<const char*>(&greeting), sizeof greeting});
}

// The rank at the other end, or -1 if that is a stranger.
int hear_greeting(const Socket& socket, const Place& place) {
    Greeting greeting{};
    const bool known = socket.receive(&greeting, sizeof greeting) && greeting.rank < uint64_t(place.size) &&
                       greeting.proof == digest(place, place.rank == 0 ? "hello" : "welcome");
    return known ? int(greeting.rank) : -1;
}

// Says whether a new connection may go on to the greetings.
bool admit(const Socket& socket, const Place& place) {
    socket.set_timeout(greeting_seconds);
    if (!place.one_machine()) {
        socket.set(IPPROTO_TCP, TCP_NODELAY, 1);
        return true;
    }
    ucred peer{};
    socklen_t size = sizeof peer;
    return getsockopt(socket.descriptor(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
           peer.uid == getuid();
}

Socket listen_for_ranks(const Place& place) {
    int error = 0;
    for (const Address& address : addresses_of_rank_zero(place)) {
        Socket listener = address.open();
        listener.set(SOL_SOCKET, SO_REUSEADDR, 1);
        listener.set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
        if (bind(listener.descriptor(), address.get(), address.size) == 0 &&
            listen(listener.descriptor(), SOMAXCONN) == 0) {
            return listener;
        }
        error = errno;
        if (error == EADDRINUSE) break;
    }
    fail("cannot wait for the other ranks on ", meeting_point(place), ": ", strerror(error),
         "; give this job its own ", place.one_machine() ? "TRAIN_GPT_JOB" : "MASTER_PORT");
}

[[noreturn]] void fail_for_absent(const Place& place, const std::vector<int>& absent) {
    constexpr size_t most_named = 16;
    std::string names = concat(absent.size() == 1 ? "rank " : "ranks ", absent[0]);
    for (size_t i = 1; i < std::min(absent.size(), most_named); ++i) names += concat(", ", absent[i]);
    if (absent.size() > most_named) names += concat(" and ", absent.size() - most_named, " more");
    fail(names, " did not arrive on ", meeting_point(place), " within ", place.deadline_seconds,
         " s; check that every rank started, or raise TRAIN_GPT_DEADLINE");
}

void welcome_ranks(const Place& place, Links& links, Clock::time_point deadline) {
    const Socket listener = listen_for_ranks(place);
    listener.set_timeout(1);
    std::vector<int> absent;
    for (int rank = 1; rank < place.size; ++rank) absent.push_back(rank);
    while (!absent.empty()) {
        if (Clock::now() > deadline) fail_for_absent(place, absent);
        Socket socket(accept4(listener.descriptor(), nullptr, nullptr, SOCK_CLOEXEC));
        const int rank = socket && admit(socket, place) ? hear_greeting(socket, place) : -1;
        if (rank < 0 || !greet(socket, place)) continue;
        require(std::erase(absent, rank) == 1, "two processes claim to be rank ", rank,
                "; give each job its own TRAIN_GPT_JOB");
        links.add(rank, std::move(socket));
    }
}

void join_rank_zero(const Place& place, Links& links, Clock::time_point deadline) {
    const std::vector<Address> addresses = addresses_of_rank_zero(place);
    for (; Clock::now() < deadline; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
        for (const Address& address : addresses) {
            Socket socket = address.open();
            socket.set_timeout(greeting_seconds);
            if (connect(socket.descriptor(), address.get(), address.size) != 0) continue;
            if (!admit(socket, place) || !greet(socket, place)) continue;
            // Rank 0 may be busy with others, and would take a second attempt for a second process.
            socket.set_timeout(place.deadline_seconds);
            if (hear_greeting(socket, place) == 0) return links.add(0, std::move(socket));
        }
    }
    fail_for_absent(place, {0});
}

}  // namespace

void meet(const Place& place, Links& links) {
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds(place.deadline_seconds);
    place.rank == 0 ? welcome_ranks(place, links, deadline) : join_rank_zero(place, links, deadline);
}
