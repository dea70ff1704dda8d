// Drives a Verilated core through its AXI4-Stream ports, and checks its handshakes.
// usage: harness FOLDER SAMPLES SEED PATIENCE. A seed of 0 means no stalls.
// ports.h, written for each core, defines INPUTS and OUTPUTS as lists of PORT(prefix, beats, bytes).
// Where its HANDSHAKE is 0, there is no tready or tlast, and all inputs stall together.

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
  uint64_t change = 0;
  unsigned odds = 0;
  bool waiting = false, moved = false;
};

static std::string folder;

[[noreturn]] static void fault(const std::string& what, uint64_t cycle) {
  std::ofstream(folder + "/fault.txt") << what << " (cycle " << cycle << ").";
  std::exit(1);
}

int main(int, char** argv) {
  folder = argv[1];
  const size_t samples = std::stoull(argv[2]);
  const uint64_t seed = std::stoull(argv[3]), patience = std::stoull(argv[4]);
  VerilatedContext context;
  context.randReset(2);  // what has no initial value starts as noise
  context.randSeed(1);
  Vcore core{&context};
  uint8_t high = 1;
#if HANDSHAKE
#define FLAGS(p) &core.p##_tready, &core.p##_tlast
#else
#define FLAGS(p) &high, &high
#endif
#define PORT(p, beats, bytes) Port{#p, &core.p##_tdata, &core.p##_tvalid, FLAGS(p), beats, bytes},
  std::vector<Port> inputs{INPUTS}, outputs{OUTPUTS};

  // Each port passes through moods, from never stalling to a pause that backs the pipeline up.
  std::mt19937_64 random(seed);
  auto stalls = [&](Port& port, uint64_t cycle) {
    if (seed == 0) return false;
    if (cycle >= port.change) {
      static const unsigned moods[] = {0, 16, 64, 112, 128};
      port.odds = moods[random() % 5];
      port.change = cycle + 1 + random() % (random() % 4 ? 64 : patience / 8);
    }
    return random() % 128 < port.odds;
  };

  for (Port& port : inputs) {
    std::ifstream file(folder + "/" + port.name + ".bin", std::ios::binary);
    port.stream.assign(std::istreambuf_iterator<char>(file), {});
    std::memset(port.data, 0, port.bytes);
    *port.valid = *port.last = 0;
  }
  for (Port& port : outputs) *port.ready = 0;
  core.aresetn = 0;
  for (int edge = 0; edge < 8; edge++) {
    core.aclk = edge & 1;
    core.eval();
  }
  core.aresetn = 1;
  for (int edge = 0; edge < 16; edge++) {  // cycles are counted in a core that is up and idle
    core.aclk = edge & 1;
    core.eval();
  }

  std::vector<uint64_t> finished(samples);
  uint64_t started = UINT64_MAX, quiet = 0;
  for (uint64_t cycle = 0;; cycle++) {
    bool held_back = false, done = true;
    for (Port& port : inputs) {
      if (*port.valid && !port.moved) continue;
      const bool more = port.count < samples * port.beats;
      const bool follows = !HANDSHAKE && &port != &inputs[0];
      *port.valid = follows ? *inputs[0].valid : more && !stalls(port, cycle);
      held_back |= more && !*port.valid;
      if (*port.valid) std::memcpy(port.data, &port.stream[port.count * port.bytes], port.bytes);
      else std::memset(port.data, 0xA5, port.bytes);
      *port.last = (port.count + 1) % port.beats == 0;
    }
    for (Port& port : outputs) *port.ready = !HANDSHAKE || !stalls(port, cycle);
    core.aclk = 0;
    core.eval();

    bool moved = false;
    for (Port& port : inputs) {
      moved |= port.moved = *port.valid && *port.ready;
      port.count += port.moved;
      if (port.moved) started = std::min(started, cycle);
    }
    for (Port& port : outputs) {
      const char* data = static_cast<const char*>(port.data);
      if (port.waiting && (!*port.valid || !std::equal(data, data + port.bytes, port.offered.begin())))
        fault(port.name + " changed a beat before it was taken", cycle);
      port.waiting = *port.valid && !*port.ready;
      held_back |= port.waiting;
      if (port.waiting) port.offered.assign(data, data + port.bytes);
      if (*port.valid && *port.ready && port.count < samples * port.beats) {
        moved = true;
        port.stream.insert(port.stream.end(), data, data + port.bytes);
        if (*port.last != (++port.count % port.beats == 0)) fault(port.name + " has tlast wrong", cycle);
        if (*port.last) finished[port.count / port.beats - 1] = cycle;
      }
      done &= port.count == samples * port.beats;
    }
    if (done) break;
    quiet = moved ? 0 : quiet + !held_back;
    if (quiet > patience) fault("it stopped before all results were out", cycle);
    core.aclk = 1;
    core.eval();
  }
  core.final();

  for (Port& port : outputs)
    std::ofstream(folder + "/" + port.name + ".bin", std::ios::binary).write(port.stream.data(), port.stream.size());
  std::ofstream cycles(folder + "/cycles.txt");
  cycles << (started == UINT64_MAX ? 0 : started);
  for (uint64_t cycle : finished) cycles << " " << cycle;
}
