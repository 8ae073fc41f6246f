// The connections of a job, from rank 0 to each other rank, and the watch that they keep on each other.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "gpt/train/place.h"
#include "gpt/train/socket.h"

class Links {
public:
    explicit Links(const Place& place);
    ~Links();

    void add(int peer, Socket socket);

    // Once the job has failed, `receive` throws.
    void send(int peer, std::string_view bytes);
    std::string receive(int peer);

    // Ends the job on every rank, and returns its first cause of failure, which may not be this one. A
    // process that is still running a few seconds later prints the cause and exits.
    std::string stop_job(const std::string& cause);

private:
    // NOLINTNEXTLINE(performance-enum-size): a header has no padding to send
    enum class Kind : uint64_t { data, heartbeat, failure, goodbye };
    struct Header {
        Kind kind;
        uint64_t size;
    };

    struct Link {
        Socket socket;
        std::mutex sending;
        std::deque<std::string> inbox;
        bool left = false;  // after a goodbye
        std::jthread reader;

        void send(Kind kind, std::string_view bytes = {});
    };

    std::vector<Link*> all_links();
    std::string read_all(int peer, Link& link);
    void keep_watch(const std::stop_token& stop);

    const int deadline_seconds_;
    std::mutex mutex_;  // for the inboxes, and what follows
    std::condition_variable_any changed_;
    std::map<int, Link> links_;
    std::optional<std::string> failure_;
    bool closing_ = false;
    std::jthread watch_;
};
