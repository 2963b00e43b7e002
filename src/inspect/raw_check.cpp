// S tokens of width D; H query heads and Hkv key and value heads of width Dh. Every stage is held as
// [S, heads, width].

#include "inspect/raw_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <tuple>

#include "core/error.h"
#include "core/text.h"
#include "engine/hooks/tap_names.h"
#include "formats/numbers.h"
#include "inspect/raw_folder.h"
#include "inspect/rope_faults.h"
#include "inspect/rounding.h"
#include "inspect/stage_judge.h"

namespace farspan {
namespace {

constexpr double kBf16Unit = 0x1p-8;

// A sound stage rounds two or three times, and each adds about 0.4 units.
Allowance units(double count) { return {count * kBf16Unit, 3 * count * kBf16Unit}; }

// Matrices, which stay in bfloat16, were checked as they were loaded.
bool is_finite(const Tensor& x) {
  return x.dtype != DType::f32 || std::ranges::all_of(std::span(x.at<float>(), x.shape.elements()),
                                                      [](float value) { return std::isfinite(value); });
}

class RawCheck {
 public:
  RawCheck(const RawFolder& folder, int64_t start_position)
      : folder_(folder), s_(folder.shape()), start_(start_position) {
    for (const RawFile& file : raw_files(s_)) load(file);
    report_.rows.tokens = folder.tokens();
    report_.rows.positions.resize(s_.tokens);
    std::iota(report_.rows.positions.begin(), report_.rows.positions.end(), start_);
  }

  Report run() {
    check_input();
    check("x_normed", {"x_input", "w_input_norm"}, [&] { return input_norm(); });
    load_table();
    for (const std::string side : {"q", "k"}) {
      check(side + "_normed", {"x_normed", "w_" + side + "_proj"}, [&] { return projection(side); });
    }
    for (const int side : {0, 1}) {
      check(side == 0 ? "cos" : "sin", {"cos", "sin"},
            [&] { return s_.scaled_rope ? any_table(side) : table(side); });
    }
    for (const std::string side : {"q", "k"}) {
      check(side + "_roped", {side + "_normed", "table"}, [&] { return rotation(side); });
    }
    check("attn_out", {"q_roped", "k_roped", "x_normed", "w_v_proj"}, [&] { return attention(); });
    check("final_out", {"x_input", "attn_out", "w_o_proj"}, [&] { return output(); });

    require(!report_.findings.empty(), "no stage can be checked without {}", joined(folder_.missing()));
    mark_vacuous_checks();
    report_.uncompared = std::ssize(unchecked_);
    if (!unchecked_.empty())
      report_.notes.push_back("not checked, for want of it or of what it follows from: " +
                              joined(unchecked_));
    if (!folder_.missing().empty()) report_.notes.push_back("missing: " + joined(folder_.missing()));
    return std::move(report_);
  }

 private:
  // Matrices stay in their files.
  void load(const RawFile& file) {
    const Tensor stored = folder_.tensor(file.name);
    if (!stored) return;
    if (file.role == RawFile::Role::stage) {
      const int64_t width = file.name == "attn_out" ? s_.head_width : file.shape[-1];
      values_[file.name] =
          maths_.widened(stored, {s_.tokens, file.shape.elements() / s_.tokens / width, width});
      return;
    }
    const std::span codes(stored.at<uint16_t>(), stored.shape.elements());
    const auto odd =
        std::ranges::find_if(codes, [](uint16_t code) { return !std::isfinite(from_bf16(code)); });
    if (odd != codes.end())
      refuse_file("{}.bin: the value at index {} is not finite", file.name, odd - codes.begin());
    values_[file.name] = stored.rank() == 1 ? maths_.widened(stored, stored.shape) : stored;
  }

  // Loads the folder's own RoPE table, so that a wrong one is blamed and not the ops that read it.
  void load_table() {
    const int64_t pairs = s_.head_width / 2;
    const std::array sides{at("cos"), at("sin")};
    if (sides[0] && sides[1]) {
      values_["table"] = maths_.make({s_.tokens, 2, pairs}, [&](int64_t t, int64_t side, int64_t i) {
        return *sides[side].at<float>(t, 0, i);
      });
    } else if (!s_.scaled_rope) {
      values_["table"] = table_by(rope_rule(all()), all());
    }
  }

