#include "engine/hooks/tap_names.h"

#include <fnmatch.h>

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/text.h"

namespace farspan {
namespace {

constexpr std::string_view kLayersPrefix = "layers.";

bool glob_matches(std::string_view glob, std::string_view name) {
  return glob.find('\0') == std::string_view::npos &&
         fnmatch(std::string(glob).c_str(), std::string(name).c_str(), 0) == 0;
}

[[noreturn]] void refuse_glob(const ModelSpec& spec, std::string_view glob) {
  std::vector<std::string_view> stages;
  for (const std::vector<TapSpec>& layer : spec.taps) {
    for (const TapSpec& tap : layer) {
      if (std::ranges::count(stages, tap.name) == 0) stages.push_back(tap.name);
    }
  }
  refuse("no tap matches '{}'; this model has logits, and layers.0 to layers.{} with {}", glob,
         spec.layers - 1, joined(stages));
}

}  // namespace

std::optional<LayerTap> LayerTap::parse(std::string_view name) {
  if (!name.starts_with(kLayersPrefix)) return std::nullopt;
  uint32_t layer = 0;
  const auto [end, fault] = std::from_chars(name.begin() + kLayersPrefix.size(), name.end(), layer);
  if (fault != std::errc() || end == name.end() || *end != '.') return std::nullopt;
  return LayerTap{layer, {end + 1, name.end()}};
}

std::string LayerTap::name() const { return text("{}{}.{}", kLayersPrefix, layer, stage); }

std::vector<std::string> match_taps(const ModelSpec& spec, std::string_view pattern) {
  const std::vector<std::string_view> globs = split_trimmed(pattern, ",");
  std::vector<bool> used(globs.size());
  std::vector<std::string> names;
  const auto offer = [&](const std::string& name, const TapSpec& tap) {
    bool wanted = false;
    for (size_t i = 0; i < globs.size(); ++i) {
      if (tap.by_name_only && !globs[i].ends_with(tap.name)) continue;
      if (glob_matches(globs[i], name) || glob_matches(globs[i], tap.name)) wanted = used[i] = true;
    }
    if (wanted) names.push_back(name);
  };
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    for (const TapSpec& tap : spec.taps[layer]) offer(LayerTap{layer, tap.name}.name(), tap);
  }
  offer(std::string(kLogitsTap), {kLogitsTap});
  if (spec.first_draft_track)
    offer(std::string(kDraftLogitsTap), {.name = kDraftLogitsTap, .by_name_only = true});
  for (size_t i = 0; i < globs.size(); ++i) {
    if (!used[i]) refuse_glob(spec, globs[i]);
  }
  return names;
}

}  // namespace farspan
