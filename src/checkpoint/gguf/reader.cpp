#include "checkpoint/reader.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <mutex>
#include <utility>

#include "checkpoint/config.h"
#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/settings.h"
#include "core/dtype.h"
#include "core/error.h"
#include "core/text.h"

namespace farspan {
namespace {

// Only vectors and small matrices are copied. The largest, DeepSeek-V4's, have under a million values.
constexpr int64_t kMaxCopiedValues = int64_t{1} << 24;

// Cuts `prefix` and a number with its dot from the start of `name`, if it begins so.
std::optional<int64_t> cut_number(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  uint32_t number = 0;
  std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
  const std::string start = text("{}{}.", prefix, number);
  if (!name.starts_with(start)) return std::nullopt;
  name.remove_prefix(start.size());
  return number;
}

// The rows of a stored tensor that one of transformers' names stands for. A vector has rows of one value.
struct View {
  std::string_view stored_name;
  const StoredTensor* stored = nullptr;
  const StoredTensor* scale = nullptr;  // f32: a factor for each expert
  bool is_vector = false;
  int64_t experts = 1;
  int64_t expert = 0;
  int64_t columns = 0;
  Interval rows{};  // the rows taken from each expert's matrix
  GgufEdit edit{};

  const char* data() const {
    const int64_t row_bytes = std::ssize(stored->bytes) / (stored->elements / columns);
    return stored->bytes.data() + expert * (std::ssize(stored->bytes) / experts) + rows.begin * row_bytes;
  }
  Shape shape() const {
    if (is_vector) return {rows.size()};
    return edit.squeezed == GgufEdit::Squeezed::second ? Shape{rows.size(), 1, columns}
                                                       : Shape{rows.size(), columns};
  }
  bool is_plain() const {
    return !stored->blocks && edit.rows == GgufOrder::kept && edit.columns == GgufOrder::kept &&
           edit.values == GgufEdit::Values::kept;
  }
};

// A table of rules, and what its names follow.
struct Rules {
  std::span<const GgufTensorRule> table;
  std::string prefix;
};

class GgufReader final : public CheckpointReader {
 public:
  explicit GgufReader(const std::filesystem::path& file)
      : model_(file), architecture_(architecture_of(model_)), settings_(GgufSettings::of(model_)) {
    for (const auto& [name, stored] : model_.tensors()) {
      if (!add_views(name, *stored)) {
        refuse("{}: tensor {} is not supported for the architecture {}", model_.name(), printable(name),
               architecture_.name);
      }
    }
  }

  const Shards& shards() const override { return model_.shards(); }

  int64_t parameters() const override {
    int64_t count = 0;
    for (const auto& [name, stored] : model_.tensors()) count += stored->elements;
    return count;
  }

  bool contains(std::string_view name) const override { return find(name).has_value(); }

  Tensor tensor(std::string_view name) const override {
    if (const std::optional<View> view = find(name)) {
      if (view->is_plain()) return Tensor::dense(view->data(), *view->stored->dtype, view->shape());
      return copy(name, view->shape(), [&](float* out) { widen_view(*view, out); });
    }
    // A config has one switch for several biases, and a file may have only some.
    if (name.ends_with("_proj.bias")) {
      if (const std::optional<View> weight = find(text("{}weight", name.substr(0, name.size() - 4))))
        return copy(name, {weight->rows.size()}, [](float* /*zeros*/) {});
    }
    refuse("{}: tensor {} is missing", model_.name(), stored_name_of(name));
  }

  std::optional<Weight> matrix(std::string_view name) const override {
    const std::optional<View> view = find(name);
    if (!view || view->is_plain() || view->is_vector) return std::nullopt;
    return weight_of(*view);
  }

  std::string weight_types() const override {
    std::map<std::string_view, double> bytes;
    double total = 0;
    for (const auto& [name, stored] : model_.tensors()) {
      bytes[stored->format] += static_cast<double>(stored->bytes.size());
      total += static_cast<double>(stored->bytes.size());
    }
    std::multimap<double, std::string_view, std::greater<>> by_share;
    for (const auto& [type, own] : bytes) by_share.emplace(100 * own / total, type);
    std::vector<std::string> parts;
    for (const auto& [share, type] : by_share) {
      if (share > 0.5) parts.push_back(text("{} {:.0f}%", type, share));
    }
    return joined(parts);
  }

 private:
  // The rules for one block, or for the tensors outside all blocks. Of two for a tensor, the first counts.
  std::vector<Rules> rules_of(std::optional<int64_t> block) const {
    std::vector<Rules> rules;
    const auto add = [&](const auto& tables, const std::string& prefix) {
      for (const std::span<const GgufTensorRule> table : tables) rules.push_back({table, prefix});
    };
    if (!block) {
      add(architecture_.outer_tensors, "");
      return rules;
    }
    std::string prefix = text("model.layers.{}.", *block);
    if (*block >= settings_.layers) {
      const GgufDraftHead& head = architecture_.draft_head;
      if (*block > settings_.layers || head.tensors.empty()) return rules;
      rules.push_back({head.tensors, head.prefix.empty() ? prefix : std::string(head.prefix)});
      if (!head.prefix.empty()) prefix = head.layer_prefix;
    }
    const std::vector<bool>& is_linear = settings_.linear.in_layer;
    if (*block < std::ssize(is_linear) && is_linear[*block]) add(architecture_.linear_tensors, prefix);
    add(architecture_.layer_tensors, prefix);
    return rules;
  }

