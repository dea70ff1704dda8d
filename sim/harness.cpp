// Drives a Verilated core through its AXI4-Stream ports, and checks its handshakes.
// usage: harness FOLDER SAMPLES TIMEOUT RESET_AT RESET_FOR [BASE]. sim/stalls.py describes the
// stalls. BASE is for a core with external memory: see axi_memory.h.
// ports.h, written for each core, defines INPUTS and OUTPUTS as lists of PORT(prefix, beats, bytes).
// Where its HANDSHAKE is 0, there is no tready or tlast. sim/traffic.py describes a beat's marks.
// Once the results are written, it prints "done". A number on stdin then runs so many more samples
// from FOLDER, with no reset, and the end of stdin ends it.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "Vcore.h"
#include "axi_memory.h"
#include "ports.h"
#include "verilated.h"

struct Port {
  std::string name;
  void* data;
  uint8_t *valid, *ready, *last;
  uint8_t *keep, *user, *is_short, *is_long;  // null if the port has no such pin
  size_t beats, bytes;
  std::vector<char> stream{}, marks{}, offered{};
  size_t count = 0, total = 0, shorts = 0, longs = 0;
  bool waiting = false, moved = false, seen_valid = false;

  size_t keep_bytes() const { return (bytes + 7) / 8; }
  const char* marks_of(size_t beat) const { return &marks[beat * (2 + keep_bytes())]; }
};

// The first overload applies if the core has the member that `get` names.
template <class Get>
static auto pin(Vcore& core, Get get, int) -> decltype(get(core), static_cast<uint8_t*>(nullptr)) {
  return reinterpret_cast<uint8_t*>(get(core));
}
template <class Get>
static uint8_t* pin(Vcore&, Get, long) {
  return nullptr;
}
#define OPTIONAL(name) pin(core, [](auto& c) -> decltype(&c.name) { return &c.name; }, 0)

static std::string folder;
static uint64_t cycle = 0;

[[noreturn]] static void fault(const std::string& what) {
  std::ofstream(folder + "/fault.txt") << what << " (cycle " << cycle << ").";
  std::exit(1);
}

