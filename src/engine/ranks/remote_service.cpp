#include "engine/ranks/remote_service.h"

#include <map>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "parallel/switchboard.h"

namespace farspan {
namespace {

// What rank 0 may call during one call of ours, beside the hooks.
struct Listeners {
  const Interrupt& interrupt;
  const OnUpdate& on_update;
};

class RemoteService final : public Service {
 public:
  RemoteService(const Opening& opening, ModelSpec spec)
      : spec_(std::move(spec)), ranks_(opening.options.launcher, opening.options.tensor_parallel_size) {
    info_ = decode<ModelInfo>(call(Call::open, std::string_view(FARSPAN_VERSION), opening));
  }

  RequestId submit(std::span<const Token> prompt, const SamplingParams& params) override {
    return decode<RequestId>(call(Call::submit, prompt, params));
  }
  std::vector<Update> step(const Interrupt& interrupt) override {
    return decode<std::vector<Update>>(listening({interrupt, {}}, Call::step));
  }
  void cancel(RequestId request) override { unless_gone(Call::cancel, request); }
  bool idle() override { return decode<bool>(call(Call::idle)); }

  FinishReason generate(std::span<const Token> prompt, const SamplingParams& params,
                        const OnUpdate& on_update) override {
    return decode<FinishReason>(listening({{}, on_update}, Call::generate, prompt, params));
  }
  std::vector<float> logits(std::span<const Token> tokens, std::optional<int64_t> last,
                            const Interrupt& interrupt) override {
    return decode<std::vector<float>>(listening({interrupt, {}}, Call::logits, tokens, last));
  }
  std::vector<float> attention_mass(std::span<const Token> tokens, std::span<const int32_t> starts,
                                    int64_t last, const Interrupt& interrupt) override {
    return decode<std::vector<float>>(listening({interrupt, {}}, Call::attention_mass, tokens, starts, last));
  }
  void check_tokens(std::span<const Token> tokens) override { call(Call::check_tokens, tokens); }
  FinishReason replay(std::span<const Token> tokens, int64_t prompt, const OnUpdate& on_update,
                      const Interrupt& interrupt) override {
    return decode<FinishReason>(listening({interrupt, on_update}, Call::replay, tokens, prompt));
  }

  // Another thread's step may call it before rank 0 has answered, so it goes by an id of ours.
  HookId add_hook(std::span<const std::string> taps, Hook hook) override {
    std::unique_lock lock(hooks_mutex_);
    const HookId id = next_hook_++;
    hooks_.emplace(id, std::make_shared<Hook>(std::move(hook)));
    lock.unlock();
    call(Call::add_hook, id, taps);
    return id;
  }
  void remove_hook(HookId hook) override {
    std::unique_lock lock(hooks_mutex_);
    const auto removed = hooks_.extract(hook);
    lock.unlock();
    if (removed) unless_gone(Call::remove_hook, hook);
  }

  const ModelSpec& spec() const override { return spec_; }
  const ModelInfo& info() const override { return info_; }
  Stats stats() override { return decode<Stats>(call(Call::stats)); }
  std::vector<std::string> take_warnings() override {
    const Message warnings = unless_gone(Call::take_warnings);
    return warnings.empty() ? std::vector<std::string>() : decode<std::vector<std::string>>(warnings);
  }

 private:
  template <class... Arguments>
  Message listening(const Listeners& listeners, Call method, const Arguments&... arguments) {
    return ranks_.call(encode(method, arguments...),
                       [&](MessageReader& callback) { return answer(callback, listeners); });
  }
  template <class... Arguments>
  Message call(Call method, const Arguments&... arguments) {
    return listening({{}, {}}, method, arguments...);
  }
  // For what callers do as they clean up.
  template <class... Arguments>
  Message unless_gone(Call method, const Arguments&... arguments) {
    try {
      return call(method, arguments...);
    } catch (const RanksGone&) {
      return {};
    }
  }

  Message answer(MessageReader& callback, const Listeners& listeners) {
    const auto kind = callback.next<Callback>();
    if (kind == Callback::interrupt) return encode(listeners.interrupt && listeners.interrupt());
    if (kind == Callback::hook) return run_hook(callback);
    auto update = callback.next<Update>();
    return encode(listeners.on_update(update));
  }

  // Returns the patched value, or nothing.
  Message run_hook(MessageReader& tap) {
    std::unique_lock lock(hooks_mutex_);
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
  Switchboard ranks_;
  ModelInfo info_;
  std::mutex hooks_mutex_;
  std::map<HookId, std::shared_ptr<Hook>> hooks_;
  HookId next_hook_ = 0;
};

}  // namespace

std::unique_ptr<Service> start_ranks(Opening opening) {
  // What the config alone can refuse costs no processes.
  const Config config = Config::load(opening.folder, opening.options.hf_overrides);
  check_supported(config);
  Extent extent = opening.excerpt.extent;
  extent.share = {0, opening.options.tensor_parallel_size};
  ModelSpec spec = describe_model(config, nullptr, extent);

  opening.folder = std::filesystem::absolute(opening.folder);
  if (std::optional<std::filesystem::path>& kv_dir = opening.options.kv_dir)
    kv_dir = std::filesystem::absolute(*kv_dir);
  return std::make_unique<RemoteService>(opening, std::move(spec));
}

}  // namespace farspan
