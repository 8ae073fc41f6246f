#include "gpt/train/tensorboard.h"

#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <format>
#include <nlohmann/json.hpp>

#include "kernels/error.h"

namespace {

template <class Number>
std::string raw(Number number) {
    return std::string(bytes_of(std::array{number}));
}

// Protocol buffers: a field is its number and wire type, then its value.
std::string varint(uint64_t value) {
    std::string bytes;
    for (; value >= 0x80; value >>= 7) bytes += char(value | 0x80);
    return bytes + char(value);
}
std::string integer_field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string double_field(int number, double value) { return varint(number << 3 | 1) + raw(value); }
std::string bytes_field(int number, const std::string& value) {
    return varint(number << 3 | 2) + varint(value.size()) + value;
}
std::string float_field(int number, float value) { return varint(number << 3 | 5) + raw(value); }

// The field numbers of TensorBoard's event.proto and summary.proto.
constexpr int event_wall_time = 1, event_step = 2, event_file_version = 3, event_summary = 5,
              event_session_log = 7;
constexpr int session_status = 1, session_started = 1, summary_value = 1, value_tag = 1, value_number = 2;

// TFRecord follows each part of a record with its CRC-32C, rotated and offset.
std::string with_checksum(const std::string& bytes) {
    uint32_t crc = ~0U;
    for (const uint8_t byte : bytes) {
        crc ^= byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
    }
    return bytes + raw<uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8);
}

double now() {
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// TensorBoard reads a folder's files in the order of their names.
EventFile::EventFile(const fs::path& folder, int64_t first_step)
    : path_(folder / std::format("events.out.tfevents.{:.6f}", now())), file_(path_, std::ios::binary) {
    write_event(0, bytes_field(event_file_version, "brain.Event:2"));
    write_event(first_step, bytes_field(event_session_log, integer_field(session_status, session_started)));
}

void EventFile::write(const nlohmann::ordered_json& line) {
    std::string values;
    for (const auto& [name, value] : line.items()) {
        if (name == "step" || !value.is_number() || !std::isfinite(value.get<double>())) continue;
        values += bytes_field(summary_value, bytes_field(value_tag, name) + float_field(value_number, value));
    }
    write_event(line.at("step"), bytes_field(event_summary, values));
}

void EventFile::write_event(int64_t step, std::string_view fields) {
    const std::string event =
        concat(double_field(event_wall_time, now()), integer_field(event_step, step), fields);
    file_ << with_checksum(raw<uint64_t>(event.size())) << with_checksum(event) << std::flush;
    require(file_.good(), "cannot write ", path_.string(), ": make room, then --resume");
}
