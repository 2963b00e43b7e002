#include "parallel/ranks/worker.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "core/error.h"
#include "engine/service.h"
#include "parallel/dispatcher.h"
#include "parallel/ranks/constraints.h"
#include "parallel/ranks/rank.h"
#include "platform/host_limits.h"
#include "platform/topology.h"

namespace farspan {
namespace {

using Clock = std::chrono::steady_clock;

// Each question to the caller wakes a process, which is too slow for every layer.
constexpr std::chrono::milliseconds kInterruptInterval{50};

// Every rank calls this before it starts threads or takes memory, which then comes from its own NUMA nodes. A
// launcher's binding is narrowed, never widened. Returns how many threads are this rank's.
int take_processors(ProcessGroup& process_group) {
  const RankInfo& info = process_group.rank_info();
  const std::pair own(info.host, allowed_processors());
  const auto all = process_group.all_gather(own);
  const Sharding among_equals{std::count(all.begin(), all.begin() + info.world.rank, own),
                              std::ranges::count(all, own)};
  const Binding binding = binding_of(among_equals, allowed_cores());
  bind_to(binding.processors);
  const int64_t ranks = info.local.ranks;
  return std::max(1, static_cast<int>(usable_threads("/", binding.threads * ranks) / ranks));
}

// Every rank calls this. It returns null if the caller has left without opening a model.
std::shared_ptr<Rank> open_rank(ProcessGroup& process_group, std::optional<Opening> opening, int threads) {
  opening = process_group.broadcast(opening);
  if (!opening) return nullptr;
  opening->options.threads = opening->options.threads.value_or(threads);
  std::shared_ptr<Rank> rank;
  process_group.together([&] { rank = std::make_shared<Rank>(*opening, process_group); });
  return rank;
}

// Rank 0's side of the protocol.
class Leader {
 public:
  Leader(ProcessGroup& process_group, int threads) : process_group_(process_group), threads_(threads) {}

  Message answer(MessageReader& call) {
    const auto method = call.next<Call>();
    if (method == Call::open) return open(call);
    const auto tokens = [&] { return call.next<std::vector<Token>>(); };
    switch (method) {
      case Call::submit: {
        const std::vector<Token> prompt = tokens();
        const SamplingParams params = params_of(call);
        const RequestId request = service_->submit(prompt, params, call.next<MailboxId>());
        return encode(request, constraints_.take_released());
      }
      case Call::advance: {
        const auto mailbox = call.next<MailboxId>();
        return encode(service_->advance(mailbox, call.next<Until>(), callers_interrupt()));
      }
      case Call::take:
        return encode(service_->take(call.next<MailboxId>()));
      case Call::cancel_all:
        service_->cancel_all(call.next<MailboxId>());
        return {};
      case Call::cancel:
        service_->cancel(call.next<RequestId>());
        return {};
      case Call::idle:
        return encode(service_->idle());
      case Call::generate: {
        const std::vector<Token> prompt = tokens();
        const FinishReason reason = service_->generate(prompt, params_of(call), report);
        return encode(reason, constraints_.take_released());
      }
      case Call::logits: {
        const std::vector<Token> prompt = tokens();
        return encode(service_->logits(prompt, call.next<std::optional<int64_t>>(), callers_interrupt()));
      }
      case Call::attention_mass: {
        const std::vector<Token> prompt = tokens();
        const auto starts = call.next<std::vector<int32_t>>();
        return encode(service_->attention_mass(prompt, starts, call.next<int64_t>(), callers_interrupt()));
      }
      case Call::check_tokens:
        service_->check_tokens(tokens());
        return {};
      case Call::replay: {
        const std::vector<Token> all = tokens();
        return encode(service_->replay(all, call.next<int64_t>(), report, callers_interrupt()));
      }
      case Call::advance_refresh:
        return encode(service_->advance_refresh());
      case Call::keep: {
        auto order = call.next<KeepOrder>();
        return encode(service_->keep(std::move(order), call.next<std::string>()));
      }
      case Call::add_hook:
        add_hook(call);
        return {};
      case Call::remove_hook:
        remove_hook(call.next<HookId>());
        return {};
      case Call::stats:
        return encode(service_->stats());
      default:
        return encode(service_->take_warnings());
    }
  }

