// A harness's requests come on stdin, and its replies leave on what was stdout.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

class Pipes {
 public:
  // Whatever the Verilog prints goes to stderr from here on.
  Pipes() : replies_(fdopen(dup(1), "wb")) { dup2(2, 1); }

  uint64_t number() {
    uint64_t value;
    take(&value, sizeof value);
    return value;
  }
  std::vector<uint8_t> bytes() {
    std::vector<uint8_t> data(number());
    take(data.data(), data.size());
    return data;
  }
  void reply(uint64_t cycle, uint64_t status, const std::vector<uint8_t>& data) {
    const uint64_t numbers[] = {cycle, status, data.size()};
    std::fwrite(numbers, sizeof numbers, 1, replies_);
    std::fwrite(data.data(), 1, data.size(), replies_);
    std::fflush(replies_);
  }

 private:
  void take(void* place, size_t size) {
    if (std::fread(place, 1, size, stdin) != size) std::exit(0);  // the host has closed the pipe
  }
  FILE* replies_;
};
