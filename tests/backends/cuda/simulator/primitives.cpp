// backends/cuda/device/device.h on the host, after the PTX manual.

#include <algorithm>
#include <bit>
#include <numbers>
#include <utility>

#include "backends/cuda/simulator.h"
#include "backends/cuda/simulator/block.h"
#include "core/error.h"
#include "formats/numbers.h"

namespace farspan::cuda {
namespace {

using simulator::Block;
using simulator::Party;
using simulator::Thread;

const std::vector<float> kFloat16 = [] {
  std::vector<float> all(1 << 16);
  for (size_t bits = 0; bits < all.size(); ++bits) all[bits] = from_f16(static_cast<uint16_t>(bits));
  return all;
}();

template <class Operands>
Operands& operands_of(const Thread& thread) {
  return *static_cast<Operands*>(thread.operands);
}

// The products of a tensor core are exact. The manual leaves the rounding of their sum open; this takes the
// worse, toward zero.
float toward_zero(double sum) {
  const auto near = static_cast<float>(sum);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(near) - (std::abs(near) > std::abs(sum)));
}

Words<4> load_four(bool transposed, int row_offset, Site site) {
  struct Operands {
    int offset;
    Words<4> out;
  } own{row_offset, {}};
  Block& block = Block::current();
  const auto lanes = block.meet_warp(transposed ? "load_matrices_transposed" : "load_matrices", site, &own);
  if (lanes.empty()) return own.out;

  const Party warp{block.thread().party().warp, Party::kSeveral};
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t rows[8][8];
    int last_in_banks[8] = {-1, -1, -1, -1, -1, -1, -1, -1};
    for (int row = 0; row < 8; ++row) {
      const int offset = operands_of<Operands>(lanes[8 * matrix + row]).offset;
      block.check(block.shared().read(warp, offset, 16, rows[row]), "matrix row", offset, site);
      // Rows at one offset are read once.
      const int other = std::exchange(last_in_banks[offset / 16 % 8], offset);
      simulator::counts().bank_conflicts += other >= 0 && other != offset;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const int g = lane / 4;
      const int c = lane % 4 * 2;
      operands_of<Operands>(lanes[lane]).out.at[matrix] = transposed
                                                              ? rows[c][g] | uint32_t{rows[c + 1][g]} << 16
                                                              : rows[g][c] | uint32_t{rows[g][c + 1]} << 16;
    }
  }
  return own.out;
}

}  // namespace

float simulator::dot(const float* a, const float* b, float start) {
  double sum = start;
  for (int k = 0; k < 16; ++k) sum += double{a[k]} * b[k];
  return toward_zero(sum);
}

int thread_index() { return Block::current().thread().index; }
Grid block_index() { return Block::current().index(); }
int opaque(int value) { return value; }
const char* opaque(const char* address) { return address; }

void wait_for_earlier_kernels() { Block::current().thread().has_waited = true; }
void let_next_kernel_start() {}
// A real read, so that ASan holds a prefetch to the bounds of its array.
void prefetch(const void* address) {
  static auto* const volatile checked_copy = &std::memcpy;
  char byte = 0;
  checked_copy(&byte, address, 1);
}

void sync_block(Site site) { Block::current().meet_block(site); }

void sync_warp(Site site) {
  Block& block = Block::current();
  if (!block.meet_warp("sync_warp", site, nullptr).empty()) block.shared().warp_met(thread_index() / kLanes);
}

uint32_t shuffle(uint32_t value, int from_lane, Site site) {
  struct Operands {
    uint32_t value;
    int from;
    uint32_t out;
  } own{value, from_lane, 0};
  if (from_lane < 0 || from_lane >= kLanes)
    Block::current().fail(site, text("there is no lane {}", from_lane));
  const auto lanes = Block::current().meet_warp("shuffle", site, &own);
  for (const Thread& lane : lanes) {
    auto& operands = operands_of<Operands>(lane);
    operands.out = operands_of<Operands>(lanes[operands.from]).value;
  }
  return own.out;
}

uint32_t ballot(bool vote, Site site) {
  uint32_t own = vote;
  const auto lanes = Block::current().meet_warp("ballot", site, &own);
  uint32_t votes = 0;
  for (const Thread& lane : lanes) votes |= operands_of<uint32_t>(lane) << (lane.index % kLanes);
  for (const Thread& lane : lanes) operands_of<uint32_t>(lane) = votes;
  return own;
}

Words<4> load_matrices(int row_offset, Site site) { return load_four(false, row_offset, site); }
Words<4> load_matrices_transposed(int row_offset, Site site) { return load_four(true, row_offset, site); }

void mma(Half format, float (&sums)[4], const Words<4>& a, uint32_t b0, uint32_t b1, Site site) {
  struct Operands {
    float* sums;
    Words<4> a;
    uint32_t b[2];
  } own{sums, a, {b0, b1}};
  const auto lanes = Block::current().meet_warp(format == Half::f16 ? "mma.f16" : "mma.bf16", site, &own);
  if (lanes.empty()) return;

  ++simulator::counts().products;
  double left[16][16];
  double right[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& from = operands_of<Operands>(lanes[lane]);
    for (int half = 0; half < 2; ++half) {
      const auto value_in = [&](uint32_t pair) {
        return unpack(format, static_cast<uint16_t>(pair >> 16 * half));
      };
      const int k = lane % 4 * 2 + half;
      for (int i = 0; i < 4; ++i) left[lane / 4 + i % 2 * 8][k + i / 2 * 8] = value_in(from.a.at[i]);
      for (int i = 0; i < 2; ++i) right[k + i * 8][lane / 4] = value_in(from.b[i]);
    }
  }
  // This is simulator::dot for each of a lane's four sums, in one loop so that they overlap.
  for (int lane = 0; lane < kLanes; ++lane) {
    float* out = operands_of<Operands>(lanes[lane]).sums;
    double exact[4] = {out[0], out[1], out[2], out[3]};
    for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) exact[i] += left[lane / 4 + i / 2 * 8][k] * right[k][lane % 4 * 2 + i % 2];
    }
    for (int i = 0; i < 4; ++i) out[i] = toward_zero(exact[i]);
  }
}

