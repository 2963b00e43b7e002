#include "inspect/diff.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "core/dtype.h"
#include "core/error.h"
#include "core/text.h"
#include "engine/hooks/tap_names.h"
#include "inspect/data_flow.h"
#include "inspect/dump.h"

namespace farspan {
namespace {

constexpr size_t kMaxNamesInNote = 8;

std::string some_of(std::vector<std::string> names) {
  const size_t count = names.size();
  names.resize(std::min(count, kMaxNamesInNote));
  return joined(names) + (count > names.size() ? text(" and {} more", count - names.size()) : "");
}

// A port is given its weights and its first input, so their agreement says nothing about it.
bool is_given(const std::string& name, bool is_raw) {
  const std::optional<LayerTap> tap = LayerTap::parse(name);
  if (!tap) return name != kLogitsTap && is_raw;
  return tap->stage == "x_input" && (is_raw || tap->layer == 0);
}

// Chosen keys and experts are compared as sets. Token ids, tables and codes have an order.
Integers integers_of(std::string_view name) {
  const auto mentions = [&](std::string_view word) { return name.find(word) != std::string_view::npos; };
  const bool is_set = is_tap(name) || mentions("indices") || mentions("topk") || mentions("experts");
  return is_set ? Integers::as_sets : Integers::in_order;
}

class Comparison {
 public:
  Comparison(const Dump& a, const Dump& b, std::optional<int64_t> layer)
      : a_(a), b_(b), layer_(layer), linear_layers_(a.linear_layers()) {
    linear_layers_.insert(b.linear_layers().begin(), b.linear_layers().end());
  }

  Report run(const Precision& precision) {
    Report report{std::string(precision.name), common_rows()};
    const std::vector<int32_t>& positions = report.rows.positions;
    tokens_ = std::max(std::ssize(report.rows.tokens), std::ssize(positions));
    note_positions(report);
    const int64_t only_in_a = note_missing(a_, b_, report);
    const int64_t only_in_b = note_missing(b_, a_, report);
    report.uncompared = only_in_a + only_in_b;

    ErrorGrowth growth(precision, positions.empty() ? tokens_ : std::ranges::max(positions), linear_layers_);
    for (const std::string& name : names_of(a_)) {
      if (b_.stages().contains(name)) compare(name, growth, report);
    }
    if (!in_part_.empty())
      report.notes.push_back("compared only on the rows that both have: " + some_of(in_part_));
    // A dump that holds only its input may be meant to show just that. If each holds more and they share only
    // inputs, the names of their stages are wrong.
    const bool is_raw = a_.is_raw() || b_.is_raw();
    const bool only_inputs = (is_raw || (only_in_a > 0 && only_in_b > 0)) && faults_.empty() &&
                             std::ranges::all_of(report.findings, [&](const Finding& finding) {
                               return is_given(finding.tap, is_raw);
                             });
    require(!report.findings.empty() && !only_inputs,
            "{} and {} have no stage in common{}{}; the first has: {}; the second: {}", a_.name(), b_.name(),
            layer_ ? text(" in layer {}", *layer_) : "", report.findings.empty() ? "" : " but inputs",
            some_of(names_of(a_)), some_of(names_of(b_)));
    report.mark_weak_agreement();
    const bool only_zeros = std::ranges::all_of(report.findings, [](const Finding& finding) {
      return finding.difference.peak == 0 && finding.difference.choices == 0;
    });
    report.mark_unclear("every finite value that was compared is zero",
                        [&](const Finding&) { return only_zeros; });
    return report;
  }

 private:
  static bool is_in_both_formats(const std::string& name) {
    const std::optional<LayerTap> tap = LayerTap::parse(name);
    return tap && tap->stage != "cos" && tap->stage != "sin" &&
           std::ranges::count(raw_files({}), tap->stage, &RawFile::name) > 0;
  }

