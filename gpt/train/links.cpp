// Each link has a thread that reads it, so a rank learns of a death at once, whatever it is doing. Heartbeats
// catch the deaths that close no socket, such as a machine losing power.
#include "gpt/train/links.h"

#include <chrono>

#include "gpt/train/launch.h"
#include "kernels/error.h"

Links::Links(const Place& place)
    : deadline_seconds_(place.deadline_seconds),
      watch_([this](const std::stop_token& stop) { keep_watch(stop); }) {}

// A peer answers a goodbye or a failure by closing the link, which ends its reader here. Closing first could
// discard our last message.
Links::~Links() {
    watch_ = {};
    {
        const std::lock_guard lock(mutex_);
        closing_ = true;
    }
    for (Link* link : all_links()) link->send(Kind::goodbye);
    for (Link* link : all_links()) link->reader.join();
}

void Links::add(int peer, Socket socket) {
    socket.set_timeout(deadline_seconds_);
    const std::lock_guard lock(mutex_);
    if (failure_) fail(*failure_);
    Link& link = links_.try_emplace(peer, std::move(socket)).first->second;
    link.reader = std::jthread([this, peer, &link] {
        const std::string cause = read_all(peer, link);
        shutdown(link.socket.descriptor(), SHUT_RDWR);
        if (!cause.empty()) stop_job(cause);
    });
}

// A failure to send needs no handling, since the link's reader meets it too.
void Links::Link::send(Kind kind, std::string_view bytes) {
    const Header header{kind, bytes.size()};
    const std::lock_guard lock(sending);
    if (!socket.send({reinterpret_cast<const char*>(&header), sizeof header}) || !socket.send(bytes)) {
        shutdown(socket.descriptor(), SHUT_WR);
    }
}

void Links::send(int peer, std::string_view bytes) { links_.at(peer).send(Kind::data, bytes); }

std::string Links::receive(int peer) {
    Link& link = links_.at(peer);
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !link.inbox.empty() || link.left || failure_; });
    if (link.inbox.empty()) fail(failure_.value_or("internal error: the ranks are out of step"));
    std::string bytes = std::move(link.inbox.front());
    link.inbox.pop_front();
    return bytes;
}

std::string Links::stop_job(const std::string& cause) {
    {
        const std::lock_guard lock(mutex_);
        if (failure_ || closing_) return failure_.value_or(cause);
        failure_ = cause;
    }
    changed_.notify_all();
    for (Link* link : all_links()) link->send(Kind::failure, cause);
    return cause;
}

std::vector<Links::Link*> Links::all_links() {
    const std::lock_guard lock(mutex_);
    std::vector<Link*> all;
    all.reserve(links_.size());
    for (auto& [peer, link] : links_) all.push_back(&link);
    return all;
}

// Returns what went wrong, or nothing after a goodbye.
std::string Links::read_all(int peer, Link& link) {
    for (Header header{}; link.socket.receive(&header, sizeof header);) {
        std::string bytes(header.size, '\0');
        if (!link.socket.receive(bytes.data(), bytes.size())) break;
        if (header.kind == Kind::failure) return bytes;
        const std::lock_guard lock(mutex_);
        if (header.kind == Kind::data) link.inbox.push_back(std::move(bytes));
        link.left = header.kind == Kind::goodbye;
        changed_.notify_all();
        if (link.left) return {};
    }
    const std::string event =
        errno == EAGAIN ? concat("gave no sign of life for ", deadline_seconds_, " s") : "died";
    return concat("rank ", peer, " ", event, "; check its machine, then run again with --resume");
}

void Links::keep_watch(const std::stop_token& stop) {
    // After a failure the training thread gets a while to unwind. It cannot if it waits on a GPU that waits
    // on the dead rank.
    constexpr std::chrono::milliseconds beat{500};
    constexpr int beats_to_unwind = 10;
    for (int beats_since_failure = 0;;) {
        for (Link* link : all_links()) link->send(Kind::heartbeat);
        std::unique_lock lock(mutex_);
        if (changed_.wait_for(lock, stop, beat, [&] { return stop.stop_requested(); })) return;
        if (failure_ && ++beats_since_failure > beats_to_unwind) {
            print_error(*failure_);
            std::_Exit(1);
        }
    }
}
