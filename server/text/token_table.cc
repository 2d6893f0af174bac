#include "server/text/token_table.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <span>
#include <system_error>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "rapidjson/document.h"
#include "rapidjson/error/en.h"

namespace rondo {
namespace {

constexpr uintmax_t kMaxTokenizerBytes = 256 << 20;

using Json = rapidjson::Value;

template <typename... Pieces>
absl::Status BadTokenizer(const Pieces&... cause) {
  return absl::InvalidArgumentError(absl::StrCat("its tokenizer.json ", cause...));
}

// Null if `object` is not one, or lacks the key.
const Json& MemberOf(const Json& object, const char* key) {
  static const Json null;
  if (!object.IsObject()) return null;
  const auto member = object.FindMember(key);
  return member == object.MemberEnd() ? null : member->value;
}

std::span<const Json> ElementsOf(const Json& array) {
  return array.IsArray() ? std::span(array.Begin(), array.Size()) : std::span<const Json>();
}

std::string_view StringOf(const Json& text) {
  return text.IsString() ? std::string_view(text.GetString(), text.GetStringLength()) : "";
}

// A byte-level vocabulary writes each byte as one printable character. Latin-1's printable
// characters stand for themselves, and the other 68 bytes take the code points from 256 on.
constexpr auto kByteOfCodePoint = [] {
  std::array<int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  int next = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    bytes[printable ? byte : next++] = byte;
  }
  return bytes;
}();

// A piece with a character outside that alphabet stands for itself.
std::string DecodeByteLevel(std::string_view piece) {
  std::string bytes;
  for (size_t at = 0; at < piece.size(); ++at) {
    size_t point = static_cast<uint8_t>(piece[at]);
    if (point >= 0xe0) return std::string(piece);
    if (point >= 0xc0 && at + 1 < piece.size()) point = (point & 0x1f) << 6 | (piece[++at] & 0x3f);
    if (point >= kByteOfCodePoint.size() || kByteOfCodePoint[point] < 0) return std::string(piece);
    bytes += static_cast<char>(kByteOfCodePoint[point]);
  }
  return bytes;
}

// How a tokenizer's pieces become bytes.
struct PieceDecoder {
  // Nothing for a decoder whose result for a piece depends on its neighbours, as WordPiece's does.
  static std::optional<PieceDecoder> Of(const Json& decoder) {
    const bool is_sequence = StringOf(MemberOf(decoder, "type")) == "Sequence";
    PieceDecoder result;
    for (const Json& step :
         is_sequence ? ElementsOf(MemberOf(decoder, "decoders")) : std::span(&decoder, 1)) {
      const std::string_view type = StringOf(MemberOf(step, "type"));
      if (type == "ByteLevel") {
        result.byte_level = true;
      } else if (type == "ByteFallback") {
        result.byte_fallback = true;
      } else if (type == "Metaspace") {
        result.replacements.emplace_back(StringOf(MemberOf(step, "replacement")), " ");
      } else if (const Json& pattern = MemberOf(MemberOf(step, "pattern"), "String");
                 type == "Replace" && pattern.IsString()) {
        result.replacements.emplace_back(StringOf(pattern), StringOf(MemberOf(step, "content")));
      } else if (type != "Fuse" && type != "Strip") {  // Strip trims only the start of a text.
        return std::nullopt;
      }
    }
    return result;
  }

  std::string Decode(std::string_view piece, bool added) const {
    if (byte_level && !added) return DecodeByteLevel(piece);
    if (std::string byte; byte_fallback && piece.size() == 6 && piece.starts_with("<0x") &&
                          piece.ends_with('>') &&
                          absl::HexStringToBytes(piece.substr(3, 2), &byte)) {
      return byte;
    }
    return absl::StrReplaceAll(piece, replacements);
  }

  bool byte_level = false;
  bool byte_fallback = false;  // "<0x0A>" is a line break.
  std::vector<std::pair<std::string_view, std::string_view>> replacements;
};

}  // namespace

absl::StatusOr<TokenTable> TokenTable::Read(const std::filesystem::path& folder,
                                            int vocabulary_size) {
  const std::filesystem::path path = folder / "tokenizer.json";
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) return BadTokenizer("cannot be read: ", error.message());
  if (size > kMaxTokenizerBytes) return BadTokenizer("has over ", kMaxTokenizerBytes, " bytes");
  std::string json(size, '\0');
  if (!std::ifstream(path).read(json.data(), std::ssize(json))) {
    return BadTokenizer("cannot be read");
  }
  return Parse(std::move(json), vocabulary_size);
}

absl::StatusOr<TokenTable> TokenTable::Parse(std::string json, int vocabulary_size) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  rapidjson::Document root;
  root.ParseInsitu<rapidjson::kParseIterativeFlag>(
      json.data() + (json.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
  if (root.HasParseError()) {
    return BadTokenizer("is not JSON at byte ", root.GetErrorOffset(), ": ",
                        rapidjson::GetParseError_En(root.GetParseError()));
  }
  const std::optional<PieceDecoder> decoder = PieceDecoder::Of(MemberOf(root, "decoder"));
  if (!decoder) return BadTokenizer("has neither a byte-level nor a SentencePiece decoder");

  std::vector<std::string> bytes(vocabulary_size);
  // A tokenizer may have tokens for which the head has no row.
  const auto store = [&](const Json& id, const Json& piece, bool added) {
    if (!id.IsInt() || id.GetInt() < 0 || id.GetInt() >= vocabulary_size) return false;
    bytes[id.GetInt()] = decoder->Decode(StringOf(piece), added);
    return true;
  };
  const Json& vocabulary = MemberOf(MemberOf(root, "model"), "vocab");
  if (vocabulary.IsObject()) {  // BPE's maps pieces to ids.
    for (const auto& entry : vocabulary.GetObject()) store(entry.value, entry.name, false);
  }
  for (int id = 0; const Json& entry : ElementsOf(vocabulary)) {  // Unigram's lists [piece, score].
    if (!ElementsOf(entry).empty()) store(Json(id), entry[0], false);
    ++id;
  }
  if (std::ranges::all_of(bytes, &std::string::empty)) return BadTokenizer("has no vocabulary");

  std::vector<int32_t> special_ids;
  for (const Json& token : ElementsOf(MemberOf(root, "added_tokens"))) {
    const Json& id = MemberOf(token, "id");
    if (store(id, MemberOf(token, "content"), true) && MemberOf(token, "special").IsTrue()) {
      special_ids.push_back(id.GetInt());
    }
  }
  std::ranges::sort(special_ids);
  return TokenTable(std::move(bytes), std::move(special_ids));
}

}  // namespace rondo
