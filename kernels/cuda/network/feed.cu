#include "kernels/cuda/network/feed.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 32;

__global__ void __launch_bounds__(kThreads) Feed(const FeedArguments arguments) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= arguments.count) return;
  const int32_t id = arguments.tokens[index].drawn->token.id;
  if (id == kNoToken) {
    arguments.segments[index] = Segment::Padding();
  } else {
    arguments.ids[index] = id;
  }
}

}  // namespace

// This launch never uses PDL, because later kernels read their segments before they wait.
cudaError_t LaunchFeed(const FeedArguments& arguments, cudaStream_t stream) {
  Feed<<<CeilDiv(arguments.count, kThreads), kThreads, 0, stream>>>(arguments);
  return cudaGetLastError();
}

}  // namespace rondo::cuda
