// Drives a Verilated core through its AXI4-Stream ports, and checks its handshakes.
// usage: harness FOLDER SAMPLES TIMEOUT RESET_AT RESET_FOR. sim/stalls.py describes the stalls.
// ports.h, written for each core, defines INPUTS and OUTPUTS as lists of PORT(prefix, beats, bytes).
// Where its HANDSHAKE is 0, there is no tready or tlast.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <vector>

#include "Vcore.h"
#include "ports.h"
#include "verilated.h"

struct Port {
  std::string name;
  void* data;
  uint8_t *valid, *ready, *last;
  size_t beats, bytes;
  std::vector<char> stream{}, offered{};
  size_t count = 0;
  bool waiting = false, moved = false, seen_valid = false;
};

static std::string folder;
static uint64_t cycle = 0;

[[noreturn]] static void fault(const std::string& what) {
  std::ofstream(folder + "/fault.txt") << what << " (cycle " << cycle << ").";
  std::exit(1);
}

static std::vector<char> contents(const std::string& name) {
  std::ifstream file(folder + "/" + name + ".bin", std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

int main(int, char** argv) {
  folder = argv[1];
  const size_t samples = std::stoull(argv[2]);
  const uint64_t timeout = std::stoull(argv[3]);
  const uint64_t reset_at = std::stoull(argv[4]), reset_for = std::stoull(argv[5]);
  VerilatedContext context;
  context.randReset(2);  // what has no initial value starts as noise
  context.randSeed(1);
  Vcore core{&context};
  uint8_t high = 1, unread = 0;
#if HANDSHAKE
#define FLAGS(p) &core.p##_tready, &core.p##_tlast
#else
#define FLAGS(p) &high, &unread
#endif
#define PORT(p, beats, bytes) Port{#p, &core.p##_tdata, &core.p##_tvalid, FLAGS(p), beats, bytes},
  std::vector<Port> inputs{INPUTS}, outputs{OUTPUTS};
  for (Port& port : inputs) port.stream = contents(port.name);
  const std::vector<char> pauses = contents("stalls");
  std::vector<uint64_t> finished(samples);
  std::minstd_rand random;
  uint64_t started = 0, quiet = 0;
  size_t place = 0;

  auto clock = [&](bool level) {
    core.aclk = level;
    core.eval();
    cycle += level;
  };
  auto idle = [&](uint64_t cycles, bool reset) {
    core.aresetn = !reset;
    for (Port& port : inputs) *port.valid = port.count = 0;
    for (Port& port : outputs) {
      *port.ready = !HANDSHAKE;
      port.count = port.waiting = port.seen_valid = false;
      port.stream.clear();
    }
    while (cycles--) {
      clock(0);
      for (Port& port : outputs)
        if (reset && *port.valid) fault(port.name + " is valid during a reset");
      clock(1);
    }
    core.aresetn = 1;
  };
  // One cycle of traffic, whose samples begin with number `first`. Gives whether results are due.
  auto step = [&](size_t first) {
    bool held_back = false, moved = false;
    const char* pause = &pauses[place];
    place = (place + inputs.size() + outputs.size()) % pauses.size();
    for (Port& port : inputs) {
      const bool paused = *pause++, more = port.count < samples * port.beats;
      if (*port.valid && !port.moved) continue;
      *port.valid = more && !paused;
      held_back |= more && paused;
      const size_t beat = (first * port.beats + port.count) % (samples * port.beats);
      if (*port.valid) std::memcpy(port.data, &port.stream[beat * port.bytes], port.bytes);
      else std::memset(port.data, 0xA5, port.bytes);
      *port.last = reset_at ? random() & 1 : (port.count + 1) % port.beats == 0;  // it is not read
    }
    for (Port& port : outputs) {  // a sink may wait for valid, so valid must not wait for ready
      const bool paused = *pause++ || (reset_at && !port.seen_valid);
      *port.ready = !HANDSHAKE || !paused;
    }
    clock(0);

    for (Port& port : inputs) {
      moved |= port.moved = *port.valid && *port.ready;
      port.count += port.moved;
      if (port.moved && !started) started = cycle;
    }
    const Port* due = nullptr;
    for (Port& port : outputs) {
      const char* data = static_cast<const char*>(port.data);
      if (port.waiting && (!*port.valid || !std::equal(data, data + port.bytes, port.offered.begin())))
        fault(port.name + " changed a beat before it was taken");
      port.seen_valid |= *port.valid;
      held_back |= port.waiting = *port.valid && !*port.ready;
      if (port.waiting) port.offered.assign(data, data + port.bytes);
      if (*port.valid && port.count < samples * port.beats) {
        if (HANDSHAKE && *port.last != ((port.count + 1) % port.beats == 0))
          fault(port.name + " has tlast wrong");
        if (*port.ready) {
          moved = true;
          port.stream.insert(port.stream.end(), data, data + port.bytes);
          finished[port.count++ / port.beats] = cycle;
        }
      }
      if (!due && port.count < samples * port.beats) due = &port;
    }
    quiet = moved ? 0 : quiet + !held_back;
    if (due && quiet > timeout) fault("it stopped before all results of " + due->name + " were out");
    clock(1);
    return due != nullptr;
  };

  idle(4, true);
  idle(8, false);  // cycles are counted in a core that is up and idle
  if (reset_at) {
    for (uint64_t n = 0; n < reset_at; n++) step(samples - 1);  // leftovers must not pass for results
    idle(reset_for, true);
  }
  while (step(0)) {
  }
  core.final();

  for (Port& port : outputs)
    std::ofstream(folder + "/" + port.name + ".bin", std::ios::binary).write(port.stream.data(), port.stream.size());
  std::ofstream cycles(folder + "/cycles.txt");
  cycles << started;
  for (uint64_t end : finished) cycles << " " << end;
}