  // Returns false for a tensor that may change the answers, and that no rule covers.
  bool add_views(std::string_view name, const StoredTensor& stored) {
    if (architecture_.passes_over(name)) return true;
    std::string_view rest = name;
    const std::optional<int64_t> block = cut_number(rest, "blk.");
    require(!block || *block < settings_.stored_layers, "{}: there is a tensor {}, but block_count is {}",
            model_.name(), printable(name), settings_.stored_layers);
    const bool only_drafts = block && *block >= settings_.layers;
    // A scale goes with its matrix. One for the inputs only serves to round them to four bits.
    const std::string_view stem = name.substr(0, name.rfind('.'));
    if (name.ends_with(".scale") || name.ends_with(".input_scale"))
      return only_drafts || model_.find(text("{}.weight", stem)) != nullptr;

    for (const auto& [table, prefix] : rules_of(block)) {
      if (std::ranges::count(table, rest, &GgufTensorRule::stored) == 0) continue;
      for (const GgufTensorRule& rule : table) {
        if (rule.stored != rest || rule.name.empty()) continue;
        const auto [known, is_new] =
            views_.emplace(prefix + std::string(rule.name), make_view(name, stored, rule));
        require(is_new, "{}: tensors {} and {} hold the same weights", model_.name(),
                known->second.stored_name, name);
      }
      return true;
    }
    return only_drafts;
  }

  // Axes before the last are joined, but for that of the experts.
  View make_view(std::string_view name, const StoredTensor& stored, const GgufTensorRule& rule) const {
    require(stored.blocks || stored.dtype, "{}: tensor {} has type {}, which is not supported", model_.name(),
            name, stored.format);
    const bool is_stack = rule.name.find('*') != std::string_view::npos && stored.extents.size() > 2;
    const GgufEdit edit = edit_of(architecture_.edits, rule.name, settings_);
    View view{.stored_name = name,
              .stored = &stored,
              .is_vector = stored.extents.size() == 1 && edit.squeezed != GgufEdit::Squeezed::first,
              .experts = is_stack ? stored.extents[0] : 1,
              .edit = edit};
    view.columns = view.is_vector ? 1 : stored.extents.back();
    view.rows = rows_of(name, rule.rows, stored.elements / view.experts / view.columns);
    require(holds_heads(edit.rows, view.rows.size(), settings_) &&
                holds_heads(edit.columns, view.columns, settings_),
            "{}: tensor {} has shape {}, which does not fit the number and width of the heads", model_.name(),
            name, view.shape().str());
    require(view.is_plain() || stored.blocks || is_float(*stored.dtype),
            "{}: tensor {} has type {}; it must be of floats or quantised", model_.name(), name,
            stored.format);

    const std::string scale = text("{}.scale", name.substr(0, name.rfind('.')));
    view.scale = name.ends_with(".weight") ? model_.find(scale) : nullptr;
    if (view.scale != nullptr) {
      require(stored.blocks.has_value(), "{}: tensor {} is supported only for quantised weights, not for {}",
              model_.name(), scale, stored.format);
      require(view.scale->dtype == DType::f32 && view.scale->elements == view.experts,
              "{}: tensor {} must hold {} of F32, got {} of {}", model_.name(), scale, view.experts,
              view.scale->elements, view.scale->format);
    }
    return view;
  }

  Interval rows_of(std::string_view name, GgufRows part, int64_t rows) const {
    if (part == GgufRows::all) return {0, rows};
    if (part == GgufRows::first_half || part == GgufRows::second_half) {
      require(rows % 2 == 0, "{}: tensor {} holds two matrices, but has {} rows", model_.name(), name, rows);
      return part == GgufRows::first_half ? Interval{0, rows / 2} : Interval{rows / 2, rows};
    }
    const auto require_rows = [&](int64_t implied) {
      require(rows == implied, "{}: tensor {} has {} rows, but the heads imply {}", model_.name(), name, rows,
              implied);
    };
    if (part == GgufRows::convolved || part == GgufRows::gates) {
      const int64_t channels = settings_.linear.channels();
      require_rows(channels + settings_.linear.values());
      return part == GgufRows::convolved ? Interval{0, channels} : Interval{channels, rows};
    }
    // A hybrid model has a gate beside each query.
    const int64_t queries =
        settings_.heads * settings_.head_width * (architecture_.attention == GgufAttention::hybrid ? 2 : 1);
    const int64_t keys = settings_.kv_heads * settings_.head_width;
    require_rows(queries + 2 * keys);
    if (part == GgufRows::queries) return {0, queries};
    return part == GgufRows::keys ? Interval{queries, queries + keys} : Interval{queries + keys, rows};
  }

