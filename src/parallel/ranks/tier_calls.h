#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "cache/tiers/residency.h"
#include "parallel/wire.h"

namespace farspan {

// One call of the page manager to its lower tiers.
struct TierCall {
  enum class Kind : uint8_t {
    seal,
    set_held,
    forget,
    adopt,
    save_snapshot,
    holds,
    has_snapshot,
    load_snapshot
  };

  // Returns the answer of the last three kinds, and true for the others.
  bool apply(Residency& residency) const;

  Kind kind = Kind::seal;
  PageId page = -1;
  PageId previous = -1;
  bool flag = false;  // the `shared` of seal, or the `held` of set_held
  std::vector<int32_t> tokens{};
  Salt salt = 0;
  SnapshotPlace snapshot{};
};
FARSPAN_FIELDS(SnapshotPlace, windows, state)
FARSPAN_FIELDS(TierCall, kind, page, previous, flag, tokens, salt, snapshot)

// Forwards the calls of rank 0's page manager to the tiers of all ranks. Its calls wait here, in order, to go
// out with the next step or question. A page counts as stored only if every rank has its shard.
class TierCallQueue final : public LowerTiers {
 public:
  // `ask` has all ranks apply what `take` gives, and says whether all answered yes.
  explicit TierCallQueue(std::function<bool()> ask) : ask_(std::move(ask)) {}

  std::vector<TierCall> take() { return std::exchange(calls_, {}); }

  void seal(PageId page, const NextUnit& next, bool shared) override;
  void set_held(PageId page, bool held) override;
  void forget(PageId page) override;
  PageId recall(const NextUnit& next, FunctionRef<PageId()> allocate) override;
  void save_snapshot(PageId page, const SnapshotPlace& snapshot) override;
  bool has_snapshot(PageId page) override;
  bool load_snapshot(PageId page, const SnapshotPlace& snapshot) override;

 private:
  bool ask(TierCall question);

  std::function<bool()> ask_;
  std::vector<TierCall> calls_;
};

}  // namespace farspan
