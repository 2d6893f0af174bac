find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(rondo_model STATIC examples.cc fingerprint.cc model.cc parameters.cc)
target_link_libraries(
  rondo_model
  PUBLIC rondo_backend absl::statusor
  PRIVATE rondo_safetensors absl::strings ${XXHASH_LIBRARY})
