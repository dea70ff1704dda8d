// One AXI DMA channel in simple mode on each port of a Verilated core.
// A request is a port's index, the most cycles to run, and the buffer of a new transfer, or no
// bytes to ask after the current one. It runs until any transfer ends. The reply has the port's
// state, and once it is idle, what it received.
// With external memory, the indices after the ports' are those of `MemoryRequest`.
// channels.h defines CHANNELS as a list of CHANNEL(prefix, bytes of a beat, whether it is an input).

#include <algorithm>
#include <cstring>

#include "Vcore.h"
#include "channels.h"
#include "axi_memory.h"
#include "pipes.h"
#include "verilated.h"

enum State { IDLE, BUSY, FAILED };
// In place of the cycles, these have: the memory's address, the base for the core, and nothing.
enum MemoryRequest { FLUSH, SET_BASE, GET_ERROR };

struct Channel {
  uint8_t *data, *keep, *valid, *ready, *last;
  size_t bytes;
  bool sends;
  State state = IDLE;
  std::vector<uint8_t> buffer{};
  size_t done = 0;

  void drive() {
    *(sends ? valid : ready) = state == BUSY;
    if (!sends || state != BUSY) return;
    const size_t count = std::min(bytes, buffer.size() - done);
    std::memset(data, 0xA5, bytes);
    std::memcpy(data, &buffer[done], count);
    std::memset(keep, 0, (bytes + 7) / 8);
    for (size_t n = 0; n < count; n++) keep[n / 8] |= 1 << n % 8;
    *last = done + count == buffer.size();
  }

  // Gives whether the transfer ended. A packet that outgrows its buffer is an error.
  bool watch() {
    if (state != BUSY || !*valid || !*ready) return false;
    for (size_t n = 0; n < bytes && state == BUSY; n++) {
      if (!(keep[n / 8] >> n % 8 & 1)) continue;
      if (done == buffer.size()) state = FAILED;
      else buffer[done++] = data[n];
    }
    if (state == BUSY && *last) state = IDLE;
    return state != BUSY;
  }
};

int main() {
  Pipes pipes;
  VerilatedContext context;
  context.randReset(2);  // what has no initial value starts as noise
  context.randSeed(1);
  Vcore core{&context};
#define BYTES(pin) reinterpret_cast<uint8_t*>(&core.pin)
#define CHANNEL(p, bytes, sends) \
  Channel{BYTES(p##_tdata), BYTES(p##_tkeep), &core.p##_tvalid, &core.p##_tready, &core.p##_tlast, bytes, sends},
  std::vector<Channel> channels{CHANNELS};
  uint64_t cycle = 0;
#if MEMORY
  AxiMemory memory(core, [](const std::string& what) {
    std::fprintf(stderr, "The Verilog is faulty: %s.\n", what.c_str());
    std::exit(1);
  });
#endif
  auto step = [&] {
    bool ended = false;
    for (Channel& channel : channels) channel.drive();
    core.aclk = 0;
#if MEMORY
    memory.drive();
#endif
    core.eval();
#if MEMORY
    memory.watch();
#endif
    for (Channel& channel : channels) ended |= channel.watch();
    core.aclk = 1;
    core.eval();
    cycle++;
    return ended;
  };

  core.aresetn = 0;
  while (cycle < 16) step();
  core.aresetn = 1;
  for (;;) {
    const uint64_t index = pipes.number(), number = pipes.number(), end = cycle + number;
    std::vector<uint8_t> buffer = pipes.bytes();
#if MEMORY
    if (index >= channels.size()) {
      if (index - channels.size() == SET_BASE) core.dram_base = number;
      if (index - channels.size() == FLUSH) {
        memory.base = number;
        std::copy_n(buffer.begin(), SIZE_BYTES, memory.cells.begin());
      }
      pipes.reply(cycle, core.dram_error, {});
      continue;
    }
#endif
    Channel& channel = channels.at(index);
    if (!buffer.empty()) {
      channel.buffer = buffer;
      channel.done = 0;
      channel.state = BUSY;
    }
    while (cycle < end && channel.state == BUSY && !step()) {
    }
    const size_t count = channel.state == IDLE ? channel.done : 0;
    pipes.reply(cycle, channel.state, {channel.buffer.begin(), channel.buffer.begin() + count});
  }
}
