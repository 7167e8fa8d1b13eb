#include "noria/model/cuda/runtime.h"

#ifdef NORIA_CUDA
#include <c10/core/StreamGuard.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <atomic>

#include "noria/base/error.h"
#endif

namespace noria::model::cuda {

#ifdef NORIA_CUDA
// Torch's own CUDAGraph would tie the module to libtorch_cuda, which a torch for CPUs lacks. The allocator's virtual
// functions need no such link.
class Recorder::Pool {
 public:
  explicit Pool(c10::Device device)
      : device_(device),
        streams_(*c10::impl::getDeviceGuardImpl(device.type())),
        stream_(streams_.getNewStream(device)),
        allocator_(
            static_cast<c10::cuda::CUDACachingAllocator::CUDAAllocator&>(*c10::getDeviceAllocator(device.type()))),
        id_{next_id++, 0} {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    for (; uses_ > 0; --uses_) allocator_.releasePool(device_.index(), id_);
  }

  std::function<void()> record(const std::function<void()>& work) {
    streams_.getStream(device_).synchronize();
    const c10::StreamGuard guard(stream_);
    // cuBLAS sets itself up for a stream and a shape at their first use.
    work();
    stream_.synchronize();
    // As under compute-sanitizer. Each temporary is then freed by the driver, which a capture forbids.
    if (c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true) return work;
    cudaGraphExec_t made = nullptr;
    check(cudaGraphInstantiate(&made, capture(work).get()));
    return [this, graph = std::shared_ptr<CUgraphExec_st>(made, &cudaGraphExecDestroy)] {
      const c10::DeviceGuard own(device_);
      check(cudaGraphLaunch(graph.get(), handle(streams_.getStream(device_))));
    };
  }

 private:
  // Far from those that torch gives out, which count from 1. The id of a released pool cannot be used again.
  static inline std::atomic<std::uint64_t> next_id = std::uint64_t{1} << 62;

  using Graph = std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)>;

  static cudaStream_t handle(const c10::Stream& stream) { return static_cast<cudaStream_t>(stream.native_handle()); }

  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw Error("a CUDA graph failed: {}", cudaGetErrorString(cudaGetLastError()));
  }

  // Newer releases of torch are told of a capture apart from its pool.
  void mark(auto& allocator, bool capturing) const {
    if constexpr (requires { allocator.markCaptureBegin(0); }) {
      capturing ? allocator.markCaptureBegin(device_.index()) : allocator.markCaptureEnd(device_.index());
    }
  }

  Graph capture(const std::function<void()>& work) {
    cudaStream_t stream = handle(stream_);
    allocator_.beginAllocateToPool(device_.index(), id_, [stream](cudaStream_t other) { return other == stream; });
    ++uses_;
    mark(allocator_, true);
    const auto restore = c10::make_scope_exit([&] {
      mark(allocator_, false);
      allocator_.endAllocateToPool(device_.index(), id_);
    });
    // Relaxed, because other threads load adapters meanwhile.
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    std::exception_ptr failure;
    try {
      work();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    cudaGraph_t made = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &made);
    Graph graph(made, &cudaGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    check(status);
    return graph;
  }

  c10::Device device_;
  const c10::impl::DeviceGuardImplInterface& streams_;
  c10::Stream stream_;
  c10::cuda::CUDACachingAllocator::CUDAAllocator& allocator_;
  c10::MempoolId_t id_;
  int uses_ = 0;
};
#else
// Without the kernels nothing on a GPU is recorded.
class Recorder::Pool {
 public:
  explicit Pool(c10::Device /*device*/) {}
  static std::function<void()> record(const std::function<void()>& work) { return work; }
};
#endif

Recorder::Recorder(c10::Device device) : pool_(device.is_cuda() ? std::make_unique<Pool>(device) : nullptr) {}
Recorder::~Recorder() = default;

std::function<void()> Recorder::record(std::function<void()> work) {
  return pool_ ? pool_->record(work) : std::move(work);
}

}  // namespace noria::model::cuda
