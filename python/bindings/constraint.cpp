#include "constraint.h"

#include <nanobind/stl/vector.h>

#include <cstring>
#include <span>
#include <vector>

#include "core/error.h"
#include "gil.h"

namespace farspan::python {
namespace {

class PythonConstraint final : public TokenConstraint {
 public:
  PythonConstraint(nb::handle engine, int64_t key) : engine_(engine), key_(key) {}

  void restrict(std::span<const Token> generated, std::span<uint32_t> allowed) override {
    const GilAcquire gil;
    const nb::object answer = ask("allowed_after", generated);
    if (answer.is_none()) return;
    const auto mask = nb::cast<nb::bytes>(answer);
    FARSPAN_INVARIANT(mask.size() >= allowed.size_bytes());
    const char* next = mask.c_str();
    for (uint32_t& word : allowed) {
      uint32_t own = 0;
      std::memcpy(&own, next, sizeof(own));
      word &= own;
      next += sizeof(own);
    }
  }

  std::vector<Token> predict(std::span<const Token> generated) override {
    const GilAcquire gil;
    const nb::object answer = ask("forced_after", generated);
    return answer.is_none() ? std::vector<Token>() : nb::cast<std::vector<Token>>(answer);
  }

 private:
  // The tokens go as bytes, which Python compares with those of the last call at once.
  nb::object ask(const char* method, std::span<const Token> generated) const {
    const nb::object constraint = engine_.attr("constraints").attr("get")(key_);
    if (constraint.is_none()) return nb::none();
    return constraint.attr(method)(nb::bytes(generated.data(), generated.size_bytes()));
  }

  nb::handle engine_;
  int64_t key_;
};

}  // namespace

std::shared_ptr<TokenConstraint> constraint_in(nb::handle engine, int64_t key) {
  return std::make_shared<PythonConstraint>(engine, key);
}

}  // namespace farspan::python
