// One AXI DMA channel in simple mode on each port of a Verilated core.
// A request is a port's index, the most cycles to run, and the buffer of a new transfer, or no
// bytes to ask after the current one. It runs until any transfer ends. The reply has the port's
// state, and once it is idle, what it received.
// channels.h defines CHANNELS as a list of CHANNEL(prefix, bytes of a beat, whether it is an input).

#include <algorithm>
#include <cstring>

#include "Vcore.h"
#include "channels.h"
#include "pipes.h"
#include "verilated.h"

enum State { IDLE, BUSY, FAILED };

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
  auto step = [&] {
    bool ended = false;
    for (Channel& channel : channels) channel.drive();
    core.aclk = 0;
    core.eval();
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
    Channel& channel = channels.at(pipes.number());
    const uint64_t end = cycle + pipes.number();
    std::vector<uint8_t> buffer = pipes.bytes();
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