static std::vector<char> contents(const std::string& name) {
  std::ifstream file(folder + "/" + name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

int main(int, char** argv) {
  folder = argv[1];
  size_t samples = std::stoull(argv[2]);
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
#define EXTRAS(p) OPTIONAL(p##_tkeep), OPTIONAL(p##_tuser), OPTIONAL(p##_short), OPTIONAL(p##_long)
#define PORT(p, beats, bytes) Port{#p, &core.p##_tdata, &core.p##_tvalid, FLAGS(p), EXTRAS(p), beats, bytes},
  std::vector<Port> inputs{INPUTS}, outputs{OUTPUTS};
  for (Port& port : inputs) {
    port.stream = contents(port.name + ".bin");
    port.marks = contents(port.name + ".marks");
    port.total = port.stream.size() / port.bytes;
  }
  for (Port& port : outputs) {
    port.marks = contents(port.name + ".marks");
    port.total = samples * port.beats;
  }
  // A reloadable core's last ports load it. Each image serves an equal share of the samples.
  Port* const weights = inputs.back().name == "s_weights" ? &inputs.back() : nullptr;
  Port* const checksum = weights ? &outputs.back() : nullptr;
  const size_t loads = weights ? weights->total / weights->beats : 1;
  if (checksum) checksum->total = loads * checksum->beats;
  uint64_t loaded_at = 0;
  auto has_turn = [&](const Port& port) {
    if (!weights) return true;
    const size_t load = port.count * loads / port.total;
    if (&port != weights)  // with stalls, samples are offered during the load and must wait
      return reset_at ? weights->count > load * weights->beats
                      : checksum->count / checksum->beats > load && cycle > loaded_at + 8;
    return std::all_of(inputs.begin(), inputs.end() - 1,
                       [&](const Port& other) { return other.count * loads >= load * other.total; });
  };
  const std::vector<char> pauses = contents("stalls.bin");
  std::vector<uint64_t> finished(samples);
  uint64_t started = 0, quiet = 0;
  size_t place = 0;

#if MEMORY
  AxiMemory memory(core, fault);
  memory.base = std::stoull(argv[6]);
  memory.stalls = reset_at;
  const std::vector<char> image = contents("image.bin");
  std::copy(image.begin(), image.end(), memory.cells.begin());
  std::vector<std::pair<uint64_t, uint64_t>> traffic(samples);
  uint64_t flagged_cycles = 0;
#endif
  bool memory_stalled = false;

  auto clock = [&](bool level) {
    core.aclk = level;
#if MEMORY
    if (!level) memory.drive();
#endif
    core.eval();
#if MEMORY
    if (!level) memory_stalled = memory.watch();
#endif
    cycle += level;
  };
  auto idle = [&](uint64_t cycles, bool reset) {
    core.aresetn = !reset;
    for (Port& port : inputs) *port.valid = port.count = port.shorts = port.longs = 0;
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
  // One cycle of traffic, which may begin with the last sample. Gives whether results are due.
  auto step = [&](bool last_first) {
    bool held_back = false, moved = false;
    const char* pause = &pauses[place];
    place = (place + inputs.size() + outputs.size()) % pauses.size();
    for (Port& port : inputs) {
      const bool paused = *pause++, more = port.count < port.total && has_turn(port);
      if (*port.valid && !port.moved) continue;
      *port.valid = more && !paused;
      held_back |= more && paused;
      const size_t beat = (port.total - last_first * port.beats + port.count) % port.total;
      if (*port.valid) std::memcpy(port.data, &port.stream[beat * port.bytes], port.bytes);
      else std::memset(port.data, 0xA5, port.bytes);
      const char* marks = port.marks_of(beat);
      *port.last = marks[0];
      if (port.user) *port.user = marks[1];
      if (port.keep) std::memcpy(port.keep, marks + 2, port.keep_bytes());
    }
    for (Port& port : outputs) {  // a sink may wait for valid, so valid must not wait for ready
      const bool paused = *pause++ || (reset_at && !port.seen_valid);
      *port.ready = !HANDSHAKE || (!paused && port.count < port.total);
    }
    clock(0);

    for (Port& port : inputs) {
      moved |= port.moved = *port.valid && *port.ready;
      port.count += port.moved;
      if (port.moved && &port != weights && !started) started = cycle;
      if (port.is_short) port.shorts += *port.is_short;
      if (port.is_long) port.longs += *port.is_long;
    }
    const Port* due = nullptr;
    for (Port& port : outputs) {
      const char* data = static_cast<const char*>(port.data);
      if (port.waiting && (!*port.valid || !std::equal(data, data + port.bytes, port.offered.begin())))
        fault(port.name + " changed a beat before it was taken");
      port.seen_valid |= *port.valid;
      port.waiting = *port.valid && !*port.ready;
      held_back |= port.waiting && port.count < port.total;
      if (port.waiting) port.offered.assign(data, data + port.bytes);
      if (*port.valid && port.count < port.total) {
        const char* marks = port.marks_of(port.count % port.beats);
        if (HANDSHAKE && *port.last != marks[0]) fault(port.name + " has tlast wrong");
        if (port.keep && std::memcmp(port.keep, marks + 2, port.keep_bytes()))
          fault(port.name + " has tkeep wrong");
        if (*port.ready) {
          moved = true;
          port.stream.insert(port.stream.end(), data, data + port.bytes);
#if MEMORY
          traffic[port.count / port.beats] = {memory.read_bytes, memory.written_bytes};
#endif
          (&port == checksum ? loaded_at : finished[port.count / port.beats]) = cycle;
          port.count++;
        }
      }
      if (!due && port.count < port.total) due = &port;
    }
    quiet = moved ? 0 : quiet + !(held_back || memory_stalled);
    if (due && quiet > timeout) fault("it stopped before all results of " + due->name + " were out");
    clock(1);
#if MEMORY
    if (core.dram_error && ++flagged_cycles > 1000) due = nullptr;  // the flag has stayed up
#endif
    if (cycle % 4096 == 0) {
      std::printf("progress %llu\n", static_cast<unsigned long long>(cycle));
      std::fflush(stdout);
    }
    return due != nullptr;
  };

  idle(4, true);
  idle(8, false);  // cycles are counted in a core that is up and idle
  if (reset_at) {
    for (uint64_t n = 0; n < reset_at; n++) step(true);  // leftovers must not pass for results
    idle(reset_for, true);
  }
  auto write_results = [&] {
    for (Port& port : outputs)
      std::ofstream(folder + "/" + port.name + ".bin", std::ios::binary).write(port.stream.data(), port.stream.size());
    for (Port& port : inputs) std::ofstream(folder + "/" + port.name + ".flags") << port.shorts << " " << port.longs;
#if MEMORY
    if (core.dram_error) std::ofstream(folder + "/memory_error.txt");
    std::ofstream moved(folder + "/traffic.txt");
    for (const auto& bytes : traffic) moved << bytes.first << " " << bytes.second << "\n";
#endif
    std::ofstream cycles(folder + "/cycles.txt");
    cycles << started;
    for (uint64_t end : finished) cycles << " " << end;
  };
  // A result can be out before its sample's last beats are in, so those stay in the queue.
  auto requeue = [](std::vector<char>& queue, size_t sent, const std::string& name) {
    const std::vector<char> more = contents(name);
    queue.erase(queue.begin(), queue.begin() + sent);
    queue.insert(queue.end(), more.begin(), more.end());
  };
  auto read_more_samples = [&] {
    for (Port& port : inputs) {
      if (&port == weights) continue;
      requeue(port.stream, port.count * port.bytes, port.name + ".bin");
      requeue(port.marks, port.count * (2 + port.keep_bytes()), port.name + ".marks");
      port.count = 0;
      port.total = port.stream.size() / port.bytes;
    }
    for (Port& port : outputs) {
      if (&port == checksum) continue;
      port.stream.clear();
      port.count = 0;
      port.total = samples * port.beats;
    }
    finished.resize(samples);
#if MEMORY
    traffic.resize(samples);
#endif
  };
  for (;;) {
    while (step(false)) {
    }
    write_results();
    std::puts("\ndone");
    std::fflush(stdout);
    if (std::scanf("%zu", &samples) != 1) break;
    read_more_samples();
  }
  core.final();
}