  Tensor at(const std::string& name) const { return values_.contains(name) ? values_.at(name) : Tensor{}; }
  Rows all() const { return {0, s_.tokens}; }
  std::string tap(std::string_view stage) const {
    return LayerTap{std::max<int64_t>(s_.layer, 0), stage}.name();
  }
  Tensor norm(const Tensor& x, const Tensor& weight) {
    return maths_.ops().rms_norm(x, weight, static_cast<float>(s_.eps));
  }
  RopeRule rope_rule(Rows rows) const { return {s_.theta, start_ + rows.begin}; }
  Tensor table_by(const RopeRule& rule, Rows rows) {
    return rule.table(maths_, rows.end - rows.begin, s_.head_width / 2);
  }
  // Applies change(value, channel) to each value.
  Tensor mapped(const Tensor& x, FunctionRef<double(double, int64_t)> change) {
    return maths_.make(x.shape,
                       [&](int64_t t, int64_t h, int64_t c) { return change(*x.at<float>(t, h, c), c); });
  }

  void check(const std::string& stage, std::initializer_list<std::string> needs,
             FunctionRef<StageRule()> rule) {
    if (!at(stage) ||
        !std::ranges::all_of(needs, [&](const std::string& name) { return values_.contains(name); })) {
      unchecked_.push_back(stage);
      return;
    }
    const auto scope = maths_.ops().scope();
    // Nothing can be computed from values that are not finite. The two tables do not follow from each other.
    const bool inherits =
        stage != "cos" && stage != "sin" && std::ranges::any_of(report_.findings, &Finding::is_fault) &&
        !std::ranges::all_of(needs, [&](const std::string& name) { return is_finite(at(name)); });
    report_.findings.push_back(judge(maths_, tap(stage), at(stage), rule()));
    if (inherits) report_.findings.back().inherit();
  }

  void mark_vacuous_checks() {
    report_.mark_weak_agreement();
    const auto is_any_of = [&](std::initializer_list<std::string_view> stages, const Finding& finding) {
      return std::ranges::any_of(stages, [&](std::string_view stage) { return finding.tap == tap(stage); });
    };
    report_.mark_unclear("x_input is all zeros, on which nearly any op is right",
                         [&](const Finding&) { return input_is_zero_; });
    report_.mark_unclear("the angles of cos and sin were not checked, since shape.txt has rope=scaled",
                         [&](const Finding& finding) {
                           return s_.scaled_rope && is_any_of({"cos", "sin"}, finding);
                         });
    report_.mark_unclear(
        "at position 0 alone, RoPE turns nothing; use more tokens", [&](const Finding& finding) {
          return start_ + s_.tokens == 1 && is_any_of({"cos", "sin", "q_roped", "k_roped"}, finding);
        });
    report_.mark_unclear(
        "with a single key, no score matters to attention; use more tokens",
        [&](const Finding& finding) { return s_.tokens == 1 && is_any_of({"attn_out"}, finding); });
  }

  // Nothing comes before x_input, but it shows if it is not finite, or if a later stage was written over it.
  void check_input() {
    const Tensor x = at("x_input");
    if (!x) return;
    const auto scope = maths_.ops().scope();
    Difference difference =
        measure({mapped(x, [](double value, int64_t) { return std::isfinite(value) ? value : 0; })}, {x});
    std::optional<Coord> first = difference.first_beyond({});
    std::string cause = first ? "it is not finite, so the fault lies before this layer" : "";
    if (const std::string later = first ? "" : stage_written_over_input(); !later.empty()) {
      first = Coord{};
      cause = text("the dump was overwritten in place: it holds {}", later);
      values_.erase("x_input");
    }
    input_is_zero_ = difference.peak == 0 && !first;
    if (first)
      report_.findings.emplace_back(tap("x_input"), std::move(difference), Allowance{}, first).cause = cause;
  }

  std::string stage_written_over_input() {
    const Tensor x = at("x_input");
    const Tensor normed = at("x_normed");
    const Tensor weight = at("w_input_norm");
    if (!normed || !weight || !measure({norm(x, weight)}, {normed}).first_beyond(units(2))) return "";
    const auto equals = [&](const Tensor& other) {
      return other && std::memcmp(x.data, other.data, x.bytes()) == 0;
    };
    if (equals(at("final_out"))) return "final_out";
    // The two are also equal if the norm was left out, but then they are not normed.
    const Tensor bare = mapped(x, [&](double value, int64_t c) {
      return *weight.at<float>(c) != 0 ? value / *weight.at<float>(c) : 0;
    });
    return equals(normed) && measure({norm(bare, weight)}, {normed}).typical < 0.05 ? "x_normed" : "";
  }

