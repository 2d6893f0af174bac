// Measures the tiers, forks and memory use of a real server, and checks every result on the way.
// The tests named Cuda run at full size; those named Cpu are small, and only try the program out.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <fstream>
#include <functional>
#include <ranges>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/segment.h"
#include "server/backend/state_layout.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/state/script.h"
#include "tests/support/specs.h"

#ifdef RONDO_WITH_CUDA
#include "server/backend/cuda/handles.h"
#endif

namespace rondo::test {
namespace {

constexpr char kModel[] = "model";

double SecondsOf(const std::function<void()>& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double Microseconds(std::vector<double> seconds, double quantile) {
  std::ranges::sort(seconds);
  return 1e6 * seconds.at(quantile * (seconds.size() - 1));
}

// What the GPU does by itself, before a server shares it.
void ReportCopies([[maybe_unused]] Device device) {
#ifdef RONDO_WITH_CUDA
  if (device != Device::kCuda) return;
  constexpr int64_t kBytes = 1 << 29;
  constexpr int64_t kStateBytes = 2 << 20;
  const auto host = cuda::AllocatePinned<char>(2 * kBytes, "copies").value();
  const auto gpu = cuda::AllocateDevice<char>(2 * kBytes, "copies").value();
  const cuda::Stream in = cuda::MakeStream(cuda::Priority::kLow).value();
  const cuda::Stream out = cuda::MakeStream(cuda::Priority::kLow).value();
  const auto copy = [](char* to, const char* from, int64_t bytes, const cuda::Stream& stream) {
    EXPECT_EQ(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()), cudaSuccess);
  };
  const auto median = [](const std::function<void()>& copies) {
    std::vector<double> seconds(21);
    for (double& one : seconds) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      one = SecondsOf([&] {
        copies();
        EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
      });
    }
    return Microseconds(seconds, 0.5);
  };
  const double alone = median([&] { copy(&gpu[0], &host[0], kBytes, in); });
  const double both = median([&] {
    copy(&gpu[0], &host[0], kBytes, in);
    copy(&host[kBytes], &gpu[kBytes], kBytes, out);
  });
  absl::PrintF(
      "pinned copies to the GPU: %.1f GB/s alone, %.1f GB/s beside as much the other way\n",
      kBytes / alone / 1e3, kBytes / both / 1e3);
  absl::PrintF("one state copied within the GPU, from launch to end: %.0f us\n",
               median([&] { copy(&gpu[kBytes], &gpu[0], kStateBytes, in); }));
#endif
}

// Each has a connection of its own.
std::vector<client::Client> Connect(const TestServer& server, int count) {
  std::vector<client::Client> clients;
  while (std::ssize(clients) < count) {
    EXPECT_THAT(clients.emplace_back(server.address()).ListModels(), IsOk());
  }
  return clients;
}

void InParallel(int threads, const std::function<void(int)>& action) {
  std::vector<std::jthread> running(threads);
  for (int index = 0; index < threads; ++index) running[index] = std::jthread(action, index);
}

// One client that decodes a token at a time for a few sessions, often enough to keep them resident.
class Residents {
 public:
  Residents(const TestServer& server, int count)
      : token_(server.op(kModel).spec, Tokens(server.op(kModel).spec, 1, /*seed=*/0)) {
    const client::Client client = Connect(server, 1).front();
    while (std::ssize(sessions_) < count) {
      sessions_.emplace_back(client, server.Model(kModel), client::NewRequestId());
    }
  }

  // Returns their latencies.
  std::vector<double> DecodeUntil(const std::function<bool(int done)>& enough) {
    std::vector<double> latencies;
    for (int done = 0; !enough(done); ++done) {
      client::Session& session = sessions_[done % sessions_.size()];
      latencies.push_back(SecondsOf([&] { EXPECT_THAT(session.Append(token_.views()), IsOk()); }));
    }
    return latencies;
  }

 private:
  Inputs token_;
  std::vector<client::Session> sessions_;
};

class Bench : public DeviceTest {
 protected:
  static int Size(int on_gpu, int on_cpu) { return GetParam() == Device::kCuda ? on_gpu : on_cpu; }

