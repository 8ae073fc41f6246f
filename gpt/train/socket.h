// A stream socket that closes itself.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <utility>

class Socket {
public:
    explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
    Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
    ~Socket() {
        if (*this) close(descriptor_);
    }

    explicit operator bool() const { return descriptor_ >= 0; }
    int descriptor() const { return descriptor_; }

    template <class Value>
    void set(int level, int option, const Value& value) const {
        setsockopt(descriptor_, level, option, &value, sizeof value);
    }

    // How long connecting, sending and receiving may go without progress. Time spent suspended does not
    // count.
    void set_timeout(int seconds) const {
        for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) set(SOL_SOCKET, option, timeval{seconds, 0});
    }

    // These move all the bytes or return false, with errno at EAGAIN if that was for the timeout.
    bool send(std::string_view bytes) const {
        return move_all(bytes.size(), [&](size_t done) {
            return ::send(descriptor_, bytes.data() + done, bytes.size() - done, MSG_NOSIGNAL);
        });
    }
    bool receive(void* bytes, size_t size) const {
        return move_all(size, [&](size_t done) {
            return recv(descriptor_, static_cast<char*>(bytes) + done, size - done, 0);
        });
    }

private:
    template <class Move>
    static bool move_all(size_t size, const Move& move) {
        for (size_t done = 0; done < size;) {
            errno = 0;
            const ssize_t moved = move(done);
            if (moved > 0) done += moved;
            if (moved <= 0 && errno != EINTR) return false;
        }
        return true;
    }

    int descriptor_;
};
