// External memory on a Verilated core's AXI4 master. It checks the protocol and counts the traffic.
// sim/memory_port.py writes memory_settings.h, and explains the timing.
#pragma once

#include "memory_settings.h"

#if MEMORY
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "Vcore.h"

class AxiMemory {
 public:
  std::vector<uint8_t> cells = std::vector<uint8_t>(SIZE_BYTES);  // from the base address on
  uint64_t base = 0, read_bytes = 0, written_bytes = 0;
  bool stalls = false;  // whether all five channels pause at random

  AxiMemory(Vcore& core, std::function<void(const std::string&)> fault) : core_(core), fault_(fault) {
    for (uint8_t& cell : cells) cell = random_();
  }

  // Sets the core's inputs for this cycle.
  void drive() {
    if (!core_.aresetn) return reset();
    now_++;
    if (stalls)
      for (Channel* channel : {&ar_, &r_, &aw_, &w_, &b_}) pause(*channel);
    const bool refreshing = now_ % REFRESH_PERIOD >= REFRESH_PERIOD - REFRESH_CYCLES;
    if (!refreshing) credit_ = std::min<double>(credit_ + BYTES_PER_CYCLE, 3 * BEAT_BYTES);
    const double credit = refreshing ? 0 : credit_;
    const bool can_write = !writes_.empty() && !w_.paused;
    const bool yields = can_write && core_.m_axi_wvalid && read_last_ && credit < 2 * BEAT_BYTES;
    const bool reads = !r_.waiting && !r_.paused && !yields && credit >= BEAT_BYTES && is_due(reads_);
    if (!r_.waiting) offer_read(reads);
    if (!b_.waiting) offer_response(!b_.paused && is_due(responses_));
    core_.m_axi_wready = can_write && credit >= (1 + reads) * BEAT_BYTES;
    core_.m_axi_arready = !ar_.paused && reads_.size() < OUTSTANDING;
    // A slave may wait for data before it takes the address, so data must not wait for it.
    const bool lacks_data = stalls && !core_.m_axi_wvalid;
    core_.m_axi_awready = !aw_.paused && !lacks_data && writes_.size() + responses_.size() < OUTSTANDING;
  }

  // Takes the core's outputs before the clock rises. Gives whether a stall held the core up.
  bool watch() {
    if (!core_.aresetn) {
      if (core_.m_axi_arvalid || core_.m_axi_awvalid || core_.m_axi_wvalid) fault_("m_axi is valid during a reset");
      return false;
    }
    check_flag();
#define ADDRESS(c) Address{core_.m_axi_##c##addr, core_.m_axi_##c##len, core_.m_axi_##c##size, core_.m_axi_##c##burst}
    const Address read = ADDRESS(ar), write = ADDRESS(aw);
    if (moves(ar_, core_.m_axi_arvalid, core_.m_axi_arready, read)) reads_.push_back(burst(read, false));
    if (moves(aw_, core_.m_axi_awvalid, core_.m_axi_awready, write)) writes_.push_back(burst(write, true));
    Beat beat;
    if (core_.m_axi_wvalid) {
      std::memcpy(beat.data, &core_.m_axi_wdata, sizeof beat.data);
      std::memcpy(beat.strobes, &core_.m_axi_wstrb, sizeof beat.strobes);
      beat.last = core_.m_axi_wlast;
    }
    if (moves(w_, core_.m_axi_wvalid, core_.m_axi_wready, beat)) take_write(beat);
    r_.waiting = core_.m_axi_rvalid && !core_.m_axi_rready;
    b_.waiting = core_.m_axi_bvalid && !core_.m_axi_bready;
    if (core_.m_axi_rvalid && core_.m_axi_rready) note_response(core_.m_axi_rresp);
    if (core_.m_axi_bvalid && core_.m_axi_bready) note_response(core_.m_axi_bresp);
    return (ar_.paused && ar_.waiting) || (aw_.paused && aw_.waiting) || (w_.paused && w_.waiting) ||
           (r_.paused && !reads_.empty()) || (b_.paused && !responses_.empty());
  }

 private:
  static const uint8_t SLVERR = 2, INCR = 1;
  static const uint64_t FLAG_CYCLES = 16;  // dram_error must follow an error response within so many

  struct Channel {
    const char* name;
    bool waiting = false, paused = false;
    std::vector<uint8_t> offered{};
    uint32_t odds = 0, left = 0;
  };
  struct Address {
    uint32_t address, length, size, kind;
  };
  struct Beat {
    uint8_t data[BEAT_BYTES], strobes[(BEAT_BYTES + 7) / 8], last;
  };
  struct Burst {
    uint64_t offset, beats, due;
    std::vector<Beat> data{};
  };

  void reset() {
    for (auto* queue : {&reads_, &writes_, &responses_}) queue->clear();
    for (Channel* channel : {&ar_, &r_, &aw_, &w_, &b_}) channel->waiting = false;
    core_.m_axi_arready = core_.m_axi_awready = core_.m_axi_wready = 0;
    core_.m_axi_rvalid = core_.m_axi_bvalid = core_.m_axi_rid = core_.m_axi_bid = 0;
    core_.dram_base = base;
    failed_at_ = flagged_ = 0;
  }

