/* Prints where each member of ABI 1 lies. With -DTODAY it reads today's header, and must print the same. */
#include <stdio.h>

#ifdef TODAY
#include <moecheck/backend.h>
#else
#include "backend.h"
#endif

#define NUMBER(value) printf("%s %zu\n", #value, (size_t)(value));
#define MEMBER(name) \
  printf("%s at %zu has %zu bytes\n", #name, offsetof(TYPE, name), sizeof(((TYPE*)0)->name));

int main(void) {
  // clang-format off
  NUMBER(MOECHECK_OK) NUMBER(MOECHECK_UNSUPPORTED) NUMBER(MOECHECK_ERROR) NUMBER(MOECHECK_BOOL)
  NUMBER(MOECHECK_INT) NUMBER(MOECHECK_REAL) NUMBER(MOECHECK_TEXT) NUMBER(MOECHECK_TO_DEVICE)
  NUMBER(MOECHECK_TO_HOST)
  /* These two come in arrays, so they cannot grow. */
  NUMBER(sizeof(moecheck_param)) NUMBER(sizeof(moecheck_tensor))
#define TYPE moecheck_param
  MEMBER(key) MEMBER(type) MEMBER(integer) MEMBER(real) MEMBER(text)
#undef TYPE
#define TYPE moecheck_tensor
  MEMBER(name) MEMBER(tensor)
#undef TYPE
#define TYPE moecheck_call
  MEMBER(size) MEMBER(params) MEMBER(param_count) MEMBER(inputs) MEMBER(input_count) MEMBER(outputs)
  MEMBER(output_count) MEMBER(tactic) MEMBER(workspace) MEMBER(workspace_size) MEMBER(stream) MEMBER(mark)
  MEMBER(mark_context)
#undef TYPE
#define TYPE moecheck_reply
  MEMBER(size) MEMBER(context) MEMBER(put)
#undef TYPE
#define TYPE moecheck_device
  MEMBER(size) MEMBER(device_type) MEMBER(allocate) MEMBER(deallocate) MEMBER(copy) MEMBER(synchronize)
  MEMBER(last_error) MEMBER(fill) MEMBER(create_stream) MEMBER(destroy_stream) MEMBER(create_event)
  MEMBER(destroy_event) MEMBER(record_event) MEMBER(elapsed_us) MEMBER(begin_capture) MEMBER(end_capture)
  MEMBER(launch_graph) MEMBER(destroy_graph) MEMBER(flush_cache) MEMBER(read_state) MEMBER(measure_ceilings)
#undef TYPE
#define TYPE moecheck_backend
  MEMBER(size) MEMBER(abi_version) MEMBER(describe) MEMBER(open) MEMBER(close) MEMBER(accept) MEMBER(profile)
  MEMBER(prepare) MEMBER(release) MEMBER(workspace_size) MEMBER(run) MEMBER(device) MEMBER(reload)
  return 0;
  // clang-format on
}
