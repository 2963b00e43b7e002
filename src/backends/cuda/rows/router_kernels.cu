// The kernels that choose and weigh a token's experts. A block is one warp, and has one token.

#include "backends/cuda/device/partition.h"
#include "backends/cuda/rows/row_args.h"

namespace farspan::cuda {
namespace {

// For a softmax the affinity is the logit, which has the same order.
FARSPAN_DEVICE float expert_affinity(float logit, RouterArgs::Affinity affinity) {
  if (affinity == RouterArgs::Affinity::softmax) return logit;
  if (affinity == RouterArgs::Affinity::sigmoid) return 1 / (1 + expf(-logit));
  // Far below zero the softplus is the exponential, which would underflow long before its root.
  if (logit < -20) return expf(logit / 2);
  return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
}

// Shared memory has a key for each expert, then one for each group. Keys are integers in the scores' order.
template <int kMaxExperts>
struct ChooseExperts {
  static constexpr int kThreads = kLanes;
  static constexpr int kSharedBytes = 4 * (kMaxExperts + kMaxExpertGroups);
  static constexpr int kTaken = INT32_MIN;  // below any score
  RouterArgs router;
  ChoiceArgs args;

  FARSPAN_DEVICE void run() const {
    const float* logits = router.logits.at(block_index().x);
    batched_loads<kLanes, 8>(
        lane_index(), router.experts,
        [&](int expert) {
          return Floats<2>{{logits[expert], args.bias ? args.bias[expert] : 0.0F}};
        },
        [&](int expert, const Floats<2>& both) {
          set_key(expert, key_of(expert_affinity(both.at[0], router.affinity) + both.at[1]));
        });
    if (args.groups > 1) hide_worst_groups();
    for (int order = 0; order < router.top_k; ++order) {
      const int expert = take_best();
      if (lane_index() == 0) router.chosen.at(block_index().x)[order] = expert;
    }
  }

  // A lane has one group at a time.
  FARSPAN_DEVICE void hide_worst_groups() const {
    sync_warp();
    for (int group = lane_index(); group < args.groups; group += kLanes) {
      int best = kTaken;
      int second = kTaken;
      for_each_member(group, [&](int expert) {
        const int key = key_at(expert);
        second = max_of(second, min_of(best, key));
        best = max_of(best, key);
      });
      set_key(kMaxExperts + group, key_of(score_of(best) + score_of(second)));
    }
    sync_warp();
    for (int group = lane_index(); group < args.groups; group += kLanes) {
      const int own = key_at(kMaxExperts + group);
      int order = 0;
      for (int other = 0; other < args.groups; ++other) {
        const int key = key_at(kMaxExperts + other);
        order += key > own || (key == own && other < group);
      }
      if (order >= args.kept_groups)
        for_each_member(group, [&](int expert) { set_key(expert, key_of(-INFINITY)); });
    }
    sync_warp();
  }

  // Each lane starts elsewhere, so that groups of 32 do not meet in one bank.
  template <class Visit>
  FARSPAN_DEVICE void for_each_member(int group, Visit visit) const {
    const int size = router.experts / args.groups;
    const int start = group % size;
    for (int i = start; i < start + size; ++i) visit(group * size + (i < size ? i : i - size));
  }

  // A lane touches only the experts that are its own modulo 32, so no barrier is needed.
  FARSPAN_DEVICE int take_best() const {
    int own_key = kTaken;
    int own_expert = 0;
    for (int expert = lane_index(); expert < router.experts; expert += kLanes) {
      const int key = key_at(expert);
      own_expert = key > own_key ? expert : own_expert;
      own_key = max_of(own_key, key);
    }
    const int best_key = reduce<kLanes>(own_key, [](int a, int b) { return max_of(a, b); });
    const int best = reduce<kLanes>(own_key == best_key ? own_expert : kMaxExperts,
                                    [](int a, int b) { return min_of(a, b); });
    if (best % kLanes == lane_index()) set_key(best, kTaken);
    return best;
  }

  // Both zeros give 0.
  FARSPAN_DEVICE static int key_of(float score) {
    const auto size = static_cast<int>(bits_of(score) & 0x7FFFFFFF);
    return std::isnan(score) ? INT32_MAX : score < 0 ? -size : size;
  }
  FARSPAN_DEVICE static float score_of(int key) { return key < 0 ? -float_of(-key) : float_of(key); }

  FARSPAN_DEVICE static int key_at(int i) { return static_cast<int>(load_shared<1>(4 * i).at[0]); }
  FARSPAN_DEVICE static void set_key(int i, int key) {
    store_shared<1>(4 * i, {{static_cast<uint32_t>(key)}});
  }
};

struct WeighExperts {
  static constexpr int kThreads = kLanes;
  static constexpr int kSharedBytes = 0;
  RouterArgs router;
  WeighingArgs args;

  FARSPAN_DEVICE void run() const {
    const float* logits = router.logits.at(block_index().x);
    const int32_t* chosen = router.chosen.at(block_index().x);
    const bool softmax = router.affinity == RouterArgs::Affinity::softmax;
    // The logits whose masses make the total.
    const int count = args.renormalize ? router.top_k : router.experts;
    const auto counted = [&](int i) { return logits[args.renormalize ? chosen[i] : i]; };

    float max_logit = -INFINITY;
    if (softmax) {
      for (int i = lane_index(); i < count; i += kLanes) max_logit = fmaxf(max_logit, counted(i));
      max_logit = reduce<kLanes>(max_logit, [](float a, float b) { return fmaxf(a, b); });
    }
    const auto mass = [&](float logit) {
      return softmax ? expf(logit - max_logit) : expert_affinity(logit, router.affinity);
    };
    float total = 1;
    if (softmax || args.renormalize) {
      double own = 0;
      for (int i = lane_index(); i < count; i += kLanes) own += mass(counted(i));
      total = reduce<kLanes>(static_cast<float>(own), [](float a, float b) { return a + b; }) + 1e-20F;
    }
    for (int order = lane_index(); order < router.top_k; order += kLanes) {
      args.weights.at(block_index().x)[order] = mass(logits[chosen[order]]) / total * args.scale;
    }
  }
};

}  // namespace

void launch_choose_experts(const RouterArgs& router, const ChoiceArgs& args, Stream stream) {
  constexpr int kFew = 1024;
  if (router.experts <= kFew) return launch(ChooseExperts<kFew>{router, args}, {router.tokens}, stream);
  launch(ChooseExperts<kMaxRoutedExperts>{router, args}, {router.tokens}, stream);
}

void launch_routing_weights(const RouterArgs& router, const WeighingArgs& args, Stream stream) {
  launch(WeighExperts{router, args}, {router.tokens}, stream);
}

}  // namespace farspan::cuda
