#include "platform/topology.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <map>
#include <numeric>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "core/error.h"
#include "support/tiny_checkpoint.h"

namespace farspan {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// NOLINTBEGIN(concurrency-mt-unsafe): these tests start no threads
std::vector<Core> cores_with(const char* variable, const std::string& value) {
  allowed_cores();  // This keeps the real machine for all later tests.
  setenv(variable, value.c_str(), 1);
  std::vector<Core> cores = read_cores();
  unsetenv(variable);
  return cores;
}
// NOLINTEND(concurrency-mt-unsafe)

std::vector<Core> synthetic(const std::string& description) {
  return cores_with("HWLOC_SYNTHETIC", description);
}

// A synthetic description has no kinds of core. This machine has four cores, of which the last two are of
// the second kind.
std::vector<Core> with_kinds(const std::map<std::string, std::pair<std::string, std::string>>& facts) {
  const auto sets = [](int mask) {
    return text(R"(cpuset="{0:#x}" complete_cpuset="{0:#x}" nodeset="0x1" complete_nodeset="0x1")", mask);
  };
  std::string xml = text(
      "<topology version=\"2.0\">\n<object type=\"Machine\" os_index=\"0\" {0}>\n"
      "<object type=\"NUMANode\" os_index=\"0\" {0}/>\n",
      sets(15));
  for (int core = 0; core < 4; ++core) {
    xml += text(
        "<object type=\"Core\" os_index=\"{0}\" {1}><object type=\"PU\" os_index=\"{0}\" {1}/></object>\n",
        core, sets(1 << core));
  }
  xml += "</object>\n";
  for (const bool is_first : {true, false}) {
    xml += text(R"(<cpukind cpuset="{}">)", is_first ? "0x3" : "0xc");
    for (const auto& [name, values] : facts)
      xml += text(R"(<info name="{}" value="{}"/>)", name, is_first ? values.first : values.second);
    xml += "</cpukind>\n";
  }
  const ScratchFolder folder;
  folder.write("machine.xml", xml + "</topology>\n");
  return cores_with("HWLOC_XMLFILE", folder.path() / "machine.xml");
}

std::vector<double> speeds_of(const auto& cores) {
  std::vector<double> speeds;
  speeds.reserve(cores.size());
  for (const auto& core : cores) speeds.push_back(core.speed);
  return speeds;
}

std::vector<int> counting(int begin, int end) {
  std::vector<int> numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

TEST(Topology, CountsACoreOnceWhateverItsThreads) {
  const std::vector<Core> cores = synthetic("package:2 numa:1 core:4 pu:2");
  ASSERT_EQ(cores.size(), 8);
  EXPECT_THAT(cores[5].processors, ElementsAre(10, 11));
  EXPECT_EQ(std::pair(cores[3].node, cores[4].node), std::pair(0, 1));

  const std::vector<Core> allowed = cores_among(cores, std::vector{0, 1, 9, 40});
  ASSERT_EQ(allowed.size(), 3);
  EXPECT_THAT(allowed[1].processors, ElementsAre(9));
  EXPECT_EQ(allowed[1].node, 1);
  EXPECT_THAT(allowed[2].processors, ElementsAre(40));
}

TEST(Topology, TellsSlowCoresFromFastOnes) {
  EXPECT_THAT(speeds_of(with_kinds(
                  {{"CoreType", {"IntelCore", "IntelAtom"}}, {"FrequencyMaxMHz", {"4000", "3000"}}})),
              ElementsAre(1, 1, 0.375, 0.375));
  EXPECT_THAT(
      speeds_of(with_kinds({{"LinuxCapacity", {"256", "1024"}}, {"FrequencyMaxMHz", {"1800", "2400"}}})),
      ElementsAre(0.25, 0.25, 1, 1));
  EXPECT_THAT(speeds_of(with_kinds({{"FrequencyMaxMHz", {"5100", "4900"}}})), ElementsAre(1, 1, 1, 1));
}

TEST(WorkerPlaces, AreUnboundWhereAllCoresAreAlike) {
  for (const WorkerPlace& place : place_workers(synthetic("core:8 pu:2"), 8))
    EXPECT_THAT(place.processors, IsEmpty());
  EXPECT_THAT(place_workers(synthetic("package:2 numa:1 core:4 pu:1"), 1)[0].processors, IsEmpty());
}

TEST(WorkerPlaces, SpreadOverTheNodesAndStayOnThem) {
  const std::vector<Core> cores = synthetic("package:2 numa:2 core:16 pu:2");
  for (const int threads : {4, 32, 64, 128}) {
    const std::vector<WorkerPlace> places = place_workers(cores, threads);
    ASSERT_EQ(std::ssize(places), threads);
    for (int worker = 0; worker < threads; ++worker) {
      const int node = worker / (threads / 4);
      EXPECT_EQ(places[worker].node, node);
      EXPECT_EQ(places[worker].processors, counting(32 * node, 32 * (node + 1)));
    }
  }
}

TEST(WorkerPlaces, TakeFastCoresFirst) {
  const std::vector<Core> cores = with_kinds({{"LinuxCapacity", {"512", "1024"}}});
  EXPECT_THAT(speeds_of(place_workers(cores, 2)), ElementsAre(1, 1));
  const std::vector<WorkerPlace> places = place_workers(cores, 3);
  EXPECT_THAT(speeds_of(places), ElementsAre(1, 1, 0.5));
  EXPECT_THAT(places[1].processors, ElementsAre(2, 3));
  EXPECT_THAT(places[2].processors, ElementsAre(0, 1));
}

TEST(Binding, GivesRanksWholeNodesAndEqualThreads) {
  const std::vector<Core> cores = synthetic("package:2 numa:1 core:4 pu:2");
  const auto of = [&](int64_t rank, int64_t ranks) {
    const Binding binding = binding_of({rank, ranks}, cores);
    return std::pair(binding.processors, binding.threads);
  };
  EXPECT_EQ(of(0, 2), std::pair(counting(0, 8), 4));
  EXPECT_EQ(of(1, 2), std::pair(counting(8, 16), 4));
  EXPECT_EQ(of(1, 4), std::pair(counting(0, 8), 2));
  EXPECT_EQ(of(15, 16), std::pair(counting(8, 16), 1));
  EXPECT_EQ(of(0, 1), std::pair(counting(0, 16), 8));
  EXPECT_THAT(binding_of({1, 2}, cores_among({}, std::vector{2, 3})).processors, ElementsAre(2, 3));
}

}  // namespace
}  // namespace farspan
