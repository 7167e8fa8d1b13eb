noria_library(model
  SOURCES adapter.cpp arena.cpp config.cpp gathered_attention.cpp host_weights.cpp memory.cpp model.cpp pass.cpp
          peft.cpp portable_kernels.cpp process.cpp tensors.cpp vector_kernels.cpp vector_linear.cpp
          cpu/attention.cpp cpu/attention_plan.cpp cpu/blocks.cpp cpu/gemm.cpp cpu/rows.cpp cpu/slots.cpp
  LINKS noria_weights libtorch PkgConfig::hwy
  PRIVATE_LINKS nlohmann_json::nlohmann_json)
# The kernels keep vectors in arrays, which SVE's sizeless types do not allow.
target_compile_definitions(noria_model PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
set_source_files_properties(cpu/attention.cpp PROPERTIES COMPILE_OPTIONS -O3)