  void note_positions(Report& report) const {
    const std::vector<int32_t>& a = a_.rows().positions;
    const std::vector<int32_t>& b = b_.rows().positions;
    const auto [in_a, in_b] = std::ranges::mismatch(a, b);
    if (in_a == a.end() || in_b == b.end()) return;
    report.notes.push_back(text("the positions differ: at index {}, {} has {}, and {} has {}",
                                in_a - a.begin(), a_.name(), *in_a, b_.name(), *in_b));
  }

  // Returns how many stages the other lacks.
  int64_t note_missing(const Dump& own, const Dump& other, Report& report) const {
    std::vector<std::string> alone = names_of(own);
    std::erase_if(alone, [&](const std::string& name) {
      return other.stages().contains(name) || (own.is_raw() != other.is_raw() && !is_in_both_formats(name));
    });
    if (!alone.empty())
      report.notes.push_back(text("missing from {}, so not compared: {}", other.name(), some_of(alone)));
    if (!own.unread().empty())
      report.notes.push_back(
          text("of a dtype or rank that is not compared, in {}: {}", own.name(), some_of(own.unread())));
    return std::ssize(alone);
  }

  std::vector<std::string> names_of(const Dump& dump) const {
    std::vector<std::string> names;
    for (const auto& [name, stage] : dump.stages()) {
      const std::optional<LayerTap> tap = LayerTap::parse(name);
      if (!layer_ || (tap ? tap->layer == *layer_ : dump.is_raw())) names.push_back(name);
    }
    std::ranges::sort(names, {}, order_in_pass);
    return names;
  }

  TokenRows common_rows() const {
    const TokenRows& a = a_.rows();
    const TokenRows& b = b_.rows();
    const size_t a_count = std::max(a.tokens.size(), a.positions.size());
    const size_t b_count = std::max(b.tokens.size(), b.positions.size());
    require(a_count == b_count || a_count == 0 || b_count == 0, "the tokens differ: {} has {}, and {} has {}",
            a_.name(), a_count, b_.name(), b_count);
    const auto [in_a, in_b] = std::ranges::mismatch(a.tokens, b.tokens);
    if (in_a != a.tokens.end() && in_b != b.tokens.end())
      refuse("the tokens differ: at index {}, {} has {}, and {} has {}", in_a - a.tokens.begin(), a_.name(),
             *in_a, b_.name(), *in_b);
    return {a.tokens.empty() ? b.tokens : a.tokens, a.positions.empty() ? b.positions : a.positions,
            a.requests.empty() ? b.requests : a.requests};
  }

  // A single row of logits is the last token's.
  Dump::Stage stage_of(const Dump& dump, const std::string& name) const {
    Dump::Stage stage = dump.stages().at(name);
    const Tensor& value = stage.value;
    if (name != kLogitsTap || stage.rows || value.shape.elements() != value.shape[-1]) return stage;
    return {Tensor::dense(value.data, value.dtype, {1, value.shape[-1]}),
            std::vector{std::max<int64_t>(tokens_ - 1, 0)}};
  }

  // Linear attention has heads of its own, which only its other stages show.
  int64_t heads_in(int64_t layer) const {
    if (!linear_layers_.contains(layer)) return std::max(a_.heads(), b_.heads());
    for (const Dump* dump : {&a_, &b_}) {
      for (const char* stage : {"delta_out", "gate"}) {
        const auto found = dump->stages().find(LayerTap{layer, stage}.name());
        if (found == dump->stages().end()) continue;
        const Shape& shape = found->second.value.shape;
        if (shape.rank() >= 3 && shape[-3] == tokens_) return shape[-2];
      }
    }
    return 1;
  }