template <int N>
Words<N> load_shared(int offset, Site site) {
  Block& block = Block::current();
  Words<N> out;
  block.check(block.shared().read(block.thread().party(), offset, 4 * N, &out), "load", offset, site);
  return out;
}

template <int N>
void store_shared(int offset, Words<N> words, Site site) {
  Block& block = Block::current();
  block.check(block.shared().write(block.thread().party(), offset, 4 * N, &words), "store", offset, site);
}

uint32_t load_shared_byte(int offset, Site site) {
  return load_shared<1>(offset & ~3, site).at[0] >> offset % 4 * 8 & 0xFF;
}

// An odd offset stays odd, and so is refused.
uint32_t load_shared_half(int offset, Site site) {
  return load_shared<1>(offset & ~2, site).at[0] >> offset % 4 * 8 & 0xFFFF;
}

uint32_t add_shared(int offset, uint32_t addend, Site site) {
  Block& block = Block::current();
  uint32_t before = 0;
  block.check(block.shared().add(block.thread().party(), offset, addend, before), "increment", offset, site);
  return before;
}

void increment_shared(int offset, Site site) { add_shared(offset, 1, site); }

template <int kBytes>
void copy_async(int offset, const void* source, bool wanted, Site site) {
  Block& block = Block::current();
  Thread& thread = block.thread();
  if (reinterpret_cast<uintptr_t>(source) % kBytes != 0) block.fail(site, "the copy's source is misaligned");
  block.check(block.shared().start_copy(thread.party(), offset, kBytes), "copy", offset, site);
  simulator::Copy copy{offset, kBytes, thread.open_group};
  // A real call, which ASan checks although this file is not instrumented.
  static auto* const volatile checked_copy = &std::memcpy;
  if (wanted) checked_copy(&copy.data, source, kBytes);
  thread.copies.push_back(copy);
  thread.site = site;
}

void commit_copies() { ++Block::current().thread().open_group; }

template <int kPending>
void wait_for_copies() {
  Block& block = Block::current();
  Thread& thread = block.thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.open_group - kPending; ++copy) {
    block.shared().land_copy(thread.party(), copy->offset, copy->bytes, &copy->data);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

template Words<1> load_shared(int, Site);
template Words<2> load_shared(int, Site);
template Words<4> load_shared(int, Site);
template void store_shared(int, Words<1>, Site);
template void store_shared(int, Words<2>, Site);
template void store_shared(int, Words<4>, Site);
template void copy_async<4>(int, const void*, bool, Site);
template void copy_async<8>(int, const void*, bool, Site);
template void copy_async<16>(int, const void*, bool, Site);
template void wait_for_copies<0>();
template void wait_for_copies<1>();
template void wait_for_copies<2>();
template void wait_for_copies<3>();
template void wait_for_copies<4>();
template void wait_for_copies<8>();

uint32_t pack(Half format, float low, float high) {
  const auto round = [format](float value) -> uint16_t {
    if (std::isnan(value)) return 0x7FFF;  // a GPU's only NaN, which is not the host's
    return format == Half::f16 ? to_f16(value) : to_bf16(value);
  };
  return round(low) | uint32_t{round(high)} << 16;
}

float unpack(Half format, uint16_t bits) { return format == Half::f16 ? kFloat16[bits] : from_bf16(bits); }

// Float32 holds the products exactly.
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return pack(Half::f16, kFloat16[a & 0xFFFF] * kFloat16[b & 0xFFFF], kFloat16[a >> 16] * kFloat16[b >> 16]);
}

uint32_t subtract_pairs(uint32_t a, uint32_t b) { return multiply_add_pairs(b, 0xBC00BC00, a); }
uint32_t low_twice(uint32_t pair) { return (pair & 0xFFFF) * 0x10001; }
uint32_t high_twice(uint32_t pair) { return (pair >> 16) * 0x10001; }

// An inexact sum goes to the float32 beside it whose last bit is set, which float16 then rounds as it would
// the sum itself.
uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto of = [&](uint32_t pair) { return double{kFloat16[pair >> shift & 0xFFFF]}; };
    const double sum = of(a) * of(b) + of(c);
    const auto near = static_cast<float>(sum);
    if (near == sum || std::bit_cast<uint32_t>(near) % 2 == 1) return near;
    return std::nextafter(near, sum > near ? INFINITY : -INFINITY);
  };
  return pack(Half::f16, half(0), half(16));
}

float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

uint32_t keep_and_set(uint32_t word, uint32_t kept, uint32_t set) { return (word & kept) | set; }

int count_bits(uint32_t bits) { return std::popcount(bits); }

uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t order) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t out = 0;
  for (int i = 0; i < 4; ++i) out |= static_cast<uint32_t>(bytes >> 8 * (order >> 4 * i & 7) & 0xFF) << 8 * i;
  return out;
}

CosSin cos_sin_pi(float half_turns) {
  const double angle = std::numbers::pi * half_turns;
  return {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))};
}

}  // namespace farspan::cuda