  void dismiss() {
    service_.reset();
    if (rank_) rank_->dismiss();
    if (!opened_) open_rank(process_group_, std::nullopt, threads_);
  }

 private:
  Message open(MessageReader& call) {
    const auto version = call.next<std::string>();
    require(version == FARSPAN_VERSION, "farspan-worker is of version {}, and its caller of {}",
            FARSPAN_VERSION, version);
    const auto opening = call.next<Opening>();
    require(process_group_.size() == opening.options.tensor_parallel_size,
            "the launcher started {} ranks that know of each other, not {}; it must belong to the MPI that "
            "farspan-worker was built with",
            process_group_.size(), opening.options.tensor_parallel_size);
    opened_ = true;
    rank_ = open_rank(process_group_, opening, threads_);
    service_ = service_of(rank_);
    return encode(service_->info(), service_->precision());
  }

  SamplingParams params_of(MessageReader& call) {
    auto params = call.next<SamplingParams>();
    params.constraint = constraints_.proxy_for(call.next<std::optional<ConstraintId>>());
    return params;
  }

  static Interrupt callers_interrupt() {
    return [due = Clock::now()]() mutable {
      if (Clock::now() < due) return false;
      const bool stop = decode<bool>(call_back(encode(Callback::interrupt)));
      due = Clock::now() + kInterruptInterval;
      return stop;
    };
  }

  static bool report(Update& update) { return decode<bool>(call_back(encode(Callback::update, update))); }

  void add_hook(MessageReader& call) {
    const auto id = call.next<HookId>();
    const HookId own = service_->add_hook(call.next<std::vector<std::string>>(), [id](const Tap& tap) {
      const Tensor& value = tap.value;
      const Message patch = call_back(encode(Callback::hook, id, tap.name, value.dtype, value.shape,
                                             std::span(value.address(0), value.bytes()), tap.requests,
                                             tap.positions, tap.tokens));
      if (!patch.empty()) std::memcpy(value.data, patch.data(), value.bytes());
      return !patch.empty();
    });
    const std::scoped_lock lock(hooks_mutex_);
    hooks_.emplace(id, own);
  }

  void remove_hook(HookId id) {
    const std::scoped_lock lock(hooks_mutex_);
    if (const auto removed = hooks_.extract(id)) service_->remove_hook(removed.mapped());
  }

  ProcessGroup& process_group_;
  int threads_;
  bool opened_ = false;  // The caller has tried to open a model.
  ConstraintProxies constraints_;
  std::shared_ptr<Rank> rank_;
  std::unique_ptr<Service> service_;
  std::mutex hooks_mutex_;
  std::map<HookId, HookId> hooks_;  // the caller's id of each hook -> its id here
};

void follow_leader(ProcessGroup& process_group, int threads) {
  std::shared_ptr<Rank> rank;
  try {
    rank = open_rank(process_group, std::nullopt, threads);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): rank 0 tells the caller
  }
  if (rank) rank->follow();
}

}  // namespace

void run_worker(Collectives& collectives, const std::string& socket) {
  ProcessGroup process_group(collectives);
  const std::string version = process_group.broadcast(std::string(FARSPAN_VERSION));
  require(version == FARSPAN_VERSION, "this rank is of version {}, and rank 0 of {}", FARSPAN_VERSION,
          version);
  const int threads = take_processors(process_group);
  if (!process_group.is_leader()) return follow_leader(process_group, threads);
  Leader leader(process_group, threads);
  serve_caller(socket, [&](MessageReader& call) { return leader.answer(call); });
  leader.dismiss();
}

}  // namespace farspan
