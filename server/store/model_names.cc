#include "server/store/model_names.h"

#include <algorithm>
#include <map>
#include <system_error>
#include <utility>

#include "rondo/v1/record.pb.h"
#include "server/store/file_io.h"
#include "server/store/snapshot_file.h"

namespace rondo {
namespace {

bool IsServed(std::span<const StoredModel> served, const std::string& fingerprint,
              const std::string& name) {
  return FindStoredModel(served, name, fingerprint) != SessionKey::kNoModel;
}

}  // namespace

absl::StatusOr<ModelNames> ModelNames::Read(const std::filesystem::path& folder,
                                            std::span<const std::string> session_files) {
  ModelNames names(folder / "models");
  const absl::StatusOr<std::string> bytes = ReadWholeFile(names.path_);
  if (!bytes.ok() && !absl::IsDataLoss(bytes.status())) {
    return InFile(names.path_.native(), bytes.status());
  }
  if (v1::SavedModels saved; bytes.ok() && saved.ParseFromString(*bytes)) {
    for (const v1::SavedModels::Model& model : saved.models()) {
      names.entries_.push_back(
          {model.fingerprint(), model.stored_name(), model.served_name(), model.retired()});
    }
  }
  if (names.entries_.empty()) names.Rebuild(session_files);
  return names;
}

// Of the names that share weights, the one with the newest file is taken to have been served last.
void ModelNames::Rebuild(std::span<const std::string> session_files) {
  changed_ = true;
  std::map<std::string, std::pair<std::filesystem::file_time_type, std::string>> newest;
  for (const std::string& file : session_files) {
    const std::filesystem::path path = path_.parent_path() / file;
    const absl::StatusOr<SnapshotFile> snapshot = SnapshotFile::Open(path);
    if (!snapshot.ok()) continue;  // The folder's scan reports it.
    const StoredModel model = ReadStoredModel(snapshot->header().metadata);
    if (Find(model.fingerprint, &Entry::stored_name, model.name) == nullptr) {
      entries_.push_back({model.fingerprint, model.name, model.name});
    }
    std::error_code counts_as_oldest;
    const std::pair written(last_write_time(path, counts_as_oldest), model.name);
    auto& latest = newest.try_emplace(model.fingerprint, written).first->second;
    latest = std::max(latest, written);
  }
  for (Entry& entry : entries_)
    entry.retired = newest[entry.fingerprint].second != entry.stored_name;
}

void ModelNames::Resolve(std::span<StoredModel> served) {
  // All of these are found first, since a model that has been given an entry no longer looks new.
  std::vector<std::pair<Entry*, const StoredModel*>> renamed;
  for (const StoredModel& model : served) {
    if (Find(model.fingerprint, &Entry::served_name, model.name) != nullptr) continue;
    changed_ = true;
    if (Entry* entry = FindRenamed(model.fingerprint, served)) renamed.emplace_back(entry, &model);
  }
  for (const auto& [entry, model] : renamed) entry->served_name = model->name;

  for (Entry& entry : entries_) {
    if (std::ranges::count(served, entry.fingerprint, &StoredModel::fingerprint) == 0) continue;
    const bool retired = !IsServed(served, entry.fingerprint, entry.served_name);
    changed_ |= std::exchange(entry.retired, retired) != retired;
  }

  for (StoredModel& model : served) {
    if (const Entry* entry = Find(model.fingerprint, &Entry::served_name, model.name)) {
      model.name = entry->stored_name;
      continue;
    }
    // A model that has since been renamed may be stored under this one's name.
    std::string unused = model.name;
    while (Find(model.fingerprint, &Entry::stored_name, unused) != nullptr) unused += '+';
    entries_.push_back({model.fingerprint, unused, model.name});
    model.name = std::move(unused);
  }
}

absl::Status ModelNames::Write() const {
  if (!changed_) return absl::OkStatus();
  v1::SavedModels saved;
  for (const Entry& entry : entries_) {
    v1::SavedModels::Model& model = *saved.add_models();
    model.set_fingerprint(entry.fingerprint);
    model.set_stored_name(entry.stored_name);
    model.set_served_name(entry.served_name);
    model.set_retired(entry.retired);
  }
  return ReplaceFile(path_, saved.SerializeAsString());
}

ModelNames::Entry* ModelNames::Find(const std::string& fingerprint, std::string Entry::* field,
                                    const std::string& name) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.fingerprint == fingerprint && entry.*field == name;
  });
  return found == entries_.end() ? nullptr : &*found;
}

ModelNames::Entry* ModelNames::FindRenamed(const std::string& fingerprint,
                                           std::span<const StoredModel> served) {
  const auto is_new = [&](const StoredModel& model) {
    return model.fingerprint == fingerprint &&
           Find(fingerprint, &Entry::served_name, model.name) == nullptr;
  };
  const auto has_gone = [&](const Entry& entry) {
    return entry.fingerprint == fingerprint && !entry.retired &&
           !IsServed(served, fingerprint, entry.served_name);
  };
  if (std::ranges::count_if(served, is_new) != 1) return nullptr;
  if (std::ranges::count_if(entries_, has_gone) != 1) return nullptr;
  return &*std::ranges::find_if(entries_, has_gone);
}

}  // namespace rondo
