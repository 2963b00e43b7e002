#include "checkpoint/gguf/parts.h"

#include <algorithm>
#include <fstream>
#include <set>
#include <system_error>

#include "core/error.h"
#include "core/text.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;

// `index` counts from 0, and the names from 1.
std::string part_suffix(int64_t index, int64_t count) {
  return text("-{:05}-of-{:05}.gguf", index + 1, count);
}

struct Split {
  // A file that was merged from parts has a count of 0.
  explicit Split(const GgufFile& file)
      : index(file.integer("split.no").value_or(0)),
        count(std::max<int64_t>(file.integer("split.count").value_or(1), 1)),
        tensors(file.integer("split.tensors.count")) {
    if (count > kMaxGgufParts || index < 0 || index >= count) {
      refuse_file("{}: the header is damaged: split.no is {} and split.count {}, whose limit is {}",
                  file.path().string(), index, count, kMaxGgufParts);
    }
  }

  int64_t index;
  int64_t count;
  std::optional<int64_t> tensors;  // how many tensors all the parts have together
};

// Says what a file holds in place of a model, or returns nothing.
std::string other_contents(const GgufFile& file) {
  const std::string_view type = file.string("general.type").value_or("model");
  if (type == "adapter" || file.keys().contains("adapter.type")) {
    return "a LoRA or another adapter, and adapters are not applied; merge it into its base model with "
           "llama-export-lora";
  }
  if (type == "mmproj" || file.string("general.architecture") == "clip")
    return "a multimodal projector (mmproj), not a language model";
  if (type == "imatrix") return "an importance matrix (imatrix), not a model";
  if (file.string("general.architecture") == "controlvector") return "a control vector, not a model";
  return "";
}

// A file that is damaged counts by its suffix, so that its fault is reported.
bool looks_like_gguf(const fs::directory_entry& entry) {
  std::error_code ignored;
  if (entry.path().extension() == ".gguf") return !entry.is_directory(ignored);
  std::string magic(4, '\0');
  return entry.is_regular_file(ignored) && std::ifstream(entry.path()).read(magic.data(), 4) &&
         magic == "GGUF";
}

bool is_named_as_draft(const std::string& name) {
  return name.starts_with("mtp-") || name.starts_with("eagle3-") || name.starts_with("dflash-") ||
         name.starts_with("dspark-");
}

// Returns one part of each model. A lone GGUF file is listed whatever it holds, so that opening it says so.
std::set<fs::path> models_in(const fs::path& folder) {
  std::set<fs::path> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (!entry.path().filename().string().starts_with('.') && looks_like_gguf(entry)) files.insert(entry);
  }
  if (files.size() <= 1) return files;
  std::set<fs::path> models;
  for (const fs::path& file : files) {
    try {
      if (!is_named_as_draft(file.filename()) && other_contents(GgufFile(file)).empty())
        models.insert(gguf_parts(file).front());
    } catch (const FileError&) {
      // A damaged part goes with the others of its name.
      const std::string name = file.filename();
      const size_t of = name.rfind("-of-");
      const bool is_part = of != std::string::npos && of >= 6 && name[of - 6] == '-';
      models.insert(is_part ? folder / (name.substr(0, of - 5) + "00001" + name.substr(of)) : file);
    }
  }
  return models;
}

std::set<std::string> file_names(const std::vector<fs::path>& paths) {
  std::set<std::string> names;
  for (const fs::path& path : paths) names.insert(path.filename());
  return names;
}

}  // namespace

fs::path find_gguf(const fs::path& model) {
  std::error_code error;
  if (!fs::is_directory(model, error)) {
    if (error)
      refuse_file("{}: expected a model's folder or a GGUF file: {}", model.string(), error.message());
    return model;
  }
  if (is_listed(model / "model.safetensors") || is_listed(model / "model.safetensors.index.json")) return {};
  const std::set<fs::path> models = models_in(model);
  // With a config.json the folder can still be planned for, or be given safetensors.
  if (models.size() > 1 && !is_listed(model / "config.json")) refuse_several_ggufs(model);
  return models.size() == 1 ? *models.begin() : fs::path();
}

void refuse_several_ggufs(const fs::path& folder) {
  const std::set<fs::path> models = models_in(folder);
  if (models.size() <= 1) return;
  refuse_file("{}: there are {} GGUF models, so name one: {}", folder.string(), models.size(),
              joined(file_names({models.begin(), models.end()})));
}

std::vector<fs::path> gguf_parts(const fs::path& file) {
  const Split split{GgufFile(file)};
  if (split.count == 1) return {file};
  const std::string suffix = part_suffix(split.index, split.count);
  // A link of any name may lead to a part, which in the hub's cache is a link itself.
  fs::path named = file;
  while (!named.string().ends_with(suffix)) {
    if (!fs::is_symlink(named)) {
      refuse_file("{}: it is part {} of {}, so its name must end in {} for the others to be found",
                  file.string(), split.index + 1, split.count, suffix);
    }
    named = named.parent_path() / fs::read_symlink(named);
  }
  const std::string stem = named.string().substr(0, named.string().size() - suffix.size());
  std::vector<fs::path> parts;
  parts.reserve(split.count);
  for (int64_t index = 0; index < split.count; ++index)
    parts.emplace_back(stem + part_suffix(index, split.count));
  if (!is_listed(parts.front()))
    refuse_file("{}: part 1 of {} is missing", parts.front().string(), split.count);
  return parts;
}

GgufModel::GgufModel(const std::vector<fs::path>& parts)
    : shards_(fs::absolute(parts.front()).parent_path(), file_names(parts), Shard::parse<GgufFile>) {
  const int64_t count = std::ssize(parts);
  std::optional<int64_t> total;
  for (int64_t index = 0; index < count; ++index) {
    const std::string path = parts[index].string();
    if (!is_listed(path)) refuse_file("{}: part {} of {} is missing", path, index + 1, count);
    const auto& part = static_cast<const GgufFile&>(shards_.open(parts[index].filename()));
    const Split split(part);
    if (index == 0) {
      first_ = &part;
      total = split.tensors;
      if (const std::string other = other_contents(part); !other.empty())
        refuse("{}: the file holds {}", path, other);
    }
    if (split.index != index || split.count != count) {
      refuse_file("{}: it should be part {} of {}, but its header says part {} of {}", path, index + 1, count,
                  split.index + 1, split.count);
    }
    if (split.tensors != total) {
      refuse_file("{}: it is part of another model than {}: their split.tensors.count differs", path, name());
    }
    for (const auto& [tensor, stored] : part.tensors()) {
      if (!tensors_.emplace(tensor, &stored).second)
        refuse_file("{}: tensor {} is in an earlier part too", path, printable(tensor));
    }
  }
  if (count > 1 && total && *total != std::ssize(tensors_)) {
    refuse_file("{}: its {} parts hold {} tensors, but split.tensors.count is {}", name(), count,
                tensors_.size(), *total);
  }
}

const StoredTensor* GgufModel::find(std::string_view tensor) const {
  const auto found = tensors_.find(tensor);
  return found != tensors_.end() ? found->second : nullptr;
}

}  // namespace farspan
