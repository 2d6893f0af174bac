// What names a session, and a point in its life.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace rondo {

// A stretch of a session's life in which no position is used twice: a rewind starts a new one. No
// two sessions with one key share an epoch, and none has the epoch 0.
enum class Epoch : uint64_t {};

// A count of the tokens that a session has consumed.
enum class Position : uint64_t {};

constexpr uint64_t Number(auto position_or_epoch) {
  return static_cast<uint64_t>(position_or_epoch);
}

constexpr Position operator+(Position position, int64_t tokens) {
  return Position{static_cast<uint64_t>(position) + tokens};
}

struct SessionKey {
  static constexpr int kNoModel = -1;  // Only in an append that arrives refused.

  int model = kNoModel;
  std::string id;     // Empty in the prompt of a generation that has no session.
  std::string owner;  // An identity. Empty if the server does not authenticate.

  auto operator<=>(const SessionKey&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const SessionKey& key) {
    return Hash::combine(std::move(hash), key.model, key.id, key.owner);
  }
};

}  // namespace rondo
