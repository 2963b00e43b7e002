#pragma once

// A request's TokenConstraint stays with the caller, and rank 0 calls it back by an id.

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "farspan/sampling.h"
#include "parallel/wire.h"

namespace farspan {

using ConstraintId = int64_t;

// The caller's side. It keeps a constraint until rank 0 has let go of it.
class CallersConstraints {
 public:
  // Returns nothing for a null constraint.
  std::optional<ConstraintId> add(std::shared_ptr<TokenConstraint> constraint);
  void release(std::span<const ConstraintId> ids);
  // These answer Callback::restrict and Callback::predict.
  Message restrict(MessageReader& call);
  Message predict(MessageReader& call);

 private:
  std::shared_ptr<TokenConstraint> find(ConstraintId id);

  std::mutex mutex_;
  std::map<ConstraintId, std::shared_ptr<TokenConstraint>> constraints_;
  ConstraintId next_ = 0;
};

// Rank 0's side. It must outlive its proxies.
class ConstraintProxies {
 public:
  // Returns null without an id.
  std::shared_ptr<TokenConstraint> proxy_for(std::optional<ConstraintId> id);
  // Returns the ids whose proxies have gone since the last call.
  std::vector<ConstraintId> take_released();

 private:
  std::mutex mutex_;
  std::vector<ConstraintId> released_;
};

}  // namespace farspan