  // Views a stage as [rows, heads, width], without PyTorch's batch axis of one. A state has no such axis,
  // since it may well have one row, and it may keep both axes of its matrices.
  Tensor by_head(const std::string& name, const Dump::Stage& stage) const {
    const LayerTap tap = LayerTap::parse(name).value_or(LayerTap{});
    Tensor value = stage.value;
    if (tap.stage == kStateStage) {
      if (value.rank() == 4) value = value.join_last();
    } else if (is_tap(name) && !stage.rows && tokens_ != 1 && value.rank() >= 3 && value.shape[0] == 1) {
      value = value[0];
    }
    const int64_t rows = value.shape[0];
    const int64_t each = value.shape.elements() / std::max<int64_t>(rows, 1);
    const int64_t heads = name.ends_with(".attn_out") ? heads_in(tap.layer) : 0;
    int64_t width = value.rank() >= 3 ? value.shape[-1] : each;
    if (heads > 0 && each % heads == 0) width = each / heads;
    return Tensor::dense(value.data, value.dtype, {rows, each / std::max<int64_t>(width, 1), width});
  }

  // One side may have its heads flattened. A list of choices may leave out its padding.
  static bool match_shapes(Tensor& a, Tensor& b, Integers integers) {
    if (holds_choices(a.dtype) != holds_choices(b.dtype)) return false;
    for (const auto& [flat, split] : {std::pair{&a, &b}, std::pair{&b, &a}}) {
      if (flat->shape[1] == 1 && flat->shape[2] == split->shape[1] * split->shape[2])
        *flat = Tensor::dense(flat->data, flat->dtype, {flat->shape[0], split->shape[1], split->shape[2]});
    }
    return a.shape[1] == b.shape[1] &&
           (a.shape[2] == b.shape[2] || (holds_choices(a.dtype) && integers == Integers::as_sets));
  }

  // A state has few rows, so what is read from it shows better where its fault begins.
  static void note_onset(Report& report) {
    if (report.findings.size() < 2) return;
    const Finding& state = report.findings.end()[-2];
    const Finding& read = report.findings.back();
    if (state.tap != read.tap.substr(0, read.tap.rfind('.') + 1).append(kStateStage) || !state.parts_at ||
        !read.parts_at)
      return;
    const std::vector<int32_t>& positions = report.rows.positions;
    const int64_t row = read.parts_at->row;
    report.notes.push_back(text("{} has few rows; {}, which reads it, first differs at position {}",
                                state.tap, read.tap, row < std::ssize(positions) ? positions[row] : row));
  }

  void compare(const std::string& name, ErrorGrowth& growth, Report& report) {
    const Dump::Stage in_a = stage_of(a_, name);
    const Dump::Stage in_b = stage_of(b_, name);
    if (in_a.value.shape.elements() == 0 && in_b.value.shape.elements() == 0) return;
    Tensor a = by_head(name, in_a);
    Tensor b = by_head(name, in_b);
    // A dump with no list of its own has every token, or the same as the other.
    const auto tokens_of = [&](const Dump::Stage& own, const Tensor& value, const Dump::Stage& other) {
      if (own.rows) return *own.rows;
      if (other.rows && std::ssize(*other.rows) == value.shape[0]) return *other.rows;
      std::vector<int64_t> all(value.shape[0]);
      std::iota(all.begin(), all.end(), 0);
      return all;
    };
    const auto require_match = [&](bool holds) {
      require(holds, "{} differs in shape or kind: {} has {} {}, and {} has {} {}", name, a_.name(),
              name_of(a.dtype), in_a.value.shape.str(), b_.name(), name_of(b.dtype), in_b.value.shape.str());
    };
    require_match(a.shape.elements() > 0 && b.shape.elements() > 0 && match_shapes(a, b, integers_of(name)));
    const std::vector<int64_t> a_tokens = tokens_of(in_a, a, in_b);
    const std::vector<int64_t> b_tokens = tokens_of(in_b, b, in_a);
    const bool listed = (in_a.rows || a.shape[0] == tokens_) && (in_b.rows || b.shape[0] == tokens_);
    require_match(listed || a_tokens == b_tokens);

    std::vector<int64_t> tokens;
    std::array<std::vector<int64_t>, 2> rows;
    for (int64_t i = 0; i < std::ssize(a_tokens); ++i) {
      const auto found = std::ranges::lower_bound(b_tokens, a_tokens[i]);
      if (found == b_tokens.end() || *found != a_tokens[i]) continue;
      tokens.push_back(*found);
      rows[0].push_back(i);
      rows[1].push_back(found - b_tokens.begin());
    }
    if (const size_t max = std::max(a_tokens.size(), b_tokens.size()); tokens.size() < max)
      in_part_.push_back(text("{} ({} of {})", name, tokens.size(), max));
    if (tokens.empty()) {
      ++report.uncompared;
      return;
    }

    Difference difference = measure({a, rows[0]}, {b, rows[1]}, integers_of(name));
    a_.release(in_a);
    b_.release(in_b);
    const bool had_tie = growth.any_tie();
    const auto [allowance, first] = growth.judge(name, difference, tokens);
    if (!first && !had_tie && growth.any_tie() && faults_.empty()) {
      report.notes.push_back(
          text("{} of {} choices differ at {}, as near ties explain; later layers are judged more loosely",
               difference.changed_choices, difference.choices, name));
    }
    const int64_t span = std::max(is_tap(name) ? tokens_ : 0, tokens.back() + 1);
    Finding& finding =
        report.findings.emplace_back(name, std::move(difference), allowance, first, tokens, span);
    finding.by_token = is_tap(name);
    if (name.ends_with(".delta_out")) note_onset(report);
    if (std::ranges::any_of(faults_, [&](const std::string& fault) { return follows_from(name, fault); }))
      finding.inherit();
    if (finding.is_fault()) faults_.push_back(name);
  }

