#include "backends/cuda/runtime/slot_ring.h"

#include <vector>

#include "backends/cuda/runtime/runtime.h"
#include "core/error.h"

namespace farspan::cuda {
namespace {

class StreamRing final : public SlotRing {
 public:
  StreamRing(Allocator& memory, Stream compute, int64_t slots, int64_t slot_bytes)
      : slot_bytes_(slot_bytes), memory_(slots * slot_bytes, &memory), compute_(compute), read_(slots) {
    for (runtime::OwnEvent& event : read_) event = runtime::make_event();
  }

  void mark_writes() override { runtime::record(written_.get(), compute_); }

  void pass(std::span<const Transfer> transfers, int64_t slots, Sources sources,
            FunctionRef<void(std::byte*)> use) override {
    FARSPAN_INVARIANT(1 <= slots && slots <= std::ssize(read_));
    if (next_ + slots > std::ssize(read_)) next_ = 0;
    const std::span events = std::span(read_).subspan(next_, slots);
    std::byte* data = memory_.data() + next_ * slot_bytes_;
    next_ += slots;

    for (const runtime::OwnEvent& event : events) runtime::make_wait(copies_.get(), event.get());
    if (sources == Sources::being_written) runtime::make_wait(copies_.get(), written_.get());
    for (const auto& [from, offset, bytes] : transfers) {
      FARSPAN_INVARIANT(offset + bytes <= slots * slot_bytes_);
      runtime::copy(data + offset, from, bytes, copies_.get());
    }
    order(copies_.get(), compute_);

    const auto release = [&] {
      for (const runtime::OwnEvent& event : events) runtime::record(event.get(), compute_);
    };
    try {
      use(data);
    } catch (...) {
      release();
      throw;
    }
    release();
  }

  void wait_for_transfers() override { runtime::wait(copies_.get()); }

  void write_back(std::span<const Transfer> transfers, std::byte* to) override {
    order(compute_, write_backs_.get());
    for (const auto& [from, offset, bytes] : transfers)
      runtime::copy(to + offset, from, bytes, write_backs_.get());
  }
  void end_write_backs() override { order(write_backs_.get(), compute_); }

 private:
  void order(Stream first, Stream second) {
    runtime::record(handover_.get(), first);
    runtime::make_wait(second, handover_.get());
  }

  int64_t slot_bytes_;
  Reservation memory_;
  Stream compute_;
  runtime::OwnStream copies_ = runtime::make_stream();
  runtime::OwnStream write_backs_ = runtime::make_stream();
  runtime::OwnEvent written_ = runtime::make_event();
  runtime::OwnEvent handover_ = runtime::make_event();
  std::vector<runtime::OwnEvent> read_;  // an event for each slot, reached when its last reader has ended
  int64_t next_ = 0;
};

}  // namespace

std::unique_ptr<SlotRing> make_slot_ring(Allocator& memory, Stream compute, int64_t slots,
                                         int64_t slot_bytes) {
  return std::make_unique<StreamRing>(memory, compute, slots, slot_bytes);
}

}  // namespace farspan::cuda