  // The host tier holds all that the pool does not.
  static Config KdaConfig(int slots, int offloaded) {
    const Operator op = RandomOperator(TunedSpec(Family::kKda, DType::kBf16, 32, 32), 1);
    return {.models = {{kModel, op}},
            .limits = {{"state_pool_bytes", slots * SlotBytes(op)},
                       {"max_batch_bytes", 192 << 20},
                       {"host_tier_bytes", offloaded * StateBytes(op, kMaxDecodeTokens)}}};
  }
};
RONDO_ON_EACH_DEVICE(Bench);

// Checks and closes every session, a pool's worth at a time, so that each wave finds the pool
// empty. An append of no tokens restores a session and sends almost no bytes. Returns restores per
// second.
double RestoreInWaves(const TestServer& server, const std::vector<client::Client>& clients,
                      const std::vector<std::vector<Follower>>& groups, size_t wave_size) {
  const auto check_and_close = [&](std::span<const Follower> followers) {
    InParallel(static_cast<int>(clients.size()), [&](int index) {
      for (size_t i = index; i < followers.size(); i += clients.size()) {
        ASSERT_THAT(followers[i].CheckState(clients[index]), IsOk());
        ASSERT_THAT(followers[i].Close(clients[index]), IsOk());
      }
    });
  };
  std::vector<Follower> resident;
  std::vector<Follower> offloaded;
  for (const Follower& follower : groups | std::views::join) {
    (follower.Get(server.client()).value().tier == client::Tier::kDevice ? resident : offloaded)
        .push_back(follower);
  }
  check_and_close(resident);

  std::vector<double> seconds_each;
  for (std::span rest(offloaded); !rest.empty();
       rest = rest.subspan(std::min(wave_size, rest.size()))) {
    const std::span wave = rest.first(std::min(wave_size, rest.size()));
    std::vector<client::SessionAppend> appends;
    for (const Follower& follower : wave) {
      appends.push_back({.model = kModel,
                         .session = follower.id,
                         .epoch = follower.epoch,
                         .position = follower.position(),
                         .request_id = "restore"});
    }
    const double seconds =
        SecondsOf([&] { EXPECT_THAT(server.client().Append(appends), testing::Each(IsOk())); });
    seconds_each.push_back(seconds / static_cast<double>(wave.size()));
    check_and_close(wave);
  }
  return 1e6 / Microseconds(seconds_each, 0.5);
}

TEST_P(Bench, Tiers) {
  const int slots = Size(448, 16);
  const int connections = Size(10, 2);
  const size_t per_message = Size(32, 2);
  const int rounds = Size(12, 3);
  ReportCopies(GetParam());
  const TestServer server(KdaConfig(slots, 10 * slots), GetParam());
  const std::vector<client::Client> clients = Connect(server, connections);

  // With a prime number of scripts, hardly any mix-up of two sessions can go unseen.
  std::deque<Script> scripts;
  for (int seed = 0; seed < Size(61, 7); ++seed) {
    scripts.emplace_back(server, kModel, seed, std::vector<ScriptStep>(1 + rounds),
                         Script::Snapshots::kAtTheEnd);
  }
  const int64_t capacity = server.Model(kModel).session_capacity;
  std::vector<std::vector<Follower>> groups(connections);
  for (int index = 0; index < 10 * capacity; ++index) {
    groups[index % connections].push_back({&scripts[index % scripts.size()]});
  }
  // By the time a session's turn comes again, the others have pushed it off the device.
  const auto sweep = [&](int count) {
    InParallel(connections, [&](int index) {
      for (int round = 0; round < count; ++round) {
        for (std::span rest(groups[index]); !rest.empty();) {
          const std::span message = rest.first(std::min(per_message, rest.size()));
          ASSERT_THAT(AdvanceTogether(clients[index], message), IsOk());
          rest = rest.subspan(message.size());
        }
      }
    });
  };
  sweep(1);

  Residents residents(server, Size(4, 1));
  residents.DecodeUntil([](int done) { return done == 100; });
  const std::vector<double> idle =
      residents.DecodeUntil([](int done) { return done == Size(5000, 200); });

  const auto count_restores = [&] {
    return server.Metric("rondo_move_duration_seconds_count", {R"(from="host")", R"(to="device")"});
  };
  const double restores_before = count_restores();
  std::atomic<bool> swept = false;
  std::vector<double> busy;
  std::jthread decoder([&] { busy = residents.DecodeUntil([&](int) { return swept.load(); }); });
  const double seconds = SecondsOf([&] { sweep(rounds); });
  swept = true;
  decoder.join();
  const double restores = count_restores() - restores_before;
  EXPECT_GT(restores, 0);

  absl::PrintF("%d live sessions on a pool of %d\n", server.Model(kModel).live_sessions, capacity);
  absl::PrintF("restores to a pool with room, median of its waves: %.2f GB/s of state\n",
               RestoreInWaves(server, clients, groups, capacity - Size(4, 1)) *
                   StateBytes(server.op(kModel).spec) / 1e9);
  absl::PrintF(
      "%.0f restores to a full pool, each with an eviction, in %.2f s: %.0f a second, %.2f GB/s of "
      "state\n",
      restores, seconds, restores / seconds,
      restores * StateBytes(server.op(kModel).spec) / seconds / 1e9);
  for (const double quantile : {0.5, 0.99}) {
    absl::PrintF("resident decode p%.0f: %.0f us idle, %.0f us meanwhile (%d samples)\n",
                 100 * quantile, Microseconds(idle, quantile), Microseconds(busy, quantile),
                 busy.size());
  }
}

TEST_P(Bench, Fork) {
  const TestServer server(KdaConfig(16, 0), GetParam());
  const Script script(server, kModel, 1, MixedSteps(2));
  const client::Client& client = server.client();
  Follower parent{&script};
  ASSERT_THAT(parent.Advance(client), IsOk());

  std::vector<double> forks;
  std::vector<double> round_trips;
  for (int index = 0; index < Size(1000, 50); ++index) {
    Follower child{.script = &script, .steps = parent.steps};
    const client::SessionFork fork = {kModel,   parent.id, parent.epoch, parent.position(),
                                      child.id, child.id};
    round_trips.push_back(SecondsOf([&] { EXPECT_THAT(parent.Get(client), IsOk()); }));
    forks.push_back(SecondsOf([&] { child.epoch = client.ForkSession(fork).value().epoch; }));
    ASSERT_THAT(child.Advance(client), IsOk());
    ASSERT_THAT(child.Close(client), IsOk());
  }
  absl::PrintF("fork p50: %.0f us, beside %.0f us for the round trip of GetSession\n",
               Microseconds(forks, 0.5), Microseconds(round_trips, 0.5));
}

// The model is small, since a leak would be in the bookkeeping and not in the preallocated pool.
TEST_P(Bench, Cycles) {
  constexpr int kStages = 10;
  constexpr int kPerMessage = 25;
  const int threads = Size(40, 4);
  const int messages = Size(100, 10);  // For each thread in each stage.
  const TemporaryFolder state_dir;
  const Operator op = RandomOperator(MakeSpec(Family::kGla, DType::kBf16, 1, 1, 16, 16), 1);
  // Memory grows until these two are full, which they are after the first stage.
  const Config config = {.models = {{kModel, op}},
                         .limits = {{"max_tombstones", Size(1 << 16, 500)},
                                    {"reply_cache_bytes", Size(16 << 20, 128 << 10)}}};
  const TestServer server(config, GetParam(), {{"--state-dir", state_dir.path()}});
  const Script script(server, kModel, 1, std::vector<ScriptStep>(2));
  const std::vector<client::Client> clients = Connect(server, Size(8, 2));

  for (int stage = 1; stage <= kStages && !HasFailure(); ++stage) {
    InParallel(threads, [&](int index) {
      const client::Client& client = clients[index % clients.size()];
      for (int message = 0; message < messages; ++message) {
        std::vector<Follower> followers(kPerMessage);
        for (Follower& follower : followers) follower.script = &script;
        ASSERT_THAT(AdvanceTogether(client, followers), IsOk());
        ASSERT_THAT(AdvanceTogether(client, followers), IsOk());
        for (const Follower& follower : followers) ASSERT_THAT(follower.Close(client), IsOk());
      }
    });
    int64_t pages = 0;
    std::ifstream(absl::StrCat("/proc/", server.pid(), "/statm")) >> pages >> pages;
    absl::PrintF("%7d cycles of open, append and close: %.1f MiB resident\n",
                 stage * threads * messages * kPerMessage, pages * getpagesize() / 1048576.0);
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace rondo::test