  const Dump& a_;
  const Dump& b_;
  std::optional<int64_t> layer_;
  std::set<int64_t> linear_layers_;
  std::vector<std::string> in_part_;
  std::vector<std::string> faults_;
  int64_t tokens_ = 0;  // 0 if neither says
};

}  // namespace

Report diff(const std::filesystem::path& a, const std::filesystem::path& b, const DiffOptions& options) {
  require(options.layer.value_or(0) >= 0, "layer must be at least 0, got {}", options.layer.value_or(0));
  const RawFolder::Need need = options.partial ? RawFolder::Need::nothing : RawFolder::Need::stages;
  Dump first(a, need);
  Dump second(b, need);
  std::optional<int64_t> layer = options.layer;
  if (!layer && (first.is_raw() || second.is_raw()))
    layer = first.only_layer().value_or(second.only_layer().value_or(0));
  bool is_guessed = false;
  for (Dump* dump : {&first, &second}) {
    if (dump->is_raw() && options.layer) {
      require(dump->only_layer().value_or(*options.layer) == *options.layer,
              "--layer is {}, but the shape.txt of {} has layer={}", *options.layer, dump->name(),
              dump->only_layer().value_or(0));
    }
    is_guessed |= dump->is_raw() && !dump->only_layer() && !options.layer;
    if (dump->is_raw()) dump->place_in_layer(dump->only_layer().value_or(layer.value_or(0)));
  }
  const Precision precision =
      options.precision.empty()
          ? std::ranges::max(first.precision(), second.precision(), {}, &Precision::unit)
          : Precision::named(options.precision);
  for (const auto& [expected, answer] : {std::pair{&first, &second}, std::pair{&second, &first}}) {
    if (!expected->is_kernel_result() || options.partial) continue;
    for (const auto& [name, stage] : expected->stages()) {
      require(name == "lse" || answer->stages().contains(name),
              "{} is missing from {}; to go by the tensors that are there, add --partial", name,
              answer->name());
    }
  }
  Report report = Comparison(first, second, layer).run(precision);
  if (is_guessed && layer.value_or(0) > 0)
    report.notes.push_back(
        text("a raw folder does not say its layer, and was taken as layer {}; --layer sets it",
             layer.value_or(0)));
  return report;
}

}  // namespace farspan
