#include "parallel/ranks/remote_service.h"

#include <map>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "parallel/dispatcher.h"
#include "parallel/ranks/constraints.h"

namespace farspan {
namespace {

// The caller's interrupt during one call. Rank 0 asks it between layers. While rank 0 is silent it is asked
// here, and its exception is held back for rank 0. A second one means that the caller will wait no longer.
class Interruption {
 public:
  explicit Interruption(const Interrupt& interrupt) : interrupt_(interrupt) {}

  bool ask() {
    rethrow_held();
    return stops_ || (interrupt_ && interrupt_());
  }
  void on_silence() {
    try {
      stops_ = stops_ || (interrupt_ && interrupt_());
    } catch (...) {
      if (std::exchange(held_, std::current_exception())) throw;
    }
  }
  void rethrow_held() {
    if (held_) std::rethrow_exception(std::exchange(held_, nullptr));
  }

 private:
  const Interrupt& interrupt_;
  bool stops_ = false;
  std::exception_ptr held_;
};

class RemoteService final : public Service {
 public:
  RemoteService(const Opening& opening, ModelSpec spec, FunctionRef<void()> on_silence)
      : spec_(std::move(spec)),
        ranks_(opening.options.launcher, opening.options.tensor_parallel_size, on_silence) {
    const auto no_callback = [](MessageReader&) { return Message(); };
    std::tie(info_, precision_) = decode<std::pair<ModelInfo, std::string>>(
        ranks_.call(encode(Call::open, std::string_view(FARSPAN_VERSION), opening), no_callback, on_silence));
  }

  RequestId submit(std::span<const Token> prompt, const SamplingParams& params, MailboxId mailbox) override {
    return result_of<RequestId>(
        call(Call::submit, prompt, params, constraints_.add(params.constraint), mailbox));
  }
  bool advance(MailboxId mailbox, Until until, const Interrupt& interrupt) override {
    return decode<bool>(call_with_callbacks(interrupt, {}, Call::advance, mailbox, until));
  }
  std::vector<Update> take(MailboxId mailbox) override {
    return decode<std::vector<Update>>(call(Call::take, mailbox));
  }
  void cancel_all(MailboxId mailbox) override { unless_gone(Call::cancel_all, mailbox); }
  void cancel(RequestId request) override { unless_gone(Call::cancel, request); }
  bool idle() override { return decode<bool>(call(Call::idle)); }

  FinishReason generate(std::span<const Token> prompt, const SamplingParams& params,
                        const OnUpdate& on_update) override {
    return result_of<FinishReason>(call_with_callbacks({}, on_update, Call::generate, prompt, params,
                                                       constraints_.add(params.constraint)));
  }
  std::vector<float> logits(std::span<const Token> tokens, std::optional<int64_t> last,
                            const Interrupt& interrupt) override {
    return decode<std::vector<float>>(call_with_callbacks(interrupt, {}, Call::logits, tokens, last));
  }
  std::vector<float> attention_mass(std::span<const Token> tokens, std::span<const int32_t> starts,
                                    int64_t last, const Interrupt& interrupt) override {
    return decode<std::vector<float>>(
        call_with_callbacks(interrupt, {}, Call::attention_mass, tokens, starts, last));
  }
  void check_tokens(std::span<const Token> tokens) override { call(Call::check_tokens, tokens); }
  FinishReason replay(std::span<const Token> tokens, int64_t prompt, const OnUpdate& on_update,
                      const Interrupt& interrupt) override {
    return decode<FinishReason>(call_with_callbacks(interrupt, on_update, Call::replay, tokens, prompt));
  }

  RefreshState advance_refresh() override { return decode<RefreshState>(call(Call::advance_refresh)); }
  bool keep(KeepOrder order, const std::string& cache_salt) override {
    return decode<bool>(call(Call::keep, order, cache_salt));
  }

  // Another thread's step may call the hook before rank 0 has answered, so it goes by an id of ours.
  HookId add_hook(std::span<const std::string> taps, Hook hook) override {
    std::unique_lock lock(mutex_);
    const HookId id = next_hook_++;
    hooks_.emplace(id, std::make_shared<Hook>(std::move(hook)));
    lock.unlock();
    call(Call::add_hook, id, taps);
    return id;
  }
  void remove_hook(HookId hook) override {
    std::unique_lock lock(mutex_);
    const auto removed = hooks_.extract(hook);
    lock.unlock();
    if (removed) unless_gone(Call::remove_hook, hook);
  }

