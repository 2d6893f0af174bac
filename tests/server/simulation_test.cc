#include "tests/server/simulation.h"

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"

namespace rondo::test {
namespace {

TEST(SimulationTest, KeepsEveryPromiseWhateverClientsTheDeviceAndTheDiskDo) {
  Tally tally;
  for (uint32_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Simulation(seed, tally).Run(/*steps=*/2000);
  }
  if (HasFailure()) return;

  // A simulation proves nothing about what never happened in it.
  for (const char* event : {"open",
                            "reopen",
                            "failed open",
                            "append",
                            "pipelined append",
                            "decode",
                            "prefill",
                            "no tokens",
                            "draft",
                            "rewind with no tokens",
                            "rewind with decode",
                            "rewind with prefill",
                            "rewind after a rewind",
                            "no tokens after a rewind",
                            "decode after a rewind",
                            "prefill after a rewind",
                            "export after a rewind",
                            "pipelined rewind",
                            "failed rewind",
                            "attach to a rewind",
                            "retry from before a rewind, replayed",
                            "retry from before a rewind, refused",
                            "beyond_draft",
                            "attach",
                            "a caller leaves, another stays",
                            "replay",
                            "reply_lost",
                            "bad_value",
                            "wrong_position",
                            "wrong_epoch",
                            "session_exists",
                            "session_closed",
                            "session_expired",
                            "unknown_session",
                            "pool_full",
                            "overloaded",
                            "device_failed",
                            "queued, then cancelled",
                            "queued, then deadline_exceeded",
                            "queued, then earlier_append_failed",
                            "queued, then session_closed",
                            "queued, then device_failed",
                            "commit despite cancel",
                            "commit despite close",
                            "close",
                            "expiry",
                            "export",
                            "import",
                            "repeated arrival",
                            "attach to an arrival",
                            "fork",
                            "fork behind appends",
                            "fork after a rewind",
                            "cold fork",
                            "failed fork",
                            "step",
                            "step after a rewind",
                            "stop token",
                            "length limit",
                            "attach to a prompt",
                            "attach to a generation",
                            "resumed generation",
                            "replayed generation",
                            "generation too late to resume",
                            "generating",
                            "generating, then cancelled",
                            "generating, then deadline_exceeded",
                            "generating, then session_closed",

                            "generating, then shutting_down",
                            "quota_exceeded",
                            "move device to host",
                            "move device to disk",
                            "move host to disk",
                            "move host to device",
                            "move disk to device",
                            "a draft off the device",
                            "save",
                            "save device to disk",
                            "save host to disk",
                            "failed save device to disk",
                            "failed move device to disk",
                            "failed move host to disk",
                            "failed move disk to device",
                            "queued, then disk_failed",
                            "failed close",
                            "clean stop",
                            "stop with failed saves",
                            "crash",
                            "came back as it was",
                            "came back in a new epoch",
                            "fell back",
                            "never saved",
                            "rolled_back",
                            "lost",
                            "lost at the start",
                            "session_lost",
                            "close of a lost session"}) {
    EXPECT_GE(tally[event], 10) << event;
  }
}

}  // namespace
}  // namespace rondo::test
