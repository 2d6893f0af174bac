rondo_test(safetensors_test SOURCES safetensors_test.cc LIBRARIES rondo_safetensors LABELS asan)
