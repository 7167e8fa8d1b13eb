#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "noria/serve/options.h"
#include "noria/train/options.h"
#include "options.h"

namespace noria::bindings {

// These structs have no torch in them. Bound here, they give the config and the flags their defaults without loading
// it.
void bind_engine_options(nb::module_& module) {
  using model::CpuKernels;
  nb::enum_<CpuKernels>(module, "CpuKernels")
      .value("vector", CpuKernels::kVector)
      .value("portable", CpuKernels::kPortable)
      .value("emulated", CpuKernels::kEmulated);

  bind_described<model::ModelOptions>(module, "ModelOptions");
  bind_described<model::LoraOptions>(module, "LoraOptions");
  bind_described<run::LossOptions>(module, "LossOptions");
  bind_described<run::OptimizerOptions>(module, "OptimizerOptions");
  bind_described<train::TrainerOptions>(module, "TrainerOptions");

  using serve::Options;
  nb::class_<Options>(module, "ServeOptions")
      .def(nb::init<>())
      .def_rw("model", &Options::model)
      .def_rw("served_model_name", &Options::served_model_name)
      .def_rw("adapter", &Options::adapter)
      .def_rw("host", &Options::host)
      .def_rw("port", &Options::port)
      .def_rw("api_key", &Options::api_key)
      .def_rw("bucket", &Options::bucket)
      .def_rw("kv_cache_gib", &Options::kv_cache_gib)
      .def_rw("colocated_replicas", &Options::colocated_replicas)
      .def_rw("gpu_memory_utilization", &Options::gpu_memory_utilization)
      .def_rw("max_model_len", &Options::max_model_len)
      .def_rw("max_num_seqs", &Options::max_num_seqs)
      .def_rw("max_num_batched_tokens", &Options::max_num_batched_tokens)
      .def_rw("max_open_completions", &Options::max_open_completions)
      .def_rw("max_loras", &Options::max_loras)
      .def_rw("max_lora_rank", &Options::max_lora_rank);
}

}  // namespace noria::bindings