  std::vector<Cause> faults_of_norm(const std::string& name, const Compute& input, const Tensor& weight) {
    const auto centred = [=, this](Rows rows) {
      const Tensor x = input(rows);
      const Tensor flat = reshaped(x, {x.shape[0] * x.shape[1], x.shape[2]});
      return reshaped(
          maths_.ops().layer_norm(flat, weight, maths_.ops().zeros(weight.shape), static_cast<float>(s_.eps)),
          x.shape);
    };
    const auto one_plus = [=, this](Rows rows) {
      return mapped(norm(input(rows), {}),
                    [&](double value, int64_t c) { return value * (1 + *weight.at<float>(c)); });
    };
    std::vector<Cause> causes{{text("the {} norm is missing", name), input},
                              {text("the {} norm's weight is not applied", name),
                               [=, this](Rows rows) { return norm(input(rows), {}); }},
                              {text("the {} norm multiplies by 1 + weight", name), one_plus},
                              {text("the {} norm subtracts the mean, as a LayerNorm does", name), centred}};
    for (const float eps : {1e-5F, 1e-6F, 1e-4F, 1e-3F, 1e-2F, 0.0F}) {
      causes.push_back({text("the {} norm's eps is about {}, where shape.txt has {}", name, eps, s_.eps),
                        [=, this](Rows rows) { return maths_.ops().rms_norm(input(rows), weight, eps); }});
    }
    return causes;
  }

  StageRule input_norm() {
    const Compute input = [x = at("x_input")](Rows rows) { return rows.of(x); };
    const Tensor weight = at("w_input_norm");
    return {[=, this](Rows rows) { return norm(input(rows), weight); }, units(2),
            [=, this](Rows) { return faults_of_norm("input", input, weight); }};
  }

  Tensor project(const std::string& side, const Tensor& x, bool transposed = false) {
    return maths_.project(x, at("w_" + side + "_proj"), at("b_" + side + "_proj"),
                          side == "o" ? s_.width : s_.head_width, transposed);
  }

  StageRule projection(const std::string& side) {
    const Tensor weight = at("w_" + side + "_norm");
    if (!weight)
      report_.notes.push_back(
          text("w_{0}_norm.bin is missing, so the model was taken to have no {0} norm", side));
    const auto normed = [=, this](const Tensor& x) { return weight ? norm(x, weight) : x; };
    const Compute plain = [=, this](Rows rows) { return project(side, rows.of(at("x_normed"))); };
    const auto causes = [=, this](Rows) {
      std::vector<Cause> all = weight ? faults_of_norm(side, plain, weight) : std::vector<Cause>();
      for (const Rotation rotation : {Rotation::half_split, Rotation::interleaved}) {
        if (!at("table")) break;
        all.push_back({"the dump was overwritten in place by RoPE; copy it before that runs",
                       [=, this](Rows rows) {
                         return maths_.rotate(normed(plain(rows)), rows.of(at("table")), rotation);
                       },
                       true});
      }
      all.push_back({text("w_{}_proj is read transposed", side),
                     [=, this](Rows rows) { return normed(project(side, rows.of(at("x_normed")), true)); }});
      if (at("x_input")) {
        all.push_back({"it is projected from x_input, not x_normed",
                       [=, this](Rows rows) { return normed(project(side, rows.of(at("x_input")))); }});
      }
      if (const Tensor other = at(side == "q" ? "w_k_norm" : "w_q_norm")) {
        all.push_back({"the weights of the q and k norms are swapped",
                       [=, this](Rows rows) { return norm(plain(rows), other); }});
      }
      const auto over_all_heads = [=, this](Rows rows) {
        const Tensor x = plain(rows);
        return mapped(reshaped(norm(x.join_last(), {}), x.shape),
                      [&](double value, int64_t c) { return value * *weight.at<float>(c); });
      };
      if (weight)
        all.push_back(
            {text("the {} norm is taken over all heads together, not over each", side), over_all_heads});
      return all;
    };
    return {[=](Rows rows) { return normed(plain(rows)); }, units(2.5), causes};
  }

  Allowance with_angle_rounding(Allowance allowance) const {
    const double more = angle_rounding(start_ + s_.tokens);
    return {allowance.typical + more, allowance.worst + more};
  }

  // Whatever its angles, a table has the same half twice, and rotates all pairs at one scale.
  StageRule any_table(int side) {
    const Tensor table = at("table");
    const auto size = [=](int64_t t, int64_t i) {
      return std::hypot(*table.at<float>(t, 0, i), *table.at<float>(t, 1, i));
    };
    const auto compute = [=, this](Rows rows) {
      return maths_.make({rows.end - rows.begin, 1, s_.head_width}, [&](int64_t row, int64_t, int64_t c) {
        const int64_t t = rows.begin + row;
        const int64_t i = c % table.shape[2];
        const float value = *table.at<float>(t, side, i) / size(t, i) * size(0, 0);
        return std::isfinite(value) ? value : 1;
      });
    };
    return {compute, units(1.5), [](Rows) { return std::vector<Cause>(); }};
  }

