#include "cache/tiers/scans.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "core/integers.h"

namespace farspan {
namespace {

// Cuts the ranges of a source to some rows of some of its sequences.
class RangeCutter {
 public:
  explicit RangeCutter(const Source& whole) : whole_(whole), ranges_(whole.ranges.shape.elements()) {}

  void add(int64_t sequence, int64_t begin, int64_t end) {
    const int32_t* starts = whole_.sequences.query_starts.at<int32_t>();
    for (int64_t token = starts[sequence]; token < starts[sequence + 1]; ++token) {
      for (const int side : {0, 1}) {
        ranges_[2 * token + side] =
            static_cast<int32_t>(std::clamp<int64_t>(*whole_.ranges.at<int32_t>(token, side), begin, end));
      }
      any_ |= ranges_[2 * token] < ranges_[2 * token + 1];
    }
  }

  // Visits the ranges that have been added since the last call.
  void show(Source source, FunctionRef<void(const Source&)> visit) {
    source.ranges = Tensor::dense(ranges_.data(), DType::i32, whole_.ranges.shape);
    if (std::exchange(any_, false)) visit(source);
    std::ranges::fill(ranges_, 0);
  }

 private:
  const Source& whole_;
  std::vector<int32_t> ranges_;
  bool any_ = false;
};

}  // namespace

Scans::Scans(const CacheLayout& layout, const TierSizes& sizes, Residency& residency, DiskTier& disk)
    : layout_(layout), buffer_bytes_(sizes.buffer_bytes), residency_(residency), disk_(disk) {
  for (int64_t i = 0; i < sizes.buffers; ++i)
    ring_.push_back({Reservation(sizes.buffer_bytes + DiskTier::slack_for(sizes.buffer_bytes))});
}

int64_t Scans::bytes_in_use() const {
  return buffer_bytes_ *
         std::ranges::count_if(ring_, [](const Buffer& buffer) { return !buffer.from_disk.empty(); });
}

std::span<const PageId> Scans::pages_of(int64_t sequence) const {
  const int64_t tokens = batch_->positions[batch_->query_starts[sequence + 1] - 1] + 1;
  return std::span(batch_->block_table)
      .subspan(sequence * batch_->table_width, ceil_div(tokens, layout_.page_tokens));
}

void Scans::begin_step(const Batch& batch) {
  end_step();
  batch_ = &batch;
  pieces_.clear();
  next_ = started_ = 0;
  for (size_t track = 0; track < layout_.tracks.size(); ++track) {
    if (!layout_.tracks[track].pool && layout_.tracks[track].spec.top_k == 0) list_pieces(track);
  }
  read_ahead();
}

void Scans::end_step() {
  for (Buffer& buffer : ring_) buffer.filled = {};
}

void Scans::list_pieces(size_t track) {
  const int64_t segment = kSegmentKeys / layout_.tracks[track].page_rows;
  const int64_t stretch =
      std::max(segment, buffer_bytes_ / layout_.tracks[track].page_bytes / segment * segment);
  int64_t missing = 0;
  for (int64_t start = 0; start < batch_->table_width; start += stretch) {
    const auto earlier = std::ssize(pieces_);
    for (int64_t sequence = 0; sequence + 1 < std::ssize(batch_->query_starts); ++sequence) {
      const std::span<const PageId> pages = pages_of(sequence);
      Piece piece{track, std::numeric_limits<int64_t>::max(), 0, {}};
      for (int64_t index = start; index < std::min(start + stretch, std::ssize(pages)); ++index) {
        if (residency_.slot_of(track, pages[index]) >= 0) continue;
        piece.first = std::min(piece.first, index / segment * segment);
        piece.end = std::min(round_up(index + 1, segment), std::ssize(pages));
      }
      if (piece.end == 0) continue;
      // Sequences that share a page share all before it, at least in their contents.
      auto same = std::find_if(pieces_.begin() + earlier, pieces_.end(), [&](const Piece& other) {
        return other.first == piece.first && other.end == piece.end &&
               pages_of(other.sequences[0])[piece.end - 1] == pages[piece.end - 1];
      });
      if (same == pieces_.end()) {
        missing += piece.end - piece.first;
        same = pieces_.insert(same, piece);
      }
      same->sequences.push_back(sequence);
    }
  }
  residency_.expect_arrivals(track, missing);
}

void Scans::read_ahead() {
  for (; started_ < std::min(pieces_.size(), next_ + ring_.size()); ++started_) {
    const Piece& piece = pieces_[started_];
    Buffer& buffer = ring_[started_ % ring_.size()];
    std::vector<DiskTier::Read> reads;
    buffer.from_disk.clear();
    for (const PageId page : pages_of(piece.sequences[0]).subspan(piece.first, piece.end - piece.first)) {
      std::byte* target =
          buffer.memory.data() + buffer.from_disk.size() * layout_.tracks[piece.track].page_bytes;
      buffer.from_disk.push_back(residency_.slot_of(piece.track, page) < 0);
      if (buffer.from_disk.back())
        reads.push_back({residency_.copy_of(page).run, residency_.copy_of(page).index, target});
    }
    buffer.filled = std::async(kOnAThreadIfAny, [&disk = disk_, track = piece.track,
                                                 reads = std::move(reads)] { disk.read(track, reads); });
  }
}

// Pages that are in memory join the others only now, since the step may just have written to them.
const Scans::Buffer& Scans::take_next() {
  const Piece& piece = pieces_[next_];
  Buffer& buffer = ring_[next_ % ring_.size()];
  buffer.filled.get();
  const int64_t bytes = layout_.tracks[piece.track].page_bytes;
  for (int64_t i = 0; i < piece.end - piece.first; ++i) {
    const PageId page = pages_of(piece.sequences[0])[piece.first + i];
    std::byte* staged = buffer.memory.data() + i * bytes;
    if (buffer.from_disk[i]) {
      residency_.offer(piece.track, page, staged);
    } else {
      std::memcpy(staged, residency_.address(piece.track, residency_.slot_of(piece.track, page)), bytes);
    }
  }
  return buffer;
}

void Scans::scan(size_t track, const Source& whole, FunctionRef<void(const Source&)> visit) {
  const std::span own(std::ranges::lower_bound(pieces_, track, {}, &Piece::track),
                      std::ranges::upper_bound(pieces_, track, {}, &Piece::track));
  if (own.empty()) return visit(whole);
  // The model reads its tracks out of order.
  if (const size_t first = own.data() - pieces_.data(); first != next_) {
    end_step();
    next_ = started_ = first;
    read_ahead();
  }

  const TrackLayout& layout = layout_.tracks[track];
  const int64_t width = batch_->table_width;
  std::vector<int32_t> table(batch_->block_table.size());
  std::vector<int64_t> done(batch_->query_starts.size() - 1);  // rows, by sequence
  RangeCutter cutter(whole);
  for (const Piece& piece : own) {
    for (const int64_t sequence : piece.sequences)
      cutter.add(sequence, done[sequence], piece.first * layout.page_rows);
    cutter.show(whole, visit);

    Source staged = whole;
    staged.pages = layout.pages(take_next().memory.data(), piece.end - piece.first);
    staged.sequences.block_table = Tensor::dense(table.data(), DType::i32, whole.sequences.block_table.shape);
    for (const int64_t sequence : piece.sequences) {
      std::iota(table.begin() + sequence * width + piece.first, table.begin() + sequence * width + piece.end,
                0);
      done[sequence] = piece.end * layout.page_rows;
      cutter.add(sequence, piece.first * layout.page_rows, done[sequence]);
    }
    cutter.show(staged, visit);
    ++next_;
    read_ahead();
  }
  for (int64_t sequence = 0; sequence < std::ssize(done); ++sequence)
    cutter.add(sequence, done[sequence], width * layout.page_rows);
  cutter.show(whole, visit);
}

}  // namespace farspan
