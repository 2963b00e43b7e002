#include "plan/options.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/text.h"

namespace farspan {
namespace {

// An aggregate takes as many of these as it has members.
struct AnyMember {
  template <class T>
  operator T() const&& {
    std::abort();
  }
};
template <size_t... Index>
constexpr bool has_members(std::index_sequence<Index...> /*count*/) {
  return requires { EngineOptions{(void(Index), AnyMember{})...}; };
}
static_assert(has_members(std::make_index_sequence<kOptions.size()>()) &&
                  !has_members(std::make_index_sequence<kOptions.size() + 1>()),
              "each member of EngineOptions needs a row in kOptions");

bool holds_nul(const std::string& word) { return word.find('\0') != std::string::npos; }

void check_value(const Option& /*option*/, bool /*value*/) {}

void check_value(const Option& option, int64_t value) {
  const bool in_range = option.min <= value && value <= option.max;
  const bool is_power = option.kind == Option::Kind::power_of_two;
  require(in_range && (!is_power || std::has_single_bit(static_cast<uint64_t>(value))),
          "{} must be {}from {} to {}, got {}", option.name, is_power ? "a power of two " : "", option.min,
          option.max, value);
}

void check_value(const Option& option, int value) { check_value(option, int64_t{value}); }

void check_value(const Option& option, double value) {
  require(0 < value && value <= 1, "{} must be above 0 and at most 1, got {}", option.name, value);
}

void check_value(const Option& option, const std::string& value) {
  if (option.kind != Option::Kind::choice) return;
  if (!value.empty() && std::ranges::count(option.choices, value) > 0) return;
  std::string expected;
  for (const std::string_view name : option.choices) {
    if (!expected.empty()) expected += name == option.choices.back() ? " or " : ", ";
    expected += name.empty() ? "unset" : text("'{}'", name);
  }
  refuse("{} must be {}, got '{}'{}", option.name, expected, value, option.advice);
}

void check_value(const Option& option, const std::filesystem::path& value) {
  require(!value.empty() && !holds_nul(value.native()), "{} must be the path of a folder", option.name);
}

void check_value(const Option& option, const std::vector<std::string>& words) {
  require(std::ranges::none_of(words, holds_nul), "{} must not hold a NUL character", option.name);
}

template <class T>
void check_value(const Option& option, const std::optional<T>& value) {
  if (value) check_value(option, *value);
}

template <class T>
std::string spelled(const T& value) {
  return text("{}", value);
}
std::string spelled(const std::filesystem::path& path) { return path.string(); }
std::string spelled(const std::vector<std::string>& words) { return joined(words); }
template <class T>
std::string spelled(const std::optional<T>& value) {
  return value ? spelled(*value) : "unset";
}

template <class Enum>
Enum enum_named(std::span<const std::string_view> names, std::string_view name) {
  return static_cast<Enum>(std::ranges::find(names, name) - names.begin());
}

}  // namespace

ParsedOptions::ParsedOptions(const EngineOptions& given)
    : EngineOptions(given),
      dtype(enum_named<ModelDtype>(kModelDtypes, given.dtype)),
      device(enum_named<DeviceKind>(kDeviceKinds, given.device)),
      kv_cache_dtype(enum_named<CacheDtype>(kCacheDtypes, given.kv_cache_dtype)),
      quantization(enum_named<Quantization>(kQuantizations, given.quantization.value_or(""))),
      speculative(enum_named<Speculation>(kSpeculations, given.speculative.value_or(""))) {
  for (const Option& option : kOptions) {
    if (option.for_gpu && option.kind == Option::Kind::integer && !on_gpu()) continue;
    std::visit([&](auto member) { check_value(option, given.*member); }, option.member);
  }
  const char* rounding = kv_cache_dtype == CacheDtype::float16 ? "kv_cache_dtype 'float16'" : nullptr;
  if (int8_option() != nullptr) rounding = int8_option();
  if (rounding != nullptr && dtype == ModelDtype::float32)
    refuse("{} rounds, and dtype 'float32' must not; leave one of them out", rounding);
  require(launcher.empty() || tensor_parallel_size > 1,
          "launcher starts the ranks of tensor_parallel_size, which is 1");
  require(speculative != Speculation::mtp || !on_gpu(),
          "speculative 'mtp' does not run with device 'cuda'; use 'ngram' there");
  require(!kv_disk || kv_dir, "kv_disk caps the folder kv_dir, which is not set");
}

const char* ParsedOptions::int8_option() const {
  if (quantization == Quantization::int8) return "quantization";
  return kv_cache_dtype == CacheDtype::int8 ? "kv_cache_dtype 'int8'" : nullptr;
}

std::string literal_disk_key(const EngineOptions& options, std::span<const Option> table) {
  const EngineOptions defaults;
  std::string key;
  for (const Option& option : table) {
    if (option.disk_key != Option::DiskKey::literal) continue;
    std::visit(
        [&](auto member) {
          if (options.*member != defaults.*member)
            key += text("\n{}={}", option.name, spelled(options.*member));
        },
        option.member);
  }
  return key;
}

}  // namespace farspan
