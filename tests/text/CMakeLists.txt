rondo_test(
  text_test
  SOURCES text_test.cc
  LIBRARIES rondo_text utf8_range::utf8_validity
  LABELS asan)