  // Returns the name under which `views_` has a tensor, and the number of its expert.
  static std::pair<std::string, int64_t> without_expert(std::string_view name) {
    constexpr std::string_view kExperts = ".experts.";
    const size_t at = std::min(name.find(kExperts), name.size());
    std::string_view rest = name.substr(at);
    const std::optional<int64_t> expert = cut_number(rest, kExperts);
    if (!expert) return {std::string(name), 0};
    return {text("{}{}*.{}", name.substr(0, at), kExperts, rest), *expert};
  }

  std::optional<View> find(std::string_view name) const {
    const auto [key, expert] = without_expert(name);
    const auto found = views_.find(key);
    if (found == views_.end() || expert >= found->second.experts) return std::nullopt;
    View view = found->second;
    view.expert = expert;
    return view;
  }

  // Names a tensor in both spellings, if the tables have it.
  std::string stored_name_of(std::string_view name) const {
    const std::string key = without_expert(name).first;
    std::string_view rest = key;
    std::optional<int64_t> block = cut_number(rest, "model.layers.");
    const std::string_view of_head = architecture_.draft_head.prefix;
    if (!of_head.empty() && key.starts_with(of_head)) block = settings_.layers;
    for (const auto& [table, prefix] : rules_of(block)) {
      for (const GgufTensorRule& rule : table) {
        if (prefix + std::string(rule.name) == key)
          return text("{}{} ({})", block ? text("blk.{}.", *block) : "", rule.stored, name);
      }
    }
    return std::string(name);
  }

  static float factor_of(const View& view) {
    float factor = 1;
    if (view.scale != nullptr)
      std::memcpy(&factor, view.scale->bytes.data() + view.expert * sizeof(float), sizeof(float));
    return factor;
  }

  // Returns where the file has each row or column, or nothing if they have not moved.
  Tensor order_of(GgufOrder order, int64_t length) const {
    if (order == GgufOrder::kept) return {};
    const std::scoped_lock lock(orders_mutex_);
    std::vector<int32_t>& places = orders_[{order, length}];
    if (places.empty()) places = stored_places(order, length, settings_);
    return Tensor::dense(places.data(), DType::i32, {length});
  }

  static Weight stored_weight(const StoredTensor& stored, const char* data, int64_t rows, int64_t columns) {
    if (stored.blocks) return {*stored.blocks, data, rows, columns};
    return Tensor::dense(data, *stored.dtype, {rows, columns});
  }

  Weight weight_of(const View& view) const {
    Weight weight = stored_weight(*view.stored, view.data(), view.rows.size(), view.columns);
    weight.factor = factor_of(view);
    weight.row_order = order_of(view.edit.rows, view.rows.size());
    weight.column_order = order_of(view.edit.columns, view.columns);
    return weight;
  }

  void widen_view(const View& view, float* out) const {
    const int64_t rows = view.rows.size();
    if (view.is_vector) {
      // A vector's blocks run along it, so it is read as one row.
      Weight weight = stored_weight(*view.stored, view.stored->bytes.data(), 1, view.stored->elements);
      weight.factor = factor_of(view);
      const Tensor order = order_of(view.edit.rows, rows);
      for (int64_t row = 0; row < rows; ++row)
        weight.read(0, view.rows.begin + (order ? order.at<int32_t>()[row] : row), 1, out + row);
    } else {
      const Weight weight = weight_of(view);
      for (int64_t row = 0; row < rows; ++row) weight.read(row, 0, view.columns, out + row * view.columns);
    }
    restore_values(view.edit.values, {out, static_cast<size_t>(rows * view.columns)});
  }

  // `fill` is given zeros, and is called once for each name.
  Tensor copy(std::string_view name, const Shape& shape, FunctionRef<void(float*)> fill) const {
    require(shape.elements() <= kMaxCopiedValues,
            "{}: tensor {} has shape {}, over the limit of {} values for one that is converted to floats",
            model_.name(), stored_name_of(name), shape.str(), kMaxCopiedValues);
    const std::scoped_lock lock(copies_mutex_);
    const auto [values, is_new] = copies_.try_emplace(std::string(name), shape.elements());
    if (is_new) fill(values->second.data());
    return Tensor::dense(values->second.data(), DType::f32, shape);
  }

  GgufModel model_;
  const GgufArchitecture& architecture_;
  GgufSettings settings_;
  std::map<std::string, View> views_;  // keyed by transformers' name, with * for an expert's number
  mutable std::mutex orders_mutex_;
  mutable std::map<std::pair<GgufOrder, int64_t>, std::vector<int32_t>> orders_;  // key: order, length
  mutable std::mutex copies_mutex_;
  mutable std::map<std::string, std::vector<float>> copies_;
};

}  // namespace

std::unique_ptr<CheckpointReader> gguf_reader(const std::filesystem::path& file) {
  return std::make_unique<GgufReader>(file);
}

}  // namespace farspan