  // Each channel has episodes of its own. Some are long enough to fill or drain the core's FIFOs.
  void pause(Channel& channel) {
    static const uint32_t sixteenths[] = {0, 0, 0, 0, 2, 8, 14, 16};
    if (!channel.left--) {
      channel.odds = sixteenths[random_() % 8];
      channel.left = 1u << random_() % 12;
    }
    channel.paused = channel.odds && random_() % 16 < channel.odds;
  }

  bool is_due(const std::deque<Burst>& queue) const { return !queue.empty() && queue.front().due <= now_; }

  template <class Payload>
  bool moves(Channel& channel, bool valid, bool ready, const Payload& payload) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(&payload);
    if (channel.waiting && (!valid || std::memcmp(bytes, channel.offered.data(), sizeof payload)))
      fault_(std::string("m_axi changed its ") + channel.name + " channel before it was taken");
    channel.waiting = valid && !ready;
    if (channel.waiting) channel.offered.assign(bytes, bytes + sizeof payload);
    return valid && ready;
  }

  Burst burst(const Address& request, bool writes) {
    const uint64_t beats = request.length + 1, bytes = beats * BEAT_BYTES, offset = request.address - base;
    auto refuse = [&](const char* why) {
      fault_(std::string(writes ? "a write of " : "a read of ") + std::to_string(bytes) + " bytes at offset " +
             std::to_string(static_cast<int64_t>(offset)) + " on m_axi " + why);
    };
    if (request.kind != INCR || 1u << request.size != BEAT_BYTES) refuse("is not an INCR burst of whole beats");
    if (request.address % BEAT_BYTES) refuse("is not aligned");
    if (request.address % PAGE_BYTES + bytes > PAGE_BYTES) refuse("crosses a 4 KiB boundary");
    if (request.address < base || offset + bytes > SIZE_BYTES) refuse("leaves the core's region");
    if (writes && offset < IMAGE_BYTES) refuse("overwrites the image");
    return {offset, beats, now_ + READ_LATENCY};
  }

  uint8_t response(const char* transfer) {
    if (failing_ != transfer) return 0;
    failing_.clear();
    return SLVERR;
  }

  void offer_read(bool valid) {
    core_.m_axi_rvalid = valid;
    core_.m_axi_rresp = valid ? response("read") : SLVERR;  // it means nothing without rvalid
    auto* data = reinterpret_cast<uint8_t*>(&core_.m_axi_rdata);
    if (!valid) return void(std::memset(data, 0xA5, BEAT_BYTES));
    Burst& oldest = reads_.front();
    std::memcpy(data, &cells[oldest.offset], BEAT_BYTES);
    oldest.offset += BEAT_BYTES;
    core_.m_axi_rlast = !--oldest.beats;
    if (!oldest.beats) reads_.pop_front();
    credit_ -= BEAT_BYTES;
    read_bytes += BEAT_BYTES;
    read_last_ = true;
  }

  void take_write(const Beat& beat) {
    Burst& oldest = writes_.front();
    oldest.data.push_back(beat);
    if (beat.last != (oldest.data.size() == oldest.beats)) fault_("m_axi has wlast wrong");
    if (beat.last) {
      oldest.due = now_ + WRITE_LATENCY;
      responses_.push_back(std::move(oldest));
      writes_.pop_front();
    }
    credit_ -= BEAT_BYTES;
    written_bytes += BEAT_BYTES;
    read_last_ = false;
  }

  // AXI orders a read after a write only once the response has come, so the data lands only now.
  void offer_response(bool valid) {
    core_.m_axi_bvalid = valid;
    core_.m_axi_bresp = valid ? response("write") : SLVERR;
    if (!valid) return;
    uint8_t* cell = &cells[responses_.front().offset];
    for (const Beat& beat : responses_.front().data)
      for (size_t n = 0; n < BEAT_BYTES; n++, cell++)
        if (beat.strobes[n / 8] >> n % 8 & 1) *cell = beat.data[n];
    responses_.pop_front();
  }

  void note_response(uint8_t code) {
    if (code && !failed_at_) failed_at_ = now_;
  }

  void check_flag() {
    const bool is_due = flagged_ || (failed_at_ && now_ > failed_at_ + FLAG_CYCLES);
    if (core_.dram_error && !failed_at_) fault_("dram_error is high with no error response");
    if (!core_.dram_error && is_due) fault_("dram_error is low after an error response");
    flagged_ = core_.dram_error;
  }

  Vcore& core_;
  std::function<void(const std::string&)> fault_;
  std::string failing_ = std::getenv("HWEXPORT_MEMORY_FAILS");  // the first such transfer gets SLVERR
  std::mt19937 random_{1};
  Channel ar_{"AR"}, r_{"R"}, aw_{"AW"}, w_{"W"}, b_{"B"};
  std::deque<Burst> reads_, writes_, responses_;
  uint64_t now_ = 0, failed_at_ = 0;
  double credit_ = 0;
  bool read_last_ = false, flagged_ = false;
};
#endif
