// All that can be checked of a request without knowing its session. Each function returns the first
// problem that it finds. `owner` is the caller's identity.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "rondo/v1/rondo.pb.h"
#include "server/base/refusal.h"
#include "server/config/config.h"
#include "server/core/generate.h"
#include "server/core/request.h"

namespace rondo {

std::optional<Refusal> CheckStagedSize(const Limits& limits, int64_t bytes);

Refusal StagingFull(const Limits& limits);

std::optional<Refusal> ReadModel(const Config& config, std::string_view name, int& model);
std::optional<Refusal> ReadReadout(const Model& model, v1::Readout wanted, Readout& readout);

// Leaves `key` alone if there is a problem.
std::optional<Refusal> ReadSessionKey(const Config& config, std::string_view owner,
                                      std::string_view model, std::string_view session,
                                      SessionKey& key);

// Fills in all but the payload, and checks all but the tensors' values. `on_device` says that
// the inputs are all shared, and have not been put in the request.
std::optional<Refusal> ReadAppend(const Config& config, std::string_view owner,
                                  const v1::SessionAppend& request, bool on_device, Append& append);

// Fills in all but the payload of the append that a rewind amounts to.
std::optional<Refusal> ReadRewind(const Config& config, std::string_view owner,
                                  const v1::RewindRequest& request, Append& append);

// Fills in all but the prompt's payload, the grammar and the deadline, and checks the prompt's ids.
std::optional<Refusal> ReadGenerate(const Config& config, std::string_view owner,
                                    const v1::GenerateRequest& request, GenerateCall& call);

std::optional<Refusal> ReadFork(const Config& config, std::string_view owner,
                                const v1::ForkSessionRequest& request, Fork& fork);

std::optional<Refusal> ReadListing(const Config& config, std::string_view owner,
                                   const v1::ListSessionsRequest& request, Listing& listing);

// What ReadListing takes to mean the page after this session.
std::string PageTokenAfter(const Config& config, const SessionKey& last);

// Fills in all but the state and the position.
std::optional<Refusal> ReadImportHeader(const Config& config, std::string_view owner,
                                        const v1::ImportSessionRequest::Header& header,
                                        Import& request);

}  // namespace rondo
