#pragma once

// Values as bytes, between processes of one build. Nothing here is stored, so it has no version of its own.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <optional>
#include <ranges>
#include <span>
#include <stdexcept>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

// Lets a struct be sent. It must name every field, so a new one cannot be forgotten.
#define FARSPAN_FIELDS(Type, ...)                                        \
  inline auto fields_of(Type& whole) { /* NOLINT(*-macro-parentheses) */ \
    auto& [__VA_ARGS__] = whole;                                         \
    return std::tie(__VA_ARGS__);                                        \
  }

namespace farspan {

using Message = std::vector<std::byte>;

namespace wire {

template <class T>
concept Listed = requires(T& value) {
  fields_of(value);
};
template <class T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <class T>
concept Tuple = requires {
  std::tuple_size<T>::value;
};
template <class T>
concept Plain =
    std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> && !std::ranges::range<T> && !Optional<T>;
template <class T>
concept PlainRange = std::ranges::contiguous_range<T> && Plain<std::ranges::range_value_t<T>>;

void put_bytes(Message& message, const void* data, size_t bytes);

template <class T>
void put(Message& message, const T& value) {
  if constexpr (Listed<T>) {
    put(message, fields_of(const_cast<T&>(value)));
  } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
    put(message, value.native());
  } else if constexpr (Optional<T>) {
    put(message, value.has_value());
    if (value) put(message, *value);
  } else if constexpr (PlainRange<T>) {
    put(message, value.size());
    put_bytes(message, value.data(), std::span(value).size_bytes());
  } else if constexpr (std::ranges::range<T>) {
    put(message, value.size());
    for (const auto& item : value) put(message, item);
  } else if constexpr (Tuple<T>) {
    std::apply([&](const auto&... parts) { (put(message, parts), ...); }, value);
  } else {
    static_assert(Plain<T>, "this type needs FARSPAN_FIELDS");
    put_bytes(message, &value, sizeof(value));
  }
}

}  // namespace wire

// A span or a string_view arrives as a vector or a string.
template <class... Values>
Message encode(const Values&... values) {
  Message message;
  (wire::put(message, values), ...);
  return message;
}

// Takes values in the order in which they were encoded. The message outlives it.
class MessageReader {
 public:
  explicit MessageReader(std::span<const std::byte> message) : rest_(message) {}

  template <class T>
  T next() {
    T value{};
    fill(value);
    return value;
  }

 private:
  void require_left(size_t count, size_t bytes_each) const {
    if (count > rest_.size() / bytes_each) throw std::runtime_error("a message between ranks is cut off");
  }
  void fill_bytes(void* data, size_t bytes) {
    require_left(bytes, 1);
    if (bytes > 0) std::memcpy(data, rest_.data(), bytes);
    rest_ = rest_.subspan(bytes);
  }

  template <class T>
  void fill(T& value) {
    if constexpr (wire::Listed<T>) {
      auto fields = fields_of(value);
      fill(fields);
    } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
      value = next<std::filesystem::path::string_type>();
    } else if constexpr (wire::Optional<T>) {
      value = next<bool>() ? T(next<typename T::value_type>()) : std::nullopt;
    } else if constexpr (wire::PlainRange<T>) {
      const auto count = next<size_t>();
      require_left(count, sizeof(typename T::value_type));
      value.resize(count);
      fill_bytes(value.data(), std::span(value).size_bytes());
    } else if constexpr (requires { typename T::mapped_type; }) {
      const auto pairs = next<std::vector<std::pair<typename T::key_type, typename T::mapped_type>>>();
      value = T(pairs.begin(), pairs.end());
    } else if constexpr (std::ranges::range<T>) {
      value.clear();
      for (auto count = next<size_t>(); count > 0; --count)
        value.insert(value.end(), next<typename T::value_type>());
    } else if constexpr (wire::Tuple<T>) {
      std::apply([this](auto&... parts) { (this->fill(parts), ...); }, value);
    } else {
      fill_bytes(&value, sizeof(value));
    }
  }

  std::span<const std::byte> rest_;
};

template <class T>
T decode(std::span<const std::byte> message) {
  return MessageReader(message).next<T>();
}

}  // namespace farspan
