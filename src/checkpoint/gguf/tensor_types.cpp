#include "checkpoint/gguf/tensor_types.h"

#include <array>
#include <utility>

#include "core/error.h"

namespace farspan {
namespace {

constexpr auto kPlainTypes = std::to_array<std::pair<uint32_t, GgmlType>>({
    {0, {"F32", 1, 4, DType::f32}},
    {1, {"F16", 1, 2, DType::f16}},
    {24, {"I8", 1, 1}},
    {25, {"I16", 1, 2}},
    {26, {"I32", 1, 4, DType::i32}},
    {27, {"I64", 1, 8, DType::i64}},
    {28, {"F64", 1, 8}},
    {30, {"BF16", 1, 2, DType::bf16}},
});

using NamedType = std::pair<uint32_t, std::string_view>;

constexpr auto kActivationTypes = std::to_array<NamedType>({{9, "Q8_1"}, {15, "Q8_K"}});

// clang-format off
constexpr auto kWithdrawnTypes = std::to_array<NamedType>({
    {4, "Q4_2"}, {5, "Q4_3"}, {31, "Q4_0_4_4"}, {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"},
    {36, "IQ4_NL_4_4 (or BitNet's I2_S)"}, {37, "IQ4_NL_4_8"}, {38, "IQ4_NL_8_8"},
});

constexpr auto kIkTypes = std::to_array<NamedType>({
    {97, "Q8_0_X4"}, {98, "Q8_1_X4"}, {99, "Q8_2_X4"}, {133, "Q6_0"}, {134, "IQ1_BN"}, {135, "IQ2_BN"},
    {136, "Q8_K64"}, {137, "IQ2_K"}, {138, "IQ3_K"}, {139, "IQ4_K"}, {140, "IQ5_K"}, {141, "IQ6_K"},
    {144, "IQ4_KS"}, {145, "IQ2_KS"}, {146, "IQ4_KSS"}, {147, "Q8_K16"}, {148, "Q8_K32"},
    {149, "Q8_KR8"}, {150, "Q8_K128"}, {151, "Q8_KV"}, {152, "IQ5_KS"}, {153, "IQ2_KT"},
    {154, "IQ3_KT"}, {155, "IQ4_KT"}, {156, "IQ3_KS"}, {157, "IQ2_KL"}, {158, "IQ1_KT"},
    {202, "Q4_0_R8"}, {206, "Q5_0_R4"}, {208, "Q8_0_R8"}, {210, "Q2_K_R4"}, {211, "Q3_K_R4"},
    {212, "Q4_K_R4"}, {213, "Q5_K_R4"}, {214, "Q6_K_R4"}, {216, "IQ2_XXS_R4"}, {217, "IQ2_XS_R4"},
    {218, "IQ3_XXS_R4"}, {219, "IQ1_S_R4"}, {220, "IQ4_NL_R4"}, {221, "IQ3_S_R4"}, {222, "IQ2_S_R4"},
    {223, "IQ4_XS_R8"}, {229, "IQ1_M_R4"}, {230, "BF16_R16"}, {233, "Q6_0_R4"}, {335, "IQ2_BN_R4"},
    {337, "IQ2_K_R4"}, {338, "IQ3_K_R4"}, {339, "IQ4_K_R4"}, {340, "IQ5_K_R4"}, {344, "IQ4_KS_R4"},
    {352, "IQ5_KS_R4"}, {353, "MXFP4_R8"}, {397, "Q8_K_R16"}, {398, "Q8_KV_R8"}, {399, "Q8_K_R8"},
});
// clang-format on

}  // namespace

std::optional<GgmlType> ggml_type(uint32_t id) {
  for (const auto& [own_id, type] : kPlainTypes) {
    if (own_id == id) return type;
  }
  for (const BlockInfo& block : kBlockTypes) {
    if (block.ggml_id == id)
      return GgmlType{block.name, block.columns, block.bytes, std::nullopt, block.type};
  }
  return std::nullopt;
}

std::string describe_foreign_type(uint32_t id) {
  for (const auto& [own_id, name] : kActivationTypes) {
    if (own_id == id) return text("{}, which llama.cpp uses only for activations", name);
  }
  for (const auto& [own_id, name] : kWithdrawnTypes) {
    if (own_id == id) return text("{}, which llama.cpp has withdrawn; use a newer file of this model", name);
  }
  for (const auto& [own_id, name] : kIkTypes) {
    if (own_id == id) return text("{}, which only ik_llama.cpp has; use a file made for llama.cpp", name);
  }
  return text("{}, which is unknown: the file is damaged, or newer than this release", id);
}

}  // namespace farspan
