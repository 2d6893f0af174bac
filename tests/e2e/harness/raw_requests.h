// Requests for tests that make their calls without the client library.
#pragma once

#include <cstdint>
#include <string>

#include "rondo/v1/rondo.pb.h"

namespace rondo::test {

// Opens a session of a language model with this many tokens, all of id 0.
inline v1::AppendRequest RawPrefill(const std::string& model, const std::string& session,
                                    int tokens) {
  v1::AppendRequest request;
  v1::SessionAppend& append = *request.add_appends();
  append.set_model(model);
  append.set_session(session);
  append.set_open(true);
  append.set_request_id("1");
  v1::Tensor& ids = *append.add_inputs();
  ids.set_name("token_ids");
  ids.set_dtype(v1::DATA_TYPE_INT32);
  ids.add_shape(tokens);
  ids.set_data(std::string(tokens * sizeof(int32_t), '\0'));
  return request;
}

// Opens a session with a generation of 30,000 tokens, after a prompt whose ids are all 1.
inline v1::GenerateRequest RawLongGeneration(const std::string& model, const std::string& session,
                                             int64_t prompt_tokens) {
  v1::GenerateRequest request;
  request.set_model(model);
  request.set_session(session);
  request.set_open(true);
  request.set_request_id("1");
  request.mutable_prompt()->resize(static_cast<int>(prompt_tokens), 1);
  request.set_max_tokens(30'000);
  request.set_ignore_eos(true);
  return request;
}

// The first message of an import.
inline v1::ImportSessionRequest RawImportHeader(const std::string& model,
                                                const std::string& session,
                                                const std::string& request_id = "1") {
  v1::ImportSessionRequest request;
  request.mutable_header()->set_model(model);
  request.mutable_header()->set_session(session);
  request.mutable_header()->set_request_id(request_id);
  return request;
}

}  // namespace rondo::test
