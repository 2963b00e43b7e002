#include "inspect/trace_writer.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "engine/hooks/tap_names.h"
#include "inspect/data_flow.h"
#include "inspect/trace_format.h"

namespace farspan {
namespace {

constexpr int64_t kDiscardBytes = int64_t{64} << 20;

}  // namespace

void require_traceable(std::string_view pattern) {
  for (const std::string_view glob : split_trimmed(pattern, ",")) {
    require(!glob.ends_with(kDraftLogitsTap),
            "{} cannot be traced, since a trace has no row for a guessed token; read it with a hook",
            kDraftLogitsTap);
  }
}

TraceFacts::TraceFacts(const ModelSpec& spec, std::string coarsest, int64_t start)
    : model_type(spec.model_type), heads(spec.heads), precision(std::move(coarsest)), start_position(start) {
  for (size_t layer = 0; layer < spec.taps.size(); ++layer) {
    if (std::ranges::count(spec.taps[layer], kStateStage, &TapSpec::name) > 0)
      linear_layers.push_back(std::to_string(layer));
  }
}

TraceWriter::TraceWriter(const std::filesystem::path& path, TraceFacts facts)
    : facts_(std::move(facts)), file_(path, safetensors_policy(kTraceFormat)), spool_(path) {}

void TraceWriter::add_tokens(const Tap& tap) {
  const std::scoped_lock lock(mutex_);
  for (size_t row = 0; row < tap.tokens.size() && !closed_; ++row) {
    Sequence& sequence =
        sequences_.try_emplace(tap.requests[row], Sequence{tap.positions[row]}).first->second;
    if (tap.positions[row] == sequence.first + std::ssize(sequence.tokens))
      sequence.tokens.push_back(tap.tokens[row]);
  }
}

void TraceWriter::add(const Tap& tap) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  const auto [named, is_new] = stream_named_.try_emplace(std::string(tap.name), std::ssize(streams_));
  if (is_new) streams_.push_back({named->first, tap.value.dtype, tap.value.shape});
  for (int64_t begin = 0, end = 0; begin < std::ssize(tap.requests); begin = end) {
    while (end < std::ssize(tap.requests) && tap.requests[end] == tap.requests[begin]) ++end;
    add_rows(named->second, tap, begin, end);
  }
}

// A request that began before the trace may be computed again from its start. Those rows stay out.
void TraceWriter::add_rows(int64_t stream, const Tap& tap, int64_t begin, int64_t end) {
  const RequestId request = tap.requests[begin];
  std::map<RequestId, Span>& spans = streams_[stream].spans;
  const auto known = spans.find(request);
  const int64_t first = known != spans.end() ? known->second.first : sequences_.at(request).first;
  while (begin < end && tap.positions[begin] < first) ++begin;
  if (begin == end) return;

  const Record record{stream, request, tap.positions[begin], tap.value.slice(0, begin, end).bytes()};
  spool_.write(&record, sizeof(record), spooled_);
  spool_.write(tap.value.address(begin), record.bytes, spooled_ + int64_t{sizeof(record)});
  spooled_ += int64_t{sizeof(record)} + record.bytes;

  Span& span = spans.try_emplace(request, Span{.first = record.position, .last = -1}).first->second;
  for (const int32_t position : tap.positions.subspan(begin, end - begin)) {
    if (position > span.last) ++span.rows;
    span.last = std::max<int64_t>(span.last, position);
  }
}

void TraceWriter::close() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  const std::map<std::string, std::vector<int32_t>> lists = number_rows();
  NamedTensors tensors;
  for (const auto& [name, list] : lists)
    tensors[name] = Tensor::dense(list.data(), DType::i32, {std::ssize(list)});
  for (const Stream& stream : streams_)
    tensors[stream.name] = Tensor::dense(nullptr, stream.dtype, stream.shape);
  Metadata metadata{{"format", kTraceFormat},
                    {"version", std::to_string(kTraceVersion)},
                    {"model_type", facts_.model_type},
                    {"heads", std::to_string(facts_.heads)},
                    {"precision", facts_.precision}};
  if (!facts_.linear_layers.empty()) metadata[kTraceLinearLayers] = joined(facts_.linear_layers);
  unspool(write_safetensors(file_, tensors, metadata));
  file_.commit();
}

// Gives each span its place and each stream its length. Returns the lists that say whose rows are whose.
std::map<std::string, std::vector<int32_t>> TraceWriter::number_rows() {
  std::map<std::string, std::vector<int32_t>> lists;
  std::vector<int32_t>& tokens = lists[kTraceTokens];
  std::vector<int32_t>& positions = lists[kTracePositions];
  std::vector<int32_t>& requests = lists[kTraceRequests];
  for (int32_t index = 0; auto& [request, sequence] : sequences_) {
    sequence.start = std::ssize(tokens);
    tokens.insert(tokens.end(), sequence.tokens.begin(), sequence.tokens.end());
    requests.resize(tokens.size(), index++);
    for (int64_t i = 0; i < std::ssize(sequence.tokens); ++i)
      positions.push_back(static_cast<int32_t>(facts_.start_position + sequence.first + i));
  }
  for (Stream& stream : streams_) {
    std::vector<int32_t> rows;
    for (auto& [request, span] : stream.spans) {
      span.start = std::ssize(rows);
      const Sequence& sequence = sequences_.at(request);
      for (int64_t i = 0; i < span.rows; ++i)
        rows.push_back(
            static_cast<int32_t>(sequence.start + span.first - sequence.first + i * span.stride()));
    }
    stream.shape[0] = std::ssize(rows);
    if (rows.size() != tokens.size()) lists[kTraceRowsPrefix + stream.name] = std::move(rows);
  }
  return lists;
}

void TraceWriter::unspool(const std::map<std::string, int64_t>& offsets) {
  std::vector<std::byte> rows;
  for (int64_t at = 0, discarded = 0; at < spooled_;) {
    Record record{};
    spool_.read(&record, sizeof(record), at);
    rows.resize(record.bytes);
    spool_.read(rows.data(), record.bytes, at + int64_t{sizeof(record)});
    at += int64_t{sizeof(record)} + record.bytes;
    if (at - discarded >= kDiscardBytes) spool_.discard_before(discarded = at);

    const Stream& stream = streams_[record.stream];
    const Span& span = stream.spans.at(record.request);
    const int64_t row_bytes = stream.shape.elements() / stream.shape[0] * size_of(stream.dtype);
    const int64_t row = span.start + (record.position - span.first) / span.stride();
    file_.write(rows.data(), record.bytes, offsets.at(stream.name) + row * row_bytes);
  }
}

}  // namespace farspan
