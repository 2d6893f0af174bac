#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace rondo {

// Fails if the text is not JSON, or if a JSON Schema, perhaps within a structural tag, has a
// keyword that xgrammar would silently ignore, so that a reply could break the schema.
absl::Status CheckSchemaKeywords(std::string_view json);

}  // namespace rondo
