#include "parallel/ranks/constraints.h"

#include <algorithm>
#include <utility>

#include "parallel/dispatcher.h"
#include "parallel/ranks/protocol.h"

namespace farspan {
namespace {

class Proxy final : public TokenConstraint {
 public:
  explicit Proxy(ConstraintId id) : id_(id) {}

  void restrict(std::span<const Token> generated, std::span<uint32_t> allowed) override {
    const Message reply = call_back(encode(Callback::restrict, id_, generated, allowed));
    std::ranges::copy(decode<std::vector<uint32_t>>(reply), allowed.begin());
  }
  std::vector<Token> predict(std::span<const Token> generated) override {
    return decode<std::vector<Token>>(call_back(encode(Callback::predict, id_, generated)));
  }

 private:
  ConstraintId id_;
};

}  // namespace

std::optional<ConstraintId> CallersConstraints::add(std::shared_ptr<TokenConstraint> constraint) {
  if (!constraint) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  constraints_.emplace(next_, std::move(constraint));
  return next_++;
}

void CallersConstraints::release(std::span<const ConstraintId> ids) {
  const std::scoped_lock lock(mutex_);
  for (const ConstraintId id : ids) constraints_.erase(id);
}

std::shared_ptr<TokenConstraint> CallersConstraints::find(ConstraintId id) {
  const std::scoped_lock lock(mutex_);
  return constraints_.at(id);
}

Message CallersConstraints::restrict(MessageReader& call) {
  const std::shared_ptr<TokenConstraint> constraint = find(call.next<ConstraintId>());
  const auto generated = call.next<std::vector<Token>>();
  auto allowed = call.next<std::vector<uint32_t>>();
  constraint->restrict(generated, allowed);
  return encode(allowed);
}

Message CallersConstraints::predict(MessageReader& call) {
  const std::shared_ptr<TokenConstraint> constraint = find(call.next<ConstraintId>());
  return encode(constraint->predict(call.next<std::vector<Token>>()));
}

std::shared_ptr<TokenConstraint> ConstraintProxies::proxy_for(std::optional<ConstraintId> id) {
  if (!id) return nullptr;
  return {new Proxy(*id), [this, id](const Proxy* proxy) {
            delete proxy;
            const std::scoped_lock lock(mutex_);
            released_.push_back(*id);
          }};
}

std::vector<ConstraintId> ConstraintProxies::take_released() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(released_, {});
}

}  // namespace farspan
