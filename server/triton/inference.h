// ModelInfer and ModelStreamInfer, as exchanges for the reactors of Append.
#pragma once

#include "server/rpc/append_reactors.h"
#include "server/triton/catalog.h"
#include "server/triton/refused_starts.h"

namespace rondo::triton {

enum class Form { kUnary, kStream };

// `catalog` and `refused_starts` must outlive the call.
MakeExchange InferencesOfOneCall(const Catalog& catalog, RefusedStarts& refused_starts, Form form);

}  // namespace rondo::triton
