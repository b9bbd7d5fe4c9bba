# The one backend that is built from the reference. The harness links its faults too, to name them.
moecheck_library(moecheck_faults faults)
target_link_libraries(moecheck_faults PUBLIC moecheck_reference PRIVATE OpenMP::OpenMP_CXX)

moecheck_backend(faulty plugin/backend.cpp plugin/device.cpp)
target_link_libraries(backend_faulty PRIVATE moecheck_faults)
target_compile_definitions(backend_faulty PRIVATE BACKEND_VERSION="${PROJECT_VERSION}")
