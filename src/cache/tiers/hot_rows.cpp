#include "cache/tiers/hot_rows.h"

#include <algorithm>
#include <array>
#include <future>
#include <numeric>
#include <utility>

#include "formats/numbers.h"

namespace farspan {
namespace {

// Small reads wait for the disk one by one, so several threads share them.
constexpr int64_t kMaxReaders = 8;
constexpr int64_t kMinReadsEach = 48;

}  // namespace

HotRows::HotRows(size_t track, const TrackLayout& layout, const TierSizes& sizes, Residency& residency,
                 DiskTier& disk)
    : track_(track),
      page_rows_(layout.page_rows),
      row_bytes_(layout.page_bytes / layout.page_rows),
      first_index_(sizes.gathered_slots * page_rows_),
      capacity_(sizes.hot_pages * page_rows_),
      residency_(residency),
      disk_(disk) {}

void HotRows::gather(const Batch& batch, const Source& whole, TrackReader::VisitTokens visit) {
  const int64_t tokens = whole.indices.shape[0];
  const int64_t k = whole.indices.shape[1];
  const auto is_resident = [&](PageId page) { return page < 0 || residency_.slot_of(track_, page) >= 0; };
  if (std::ranges::all_of(batch.block_table, is_resident)) return visit(whole, 0, tokens);

  if (identity_table_.empty()) {
    identity_table_.resize((first_index_ + capacity_) / page_rows_);
    std::iota(identity_table_.begin(), identity_table_.end(), 0);
  }
  grow(k, std::ssize(rows_) + tokens * k);
  std::vector<int32_t> indices;
  for (int64_t begin = 0, end = 0, sequence = 0; begin < tokens; begin = end) {
    ++round_;
    rows_in_round_ = 0;
    indices.clear();
    for (; end < tokens && (end == begin || rows_in_round_ + k <= granted_); ++end) {
      while (end >= *whole.sequences.query_starts.at<int32_t>(sequence + 1)) ++sequence;
      const PageId* pages = &batch.block_table[sequence * batch.table_width];
      for (const int32_t row : std::span(whole.indices.at<int32_t>(end), k)) {
        indices.push_back(row < 0 ? -1 : index_of(pages[row / page_rows_], row % page_rows_));
      }
    }
    fetch();
    const std::array starts{0, static_cast<int32_t>(end - begin)};
    visit({.pages = whole.pages,
           .sequences = {Tensor::dense(starts.data(), DType::i32, {2}),
                         Tensor::dense(identity_table_.data(), DType::i32, {1, std::ssize(identity_table_)})},
           .indices = Tensor::dense(indices.data(), DType::i32, {end - begin, k})},
          begin, end);
  }
}

// One token's rows must fit, however short of memory the machine is.
void HotRows::grow(int64_t min_rows, int64_t wanted_rows) {
  while (granted_ < std::min(capacity_, wanted_rows) &&
         (residency_.take_memory(page_rows_ * row_bytes_) || granted_ < min_rows)) {
    granted_ += page_rows_;
  }
}

int32_t HotRows::index_of(PageId page, int64_t row) {
  if (const int32_t slot = residency_.slot_of(track_, page); slot >= 0)
    return static_cast<int32_t>(slot * page_rows_ + row);
  const int64_t key = residency_.serial_of(page) * page_rows_ + row;
  const auto [found, is_new] = by_key_.try_emplace(key);
  if (is_new) {
    found->second = make_room();
    rows_[found->second] = {.key = key};
    const DiskPage& copy = residency_.copy_of(page);
    reads_.push_back({copy.run, copy.index * page_rows_ + row,
                      residency_.address(track_, 0) + (first_index_ + found->second) * row_bytes_});
  }
  Row& hot = rows_[found->second];
  hot.again = !is_new;
  if (std::exchange(hot.round, round_) != round_) ++rows_in_round_;
  return static_cast<int32_t>(first_index_ + found->second);
}

// The clock algorithm: a row that was chosen again gets one more turn of the hand.
int32_t HotRows::make_room() {
  if (std::ssize(rows_) < granted_) {
    rows_.emplace_back();
    return static_cast<int32_t>(rows_.size() - 1);
  }
  do {
    hand_ = (hand_ + 1) % rows_.size();
  } while (rows_[hand_].round == round_ || std::exchange(rows_[hand_].again, false));
  by_key_.erase(rows_[hand_].key);
  return static_cast<int32_t>(hand_);
}

void HotRows::fetch() {
  std::vector<DiskTier::Read> reads = std::exchange(reads_, {});
  std::ranges::sort(reads, {},
                    [](const DiskTier::Read& read) { return std::pair(read.run.get(), read.record); });
  const int64_t readers = std::clamp<int64_t>(std::ssize(reads) / kMinReadsEach, 1, kMaxReaders);
  const auto read_part = [&](int64_t reader) {
    disk_.read(track_, {reads.begin() + std::ssize(reads) * reader / readers,
                        reads.begin() + std::ssize(reads) * (reader + 1) / readers});
  };
  try {
    std::vector<std::future<void>> others;
    for (int64_t reader = 1; reader < readers; ++reader)
      others.push_back(std::async(kOnAThreadIfAny, read_part, reader));
    read_part(0);
    for (std::future<void>& other : others) other.get();
  } catch (...) {
    rows_.clear();  // Some of the rows were never read.
    by_key_.clear();
    throw;
  }
}

}  // namespace farspan
