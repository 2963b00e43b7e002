#include "models/head_sharding.h"

#include <numeric>
#include <string>

#include "core/error.h"
#include "core/text.h"

namespace farspan {

HeadSharding HeadSharding::of(const Sharding& sharding, int64_t heads, int64_t kv_heads, int64_t groups) {
  const auto fits = [&](int64_t ranks) {
    return heads % ranks == 0 && (groups % ranks == 0 || ranks % groups == 0);
  };
  if (!fits(sharding.ranks)) {
    std::vector<std::string> sizes;
    for (int64_t ranks = 1; ranks <= heads; ++ranks) {
      if (fits(ranks)) sizes.push_back(std::to_string(ranks));
    }
    refuse("tensor_parallel_size must divide the {} attention heads{}, as these do: {}; got {}", heads,
           groups > 1 ? text(" and their {} output groups evenly", groups) : "", joined(sizes),
           sharding.ranks);
  }
  HeadSharding own{sharding.of(heads), {}};
  const int64_t group = heads / kv_heads;
  for (int64_t head = own.queries.begin; head < own.queries.end; head += std::gcd(own.queries.size(), group))
    own.kv.push_back(head / group);
  return own;
}

std::vector<Interval> HeadSharding::kv_channels(int64_t head_width) const {
  std::vector<Interval> ranges;
  for (const int64_t head : kv) {
    const Interval range = Interval{head, head + 1} * head_width;
    !ranges.empty() && ranges.back().end == range.begin ? void(ranges.back().end = range.end)
                                                        : ranges.push_back(range);
  }
  return ranges;
}

}  // namespace farspan