  StageRule table(int side) {
    const int64_t pairs = s_.head_width / 2;
    const auto spread = [=, this](const RopeRule& rule, Rows rows, int which, bool interleaved = false) {
      const Tensor table = table_by(rule, rows);
      return maths_.make({table.shape[0], 1, s_.head_width}, [&](int64_t t, int64_t, int64_t c) {
        return *table.at<float>(t, which, interleaved ? c / 2 : c % pairs);
      });
    };
    const auto causes = [=, this](Rows trial) {
      std::vector<Cause> all{
          {"the table is interleaved, with each value twice in a row; RoPE here is half-split",
           [=, this](Rows rows) { return spread(rope_rule(rows), rows, side, true); }},
          {"cos and sin are swapped",
           [=, this](Rows rows) { return spread(rope_rule(rows), rows, 1 - side); }}};
      for (const RopeFault& fault : likely_faults(maths_, rope_rule(trial), trial.of(at("table"))))
        all.push_back({fault.text, [=](Rows rows) { return spread(fault.rule, rows, side); }});
      return all;
    };
    return {[=, this](Rows rows) { return spread(rope_rule(rows), rows, side); },
            with_angle_rounding(units(1.5)), causes};
  }

  StageRule rotation(const std::string& side) {
    const Tensor x = at(side + "_normed");
    const Tensor roped = at(side + "_roped");
    Tensor table = at("table");
    // A wrong table that does not explain the rotation is not the one that the port used.
    if (!s_.scaled_rope) {
      const Tensor right = table_by(rope_rule(all()), all());
      const auto scope = maths_.ops().scope();
      const auto error = [&](const Tensor& with) {
        return measure({maths_.rotate(x, with)}, {roped}).typical;
      };
      if (error(table) > units(2.5).typical && measure({right}, {table}).first_beyond(units(1.5)))
        table = right;
    }
    const auto causes = [=, this](Rows trial) {
      const auto backwards = [=, this](Rows rows) {
        const Tensor own = rows.of(table);
        return maths_.rotate(rows.of(x), maths_.make(own.shape, [&](int64_t t, int64_t sine, int64_t i) {
          return *own.at<float>(t, sine, i) * static_cast<double>(1 - 2 * sine);
        }));
      };
      std::vector<Cause> all{
          {"RoPE is interleaved, turning channels 2i and 2i+1; it must be half-split, turning i and i+Dh/2",
           [=, this](Rows rows) { return maths_.rotate(rows.of(x), rows.of(table), Rotation::interleaved); }},
          {"RoPE is not applied, or with position 0 for every token", [=](Rows rows) { return rows.of(x); }},
          {"RoPE turns the wrong way: the sign of sin is flipped", backwards}};
      if (s_.scaled_rope) return all;
      for (const RopeFault& fault :
           likely_faults(maths_, rope_rule(trial), observed_rotations(maths_, trial.of(x), trial.of(roped))))
        all.push_back({fault.text, [=, this](Rows rows) {
                         return maths_.rotate(rows.of(x), table_by(fault.rule, rows));
                       }});
      return all;
    };
    return {[=, this](Rows rows) { return maths_.rotate(rows.of(x), rows.of(table)); }, units(2.5), causes};
  }

  // Rounding a score to bfloat16 changes its weight the more, the larger the score is. Scaling each key by as
  // much shows what that does to these very scores.
  Allowance attention_allowance(const Tensor& q, const Tensor& k, const Tensor& v, double scale) {
    const auto scope = maths_.ops().scope();
    std::minstd_rand random;
    double factor = 1;
    const Tensor shaken = mapped(k, [&](double value, int64_t c) {
      if (c == 0) factor = 1 + kBf16Unit * (static_cast<double>(random() % 2001) / 1000 - 1);
      return value * factor;
    });
    const Difference effect =
        measure({maths_.attend(q, k, v, {.scale = scale})}, {maths_.attend(q, shaken, v, {.scale = scale})});
    const Allowance own = units(3);
    return {std::min(own.typical + 3 * effect.typical, 0.5), std::min(own.worst + 4 * effect.worst, 0.9)};
  }

