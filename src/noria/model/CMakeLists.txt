file(GLOB families CONFIGURE_DEPENDS families/*.cpp)
list(TRANSFORM families REPLACE ".*/(.*)\\.cpp" "X(\\1)" OUTPUT_VARIABLE family_calls)
list(JOIN family_calls " " family_calls)
configure_file(config/families.h.in noria/model/config/families.h @ONLY)
set(config_sources config/dense.cpp config/parts.cpp config/read.cpp config/rope.cpp ${families})

noria_library(model
  SOURCES adapter.cpp arena.cpp cache.cpp delta_rule.cpp gathered_attention.cpp head.cpp host_weights.cpp kernels.cpp
          loader.cpp memory.cpp model.cpp pass.cpp pass_inputs.cpp peft.cpp portable_kernels.cpp process.cpp
          products.cpp recurrence_plan.cpp tensors.cpp vector_kernels.cpp vector_linear.cpp
          ${config_sources}
          blocks/attention.cpp blocks/delta_net.cpp blocks/experts.cpp blocks/mlp.cpp
          cpu/attention.cpp cpu/attention_plan.cpp cpu/blocks.cpp cpu/delta_rule.cpp cpu/direct.cpp cpu/gemm.cpp
          cpu/rows.cpp cpu/slots.cpp cpu/vectors.cpp
          cuda/emulated.cpp cuda/emulator.cpp cuda/recorder.cpp cuda/runtime.cpp
          fused/decode_graphs.cpp fused/few_rows.cpp fused/fused_kernels.cpp fused/lora.cpp fused/paged_attention.cpp
          fused/trust.cpp fused/twins.cpp
  LINKS noria_weights libtorch PkgConfig::hwy
  PRIVATE_LINKS nlohmann_json::nlohmann_json)
target_include_directories(noria_model PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
# The kernels keep vectors in arrays, which SVE's sizeless types do not allow.
target_compile_definitions(noria_model PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
set_source_files_properties(cpu/attention.cpp cpu/delta_rule.cpp PROPERTIES COMPILE_OPTIONS -O3)
noria_add_cuda(noria_model cuda/gpu.cu cuda/recorder.cpp cuda/runtime.cpp)
# As a GPU does, the kernels read memory in whatever width suits them.
set_source_files_properties(cuda/emulated.cpp PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)
# These include themselves once for each instruction set.
set_source_files_properties(cpu/blocks.cpp cpu/direct.cpp cpu/rows.cpp cpu/slots.cpp cpu/vectors.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A test replaces it by a sanitized copy.
set_source_files_properties(cuda/emulator.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
