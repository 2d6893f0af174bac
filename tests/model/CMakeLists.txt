add_library(rondo_random_checkpoint STATIC random_checkpoint.cc random_quantized.cc)
target_link_libraries(rondo_random_checkpoint PUBLIC rondo_safetensors PRIVATE rondo_model absl::str_format)

add_executable(rondo-random-checkpoint random_checkpoint_main.cc)
target_link_libraries(rondo-random-checkpoint PRIVATE rondo_random_checkpoint CLI11::CLI11)
install(TARGETS rondo-random-checkpoint DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL)
# The bundle builds this target's programs.
add_dependencies(gpu_tests rondo-random-checkpoint)

rondo_test(
  model_test
  SOURCES cpu_attention_test.cc fingerprint_test.cc load_test.cc quantized_test.cc weight_budget_test.cc
  LIBRARIES rondo_config rondo_model rondo_random_checkpoint rondo_kernels_cpu rondo_test_support spdlog::spdlog
  LABELS asan)
