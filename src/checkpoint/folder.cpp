#include "checkpoint/folder.h"

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"
#include "core/error.h"
#include "platform/mapped_file.h"

namespace farspan {
namespace {

constexpr const char* kHowToMerge =
    "adapters are not applied; merge it into its base model (merge_and_unload in PEFT), and load the merged "
    "model from a folder of its own";

}  // namespace

std::vector<std::string> tensor_names(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  if (const auto single = folder / "model.safetensors"; is_listed(single)) {
    const SafetensorsFile file(single);
    for (const auto& [name, tensor] : file.tensors()) names.push_back(name);
  } else if (const auto index = folder / "model.safetensors.index.json"; is_listed(index)) {
    names = Json::read(index, Json::Blame::file)["weight_map"].keys();
  }
  return names;
}

void refuse_adapter_files(const std::filesystem::path& folder) {
  for (const char* name :
       {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"}) {
    if (is_listed(folder / name))
      refuse("{} belongs to an adapter, but {}", (folder / name).string(), kHowToMerge);
  }
}

void refuse_adapter_tensors(const std::filesystem::path& folder) {
  for (const std::string& name : tensor_names(folder)) {
    for (const char* part : {".lora_A", ".lora_a", ".lora_embedding_A", ".lora_down", ".modules_to_save."}) {
      if (name.find(part) != std::string::npos)
        refuse("{}: tensor {} belongs to an adapter, but {}", folder.string(), name, kHowToMerge);
    }
  }
}

}  // namespace farspan