  // Tries the powers of two around the right scale, and then ever closer neighbours.
  static double closest_scale(double right, FunctionRef<double(double)> error) {
    double best = right;
    double min_error = error(best);
    const auto attempt = [&](double scale) {
      if (const double found = error(scale); found < min_error)
        std::tie(best, min_error) = std::pair(scale, found);
    };
    for (int octave = -7; octave <= 7; ++octave) attempt(std::ldexp(right, octave));
    for (int halvings = 1; halvings <= 8; ++halvings) {
      const double factor = std::exp2(std::ldexp(1.0, -halvings));
      for (const double scale : {best * factor, best / factor}) attempt(scale);
    }
    return best;
  }

  StageRule attention() {
    const Tensor q = at("q_roped");
    const Tensor k = at("k_roped");
    const Tensor v = project("v", at("x_normed"));
    const double scale = 1 / std::sqrt(s_.head_width);
    const auto with = [=, this](const Tensor& keys, const Tensor& values, int64_t ahead,
                                double by) -> Compute {
      return [=, this](Rows rows) {
        return maths_.attend(rows.of(q), keys, values, {rows.begin, ahead, by});
      };
    };
    const auto causes = [=, this](Rows trial) {
      const auto in_turn = [&](const Tensor& x) {
        return maths_.make(
            q.shape, [&](int64_t t, int64_t h, int64_t c) { return *x.at<float>(t, h % s_.kv_heads, c); });
      };
      const double closest = closest_scale(scale, [&](double by) {
        const auto scope = maths_.ops().scope();
        return measure({with(k, v, 0, by)(trial)}, {trial.of(at("attn_out"))}).typical;
      });
      std::vector<Cause> all{
          {"the causal mask is missing", with(k, v, s_.tokens, scale)},
          {"the causal mask is off by one: a token sees the next", with(k, v, 1, scale)},
          {"the causal mask is off by one: a token does not see itself", with(k, v, -1, scale)},
          {text("the scale of the scores is about {:.3g}, not 1/sqrt(Dh) = {:.3g}", closest, scale),
           with(k, v, 0, closest)},
          {"query head h reads KV head h % Hkv, not h / (Hq / Hkv)", with(in_turn(k), in_turn(v), 0, scale)},
          {"w_v_proj is read transposed", with(k, project("v", at("x_normed"), true), 0, scale)}};
      if (at("k_normed"))
        all.push_back({"it reads the keys from before RoPE", with(at("k_normed"), v, 0, scale)});
      if (at("table"))
        all.push_back(
            {"RoPE is applied to the values too", with(k, maths_.rotate(v, at("table")), 0, scale)});
      if (at("x_input"))
        all.push_back({"the values are projected from x_input, not x_normed",
                       with(k, project("v", at("x_input")), 0, scale)});
      return all;
    };
    return {with(k, v, 0, scale), attention_allowance(q, k, v, scale), causes};
  }

  StageRule output() {
    const auto sum = [this](const Tensor& residual, double of_residual, double of_projection,
                            bool transposed = false) -> Compute {
      return [=, this](Rows rows) {
        const Tensor x = rows.of(residual);
        const Tensor added = project("o", rows.of(at("attn_out")), transposed);
        return maths_.make(x.shape, [&](int64_t t, int64_t, int64_t c) {
          return of_residual * *x.at<float>(t, 0, c) + of_projection * *added.at<float>(t, 0, c);
        });
      };
    };
    const Tensor x = at("x_input");
    const auto causes = [=, this](Rows) {
      std::vector<Cause> all{{"the residual is not added", sum(x, 0, 1)},
                             {"the residual is added twice", sum(x, 2, 1)},
                             {"the output of attention is not added", sum(x, 1, 0)},
                             {"w_o_proj is read transposed", sum(x, 1, 1, true)}};
      if (at("x_normed")) all.push_back({"the residual is x_normed, not x_input", sum(at("x_normed"), 1, 1)});
      return all;
    };
    return {sum(x, 1, 1), units(2.5), causes};
  }

  const RawFolder& folder_;
  const RawShape& s_;
  int64_t start_;
  LayerMaths maths_;
  std::map<std::string, Tensor> values_;  // each file's tensor under its name, and RoPE's under "table"
  std::vector<std::string> unchecked_;
  bool input_is_zero_ = false;
  Report report_{"bfloat16"};
};

}  // namespace

Report check_raw(const std::filesystem::path& folder, const CheckOptions& options) {
  const RawFolder raw(folder,
                      options.partial ? RawFolder::Need::nothing : RawFolder::Need::stages_and_weights);
  const int64_t start = options.start_position.value_or(raw.shape().start_position);
  const int64_t last_start = std::numeric_limits<int32_t>::max() - raw.shape().tokens;
  require(0 <= start && start <= last_start, "start_position must be from 0 to {}, got {}", last_start,
          start);
  return RawCheck(raw, start).run();
}

}  // namespace farspan
