#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "areas.h"
#include "noria/serve/options.h"
#include "noria/train/options.h"

namespace noria::bindings {

// These structs have no torch in them. Bound here, they give the config and the flags their defaults without loading
// it.
void bind_engine_options(nb::module_& module) {
  using model::CpuKernels;
  nb::enum_<CpuKernels>(module, "CpuKernels")
      .value("vector", CpuKernels::kVector)
      .value("portable", CpuKernels::kPortable)
      .value("emulated", CpuKernels::kEmulated);

  using model::ModelOptions;
  nb::class_<ModelOptions>(module, "ModelOptions")
      .def(nb::init<>())
      .def_rw("device", &ModelOptions::device)
      .def_rw("bf16", &ModelOptions::bf16)
      .def_rw("cpu_kernels", &ModelOptions::cpu_kernels);

  using model::LoraOptions;
  nb::class_<LoraOptions>(module, "LoraOptions")
      .def(nb::init<>())
      .def_rw("r", &LoraOptions::r)
      .def_rw("lora_alpha", &LoraOptions::lora_alpha)
      .def_rw("target_modules", &LoraOptions::target_modules)
      .def_rw("use_rslora", &LoraOptions::use_rslora);

  using namespace train;
  nb::class_<LossOptions>(module, "LossOptions")
      .def_rw("temperature", &LossOptions::temperature)
      .def_rw("epsilon", &LossOptions::epsilon)
      .def_rw("epsilon_high", &LossOptions::epsilon_high)
      .def_rw("loss_type", &LossOptions::loss_type)
      .def_rw("importance_sampling_level", &LossOptions::importance_sampling_level)
      .def_rw("beta", &LossOptions::beta)
      .def_rw("use_bias_correction_kl", &LossOptions::use_bias_correction_kl)
      .def_rw("max_completion_length", &LossOptions::max_completion_length);
  nb::class_<OptimizerOptions>(module, "OptimizerOptions")
      .def_rw("learning_rate", &OptimizerOptions::learning_rate)
      .def_rw("adam_beta1", &OptimizerOptions::adam_beta1)
      .def_rw("adam_beta2", &OptimizerOptions::adam_beta2)
      .def_rw("adam_epsilon", &OptimizerOptions::adam_epsilon)
      .def_rw("weight_decay", &OptimizerOptions::weight_decay)
      .def_rw("max_grad_norm", &OptimizerOptions::max_grad_norm)
      .def_rw("lr_scheduler_type", &OptimizerOptions::lr_scheduler_type)
      .def_rw("warmup_steps", &OptimizerOptions::warmup_steps)
      .def_rw("max_steps", &OptimizerOptions::max_steps);
  nb::class_<TrainerOptions>(module, "TrainerOptions")
      .def(nb::init<>())
      .def_rw("model", &TrainerOptions::model)
      .def_rw("model_name", &TrainerOptions::model_name)
      .def_rw("lora", &TrainerOptions::lora)
      .def_rw("loss", &TrainerOptions::loss)
      .def_rw("optimizer", &TrainerOptions::optimizer)
      .def_rw("token_budget", &TrainerOptions::token_budget)
      .def_rw("gradient_checkpointing", &TrainerOptions::gradient_checkpointing)
      .def_rw("activation_memory_gib", &TrainerOptions::activation_memory_gib)
      .def_rw("seed", &TrainerOptions::seed);

  using serve::Options;
  nb::class_<Options>(module, "ServeOptions")
      .def(nb::init<>())
      .def_rw("model", &Options::model)
      .def_rw("served_model_name", &Options::served_model_name)
      .def_rw("host", &Options::host)
      .def_rw("port", &Options::port)
      .def_rw("api_key", &Options::api_key)
      .def_rw("bucket", &Options::bucket)
      .def_rw("kv_cache_gib", &Options::kv_cache_gib)
      .def_rw("gpu_memory_utilization", &Options::gpu_memory_utilization)
      .def_rw("max_model_len", &Options::max_model_len)
      .def_rw("max_num_seqs", &Options::max_num_seqs)
      .def_rw("max_num_batched_tokens", &Options::max_num_batched_tokens)
      .def_rw("max_open_completions", &Options::max_open_completions)
      .def_rw("max_loras", &Options::max_loras)
      .def_rw("max_lora_rank", &Options::max_lora_rank);
}

}  // namespace noria::bindings
