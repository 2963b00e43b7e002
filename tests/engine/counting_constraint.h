#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "farspan/sampling.h"

namespace farspan {

// Every fourth token is any even one, and the three after it count on from there.
class CountingConstraint : public TokenConstraint {
 public:
  // Each prediction is wrong by `error`, and there is none unless `predicts`.
  explicit CountingConstraint(bool predicts, Token error = 0) : predicts_(predicts), error_(error) {}

  static bool allows(std::span<const Token> generated, Token token) {
    return generated.size() % 4 == 0 ? token % 2 == 0 && token < 90 : token == generated.back() + 1;
  }

  void restrict(std::span<const Token> generated, std::span<uint32_t> allowed) override {
    for (Token token = 0; token < 32 * std::ssize(allowed); ++token) {
      if (!allows(generated, token)) allowed[token / 32] &= ~(uint32_t{1} << (token % 32));
    }
  }

  std::vector<Token> predict(std::span<const Token> generated) override {
    std::vector<Token> tokens;
    for (size_t next = generated.size(); predicts_ && next % 4 != 0; ++next)
      tokens.push_back(generated.back() + 1 + static_cast<Token>(tokens.size()) + error_);
    return tokens;
  }

 private:
  bool predicts_;
  Token error_;
};

}  // namespace farspan