  const ModelSpec& spec() const override { return spec_; }
  const ModelInfo& info() const override { return info_; }
  const std::string& precision() const override { return precision_; }
  Stats stats() override { return decode<Stats>(call(Call::stats)); }
  std::vector<std::string> take_warnings() override {
    const Message warnings = unless_gone(Call::take_warnings);
    return warnings.empty() ? std::vector<std::string>() : decode<std::vector<std::string>>(warnings);
  }

 private:
  // Makes a call to rank 0, and answers its callbacks until the reply comes.
  template <class... Arguments>
  Message call_with_callbacks(const Interrupt& interrupt, const OnUpdate& on_update, Call method,
                              const Arguments&... arguments) {
    Interruption interruption(interrupt);
    const auto answer = [&](MessageReader& callback) {
      const auto kind = callback.next<Callback>();
      if (kind == Callback::interrupt) return encode(interruption.ask());
      if (kind == Callback::hook) return run_hook(callback);
      if (kind == Callback::restrict) return constraints_.restrict(callback);
      if (kind == Callback::predict) return constraints_.predict(callback);
      auto update = callback.next<Update>();
      return encode(on_update(update));
    };
    Message reply = ranks_.call(encode(method, arguments...), answer, [&] { interruption.on_silence(); });
    interruption.rethrow_held();
    return reply;
  }
  template <class... Arguments>
  Message call(Call method, const Arguments&... arguments) {
    return call_with_callbacks({}, {}, method, arguments...);
  }
  // Callers clean up with these calls, which must not throw once the ranks have gone.
  template <class... Arguments>
  Message unless_gone(Call method, const Arguments&... arguments) {
    try {
      return call(method, arguments...);
    } catch (const RanksGone&) {
      return {};
    }
  }

  template <class Result>
  Result result_of(const Message& reply) {
    const auto [result, released] = decode<std::pair<Result, std::vector<ConstraintId>>>(reply);
    constraints_.release(released);
    return result;
  }

  // Returns the patched value, or nothing.
  Message run_hook(MessageReader& tap) {
    std::unique_lock lock(mutex_);
    const auto found = hooks_.find(tap.next<HookId>());
    if (found == hooks_.end()) return {};
    const std::shared_ptr<Hook> hook = found->second;
    lock.unlock();
    const auto name = tap.next<std::string>();
    const auto dtype = tap.next<DType>();
    const auto shape = tap.next<Shape>();
    auto value = tap.next<Message>();
    const auto requests = tap.next<std::vector<RequestId>>();
    const auto positions = tap.next<std::vector<int32_t>>();
    const auto tokens = tap.next<std::vector<Token>>();
    if (!(*hook)({name, Tensor::dense(value.data(), dtype, shape), requests, positions, tokens})) return {};
    return value;
  }

  ModelSpec spec_;
  Dispatcher ranks_;
  ModelInfo info_;
  std::string precision_;
  CallersConstraints constraints_;
  std::mutex mutex_;  // This guards the hooks.
  std::map<HookId, std::shared_ptr<Hook>> hooks_;
  HookId next_hook_ = 0;
};

}  // namespace

std::unique_ptr<Service> start_ranks(Opening opening, const Interrupt& interrupt) {
  // A config that is refused should start no processes.
  const Config config = Config::load(opening.folder, opening.options.hf_overrides);
  check_supported(config);
  LayerRange layer_range = layer_range_for(opening.options, opening.model_slice.layer_range);
  layer_range.sharding = {0, opening.options.tensor_parallel_size};
  ModelSpec spec = describe_model(config, nullptr, layer_range);

  opening.folder = std::filesystem::absolute(opening.folder);
  if (std::optional<std::filesystem::path>& kv_dir = opening.options.kv_dir)
    kv_dir = std::filesystem::absolute(*kv_dir);
  return std::make_unique<RemoteService>(opening, std::move(spec), [&] {
    if (interrupt && interrupt()) throw std::runtime_error("interrupted while the ranks were starting");
  });
}

}  // namespace farspan
