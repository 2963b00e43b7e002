#include "parallel/process_group.h"

#include <optional>
#include <utility>

#include "core/error.h"
#include "parallel/failure.h"

namespace farspan {
namespace {

struct AnotherFailed : std::exception {};

class ExchangeWithBarriers final : public Exchange {
 public:
  ExchangeWithBarriers(ProcessGroup& process_group, std::unique_ptr<Exchange> inner)
      : process_group_(process_group), inner_(std::move(inner)) {}

  Sharding sharding() const override { return inner_->sharding(); }
  void all_gather(const float* own, float* all, int64_t count) override {
    process_group_.barrier();
    inner_->all_gather(own, all, count);
  }
  void all_to_all(const float* from, float* to, int64_t count) override {
    process_group_.barrier();
    inner_->all_to_all(from, to, count);
  }

 private:
  ProcessGroup& process_group_;
  std::unique_ptr<Exchange> inner_;
};

class SingleRank final : public Collectives {
 public:
  const RankInfo& rank_info() const override { return rank_info_; }
  bool all(bool holds) override { return holds; }
  void broadcast(Message& /*message*/) override {}
  std::vector<Message> gather(Message own) override { return {std::move(own)}; }
  std::unique_ptr<Exchange> open_exchange(Backend& /*backend*/) override { return nullptr; }

 private:
  RankInfo rank_info_;
};

}  // namespace

// The group is never freed, since an engine may outlive the statics.
ProcessGroup& ProcessGroup::alone() {
  static ProcessGroup* const process_group = new ProcessGroup(*new SingleRank);
  return *process_group;
}

void ProcessGroup::together(FunctionRef<void()> body) {
  std::exception_ptr own;
  try {
    body();
    return barrier();
  } catch (const AnotherFailed&) {  // NOLINT(bugprone-empty-catch): that rank says why
  } catch (...) {
    own = std::current_exception();
    collectives_.all(false);
  }
  fail_together(own);
}

void ProcessGroup::barrier() {
  if (!collectives_.all(true)) throw AnotherFailed();
}

void ProcessGroup::fail_together(const std::exception_ptr& own) {
  const auto failures = all_gather(own ? std::optional(RankFailure::of(own)) : std::nullopt);
  std::optional<RankFailure> first;
  for (size_t rank = 0; rank < failures.size(); ++rank) {
    const std::optional<RankFailure>& failure = failures[rank];
    if (!failure) continue;
    if (first) {
      first->pages.insert(first->pages.end(), failure->pages.begin(), failure->pages.end());
      continue;
    }
    if (rank == 0 && is_leader() && failure->kind != RankFailure::Kind::pages_lost)
      std::rethrow_exception(own);
    first = failure;
    first->message = text("rank {}: {}", rank, failure->message);
  }
  FARSPAN_INVARIANT(first.has_value());
  first->raise();
}

std::unique_ptr<Exchange> ProcessGroup::open_exchange(Backend& backend) {
  barrier();
  std::unique_ptr<Exchange> inner = collectives_.open_exchange(backend);
  return inner ? std::make_unique<ExchangeWithBarriers>(*this, std::move(inner)) : nullptr;
}

}  // namespace farspan
