add_library(
  rondo_store STATIC
  disk_queue.cc
  file_io.cc
  model_names.cc
  page_file.cc
  page_layout.cc
  record_codec.cc
  session_file.cc
  snapshot.cc
  snapshot_decoder.cc
  snapshot_file.cc
  state_folder.cc
  tombstone_log.cc)
target_link_libraries(
  rondo_store
  PUBLIC rondo_core rondo_safetensors Threads::Threads
  PRIVATE rondo_record_proto absl::status_macros OpenSSL::Crypto)
