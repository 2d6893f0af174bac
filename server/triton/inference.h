// ModelInfer and ModelStreamInfer, as exchanges for the reactors of Append.
#pragma once

#include "server/rpc/append_reactors.h"
#include "server/triton/catalog.h"

namespace rondo::triton {

enum class Form { kUnary, kStream };

// The catalog must outlive the call.
MakeExchange InferencesOfOneCall(const Catalog& catalog, Form form);

}  // namespace rondo::triton
