include(cmake/Backends.cmake)

set(sources
  src/checkpoint/generation_lock.cpp
  src/checkpoint/key_file.cpp
  src/checkpoint/load.cpp
  src/checkpoint/manifest.cpp
  src/checkpoint/remap_file.cpp
  src/checkpoint/save.cpp
  src/checkpoint/save_checks.cpp
  src/checkpoint/save_lock.cpp
  src/checkpoint/shard_file.cpp
  src/context.cpp
  src/cpu/cpu_device.cpp
  src/cpu/deduplicate.cpp
  src/cpu/host_pages.cpp
  src/cpu/simd.cpp
  src/cpu/thread_pool.cpp
  src/device.cpp
  src/exchange/copy_schedule.cpp
  src/exchange/exchanger.cpp
  src/exchange/host_collectives.cpp
  src/exchange/mpi_launch.cpp
  src/exchange/peer_collectives.cpp
  src/exchange/rank_agreement.cpp
  src/exchange/shared_library.cpp
  src/export/apply_deltas.cpp
  src/export/draft.cpp
  src/export/export_format.cpp
  src/export/export_writer.cpp
  src/export/exporter.cpp
  src/export/from_checkpoint.cpp
  src/export/import.cpp
  src/export/safetensors.cpp
  src/export/spool.cpp
  src/export/stored_table.cpp
  src/export/weights_file.cpp
  src/hash.cpp
  src/id_map/hasher.cpp
  src/id_map/key_tables.cpp
  src/id_map/key_window.cpp
  src/id_map/pruner.cpp
  src/id_map/remap_tables.cpp
  src/id_map/score_export.cpp
  src/memory/arena.cpp
  src/runtime.cpp
  src/sharding/exchange_plan.cpp
  src/sharding/payload_routes.cpp
  src/sharding/pooled_routes.cpp
  src/sharding/rank_plan.cpp
  src/stats/observer.cpp
  src/stats/step_stats.cpp
  src/step/batch_staging.cpp
  src/step/caller_rows.cpp
  src/step/deduplication.cpp
  src/step/input_dist.cpp
  src/step/lookup.cpp
  src/step/output_dist.cpp
  src/step/pipeline.cpp
  src/step/pooled_exchange.cpp
  src/step/row_requests.cpp
  src/step/rows_exchange.cpp
  src/step/side_lane.cpp
  src/step/slot.cpp
  src/step/update.cpp
  src/storage/cache_prefetcher.cpp
  src/storage/key_io.cpp
  src/storage/row_io.cpp
  src/storage/shards.cpp
  src/storage/table_parts.cpp)
set(libraries Threads::Threads hwy::hwy ${CMAKE_DL_LIBS} ${ROWSTOW_JSON})

if(ROWSTOW_HAS_CUDA)
  list(APPEND sources src/cuda/cuda_device.cpp src/cuda/kernels.cu src/cuda/nvidia/sort.cu
                      src/cuda/with_cuda.cpp)
  list(APPEND libraries CUDA::cudart_static)
else()
  list(APPEND sources src/cuda/without_cuda.cpp)
endif()
if(ROWSTOW_HAS_NCCL)
  list(APPEND sources src/cuda/nccl_collectives.cpp src/cuda/watchdog.cpp src/cuda/with_nccl.cpp)
else()
  list(APPEND sources src/cuda/without_nccl.cpp)
endif()
if(ROWSTOW_HAS_MPI)
  list(APPEND sources src/exchange/mpi_collectives.cpp)
else()
  list(APPEND sources src/exchange/without_mpi.cpp)
endif()

rowstow_library(runtime SOURCES ${sources} PUBLIC rowstow::spec PRIVATE ${libraries})
target_include_directories(rowstow_runtime SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

# Neither flag changes a result; they let loops with square roots and comparisons be vectorised.
set(vectorise -fno-math-errno -fno-trapping-math)
if(NOT ROWSTOW_SANITIZERS)
  list(APPEND vectorise $<$<NOT:$<CONFIG:Debug>>:-O3>)
endif()
set_source_files_properties(src/cpu/simd.cpp src/cpu/cpu_device.cpp
                            PROPERTIES COMPILE_OPTIONS "${vectorise}")

if(ROWSTOW_HAS_CUDA)
  target_include_directories(rowstow_runtime PRIVATE src/cuda/nvidia)
  set_target_properties(rowstow_runtime PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None)
  # Without contraction, results do not depend on how the compiler schedules a kernel.
  set(flags --expt-relaxed-constexpr -fmad=false -Xptxas=-warn-spills)
  if(ROWSTOW_WARNINGS_AS_ERRORS)
    list(APPEND flags --Werror=all-warnings)
  endif()
  target_compile_options(rowstow_runtime PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
endif()
if(ROWSTOW_HAS_NCCL)
  target_include_directories(rowstow_runtime SYSTEM PRIVATE ${ROWSTOW_NCCL_INCLUDE})
endif()
if(ROWSTOW_HAS_MPI)
  target_include_directories(rowstow_runtime SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(rowstow_runtime PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS}
                                                     ROWSTOW_MPI_SONAME="${ROWSTOW_MPI_SONAME}")
endif()

add_subdirectory(driver)
