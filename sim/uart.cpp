// A serial adapter on the pins osc, rx and tx of a Verilated board.
// A request is a bit's length in 1/65536 cycles, the most cycles to run, how many bytes to wait
// for, and bytes to send. The reply has the bytes that came.

#include <deque>

#include "Vcore.h"
#include "pipes.h"
#include "verilated.h"

static const uint64_t ONE_CYCLE = 65536, POWER_ON_CYCLES = 20000;

int main() {
  Pipes pipes;
  VerilatedContext context;
  context.randReset(2);  // what has no initial value starts as noise
  context.randSeed(1);
  Vcore board{&context};
  uint64_t cycle = 0, next_edge = 0, next_sample = 0;
  std::deque<bool> levels;
  unsigned sampled = 0, shifted = 0;
  auto clock = [&] {
    board.osc = 0;
    board.eval();
    board.osc = 1;
    board.eval();
    cycle++;
  };

  board.rx = 1;
  while (cycle < POWER_ON_CYCLES) clock();
  for (;;) {
    const uint64_t bit = pipes.number(), end = cycle + pipes.number(), wanted = pipes.number();
    if (levels.empty() && next_edge < cycle * ONE_CYCLE) next_edge = cycle * ONE_CYCLE;
    for (unsigned byte : pipes.bytes())
      for (unsigned n = 0; n < 10; n++) levels.push_back((byte << 1 | 512) >> n & 1);
    std::vector<uint8_t> received;
    for (; cycle < end; clock()) {
      const uint64_t now = cycle * ONE_CYCLE;
      if (!levels.empty() && now >= next_edge) {
        board.rx = levels.front();
        levels.pop_front();
        next_edge += bit;
      }
      if (!sampled) {
        // Like a USB adapter, it hands bytes over once the line pauses.
        if (received.size() >= wanted && now > next_sample + bit) break;
        if (!board.tx) {
          sampled = 1;
          next_sample = now + bit + bit / 2;
        }
      } else if (now >= next_sample) {
        if (sampled == 9 && board.tx) received.push_back(shifted);
        shifted = (shifted >> 1 | board.tx << 7) & 255;
        sampled = (sampled + 1) % 10;
        next_sample += bit;
      }
    }
    pipes.reply(cycle, 0, received);
  }
}
