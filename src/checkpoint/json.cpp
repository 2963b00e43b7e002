#include "checkpoint/json.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "platform/mapped_file.h"

namespace farspan {
namespace {

constexpr size_t kExcerptLength = 200;

[[noreturn]] void fail(Json::Blame blame, const std::string& source, const std::string& problem) {
  if (blame == Json::Blame::file) refuse_file("{}: {}", source, problem);
  refuse("{}: {}", source, problem);
}

// The parser's own hook for this takes quadratic time on a large header.
bool is_too_deep(std::string_view json) {
  int64_t depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < json.size() && depth <= kMaxJsonDepth; ++i) {
    const char c = json[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted && (c == '[' || c == '{')) ++depth;
    if (!quoted && (c == ']' || c == '}')) --depth;
  }
  return depth > kMaxJsonDepth;
}

// Returns the message without the library's error code, and without the input that it quotes, which need not
// be text.
std::string_view cause_of(const nlohmann::json::exception& error) {
  std::string_view message = error.what();
  message.remove_prefix(message.find(' ') + 1);
  return message.substr(0, message.find("; last read")).substr(0, kExcerptLength);
}

}  // namespace

struct Json::Document {
  nlohmann::json root;
  std::string source;
  Blame blame;
};

Json::Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string path)
    : document_(std::move(document)), value_(value), path_(std::move(path)) {}

Json Json::parse(std::string_view text, std::string source, Blame blame) {
  return parse(text, std::move(source), blame, blame);
}

Json Json::read(const std::filesystem::path& path, Blame blame) {
  return parse(MappedFile(path).bytes(), path.string(), Blame::file, blame);
}

Json Json::parse(std::string_view text, std::string source, Blame for_syntax, Blame for_values) {
  if (text.size() > kMaxJsonBytes) {
    fail(for_syntax, source,
         farspan::text("{} bytes of JSON, over the limit of {}", text.size(), kMaxJsonBytes));
  }
  if (is_too_deep(text)) {
    fail(for_syntax, source, farspan::text("JSON nested deeper than the limit of {} levels", kMaxJsonDepth));
  }
  nlohmann::json root;
  try {
    root = nlohmann::json::parse(text);  // skips a byte order mark
  } catch (const nlohmann::json::exception& error) {
    fail(for_syntax, source, farspan::text("not valid JSON: {}", cause_of(error)));
  }
  if (!root.is_object()) {
    fail(for_syntax, source, farspan::text("must hold a JSON object, got {}", root.type_name()));
  }
  const auto document = std::make_shared<Document>(Document{std::move(root), std::move(source), for_values});
  return {document, &document->root, ""};
}

std::string Json::quote(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Json::operator bool() const { return value_ != nullptr && !value_->is_null(); }

bool Json::is_list() const { return *this && value_->is_array(); }

bool Json::is_number() const { return *this && value_->is_number(); }

bool Json::is_off() const {
  return !*this || value_->empty() || *value_ == false || *value_ == 0 ||
         (value_->is_string() && value_->get_ref<const std::string&>().empty());
}

Json Json::operator[](std::string_view key) const {
  const nlohmann::json* member = nullptr;
  if (*this) {
    if (!value_->is_object()) refuse_as_not("an object");
    const auto found = value_->find(std::string(key));
    if (found != value_->end()) member = &*found;
  }
  return {document_, member, text("{}{}{}", path_, path_.empty() ? "" : ".", key)};
}

std::vector<std::string> Json::keys() const {
  std::vector<std::string> keys;
  if (!*this) return keys;
  if (!value_->is_object()) refuse_as_not("an object");
  for (auto member = value_->begin(); member != value_->end(); ++member) keys.push_back(member.key());
  return keys;
}

std::vector<Json> Json::items() const {
  std::vector<Json> items;
  if (!*this) return items;
  if (!is_list()) refuse_as_not("a list");
  if (value_->size() > kMaxJsonItems) refuse_as_not(text("a list of at most {} items", kMaxJsonItems));
  for (const nlohmann::json& item : *value_) {
    items.push_back(Json(document_, &item, text("{}[{}]", path_, items.size())));
  }
  return items;
}

int64_t Json::integer(int64_t min, int64_t max) const {
  // 4096.0 will do. Below 2^53 a double holds every integer.
  const double value = *this && value_->is_number() ? value_->get<double>() : std::nan("");
  const bool whole = std::fabs(value) < 0x1p53 && value == std::floor(value);
  if (!whole || static_cast<int64_t>(value) < min || static_cast<int64_t>(value) > max) {
    refuse_as_not(text("an integer from {} to {}", min, max));
  }
  return static_cast<int64_t>(value);
}

double Json::number() const {
  if (!*this || !value_->is_number()) refuse_as_not("a number");
  return value_->get<double>();
}

bool Json::boolean() const {
  if (is_number() && (number() == 0 || number() == 1)) return number() == 1;
  if (!*this || !value_->is_boolean()) refuse_as_not("true or false");
  return value_->get<bool>();
}

std::string Json::string() const {
  if (!*this || !value_->is_string()) refuse_as_not("a string");
  return value_->get<std::string>();
}

void Json::refuse_as_not(std::string_view expected) const {
  fail(document_->blame, document_->source,
       text("{} must be {}, {} {}", path_, expected, is_written() ? "got" : "but is", excerpt()));
}

void Json::refuse_because(std::string_view reason) const {
  fail(document_->blame, document_->source, text("{} is {}, but {}", path_, excerpt(), reason));
}

std::string Json::dump() const { return value_ != nullptr ? value_->dump() : ""; }

std::string Json::excerpt() const {
  if (!is_written()) return "missing";
  const std::string whole = value_->dump(-1, ' ', /*ensure_ascii=*/true);
  return whole.size() <= kExcerptLength ? whole : whole.substr(0, kExcerptLength) + "...";
}

}  // namespace farspan
